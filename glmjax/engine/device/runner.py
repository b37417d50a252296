"""The host's side of the device: owns the cache and the sequences' states, pads work to a few shapes, and queues it."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding
from jaxtyping import Array, Float, Int32

from glmjax.chat.images.prompt import PromptImage
from glmjax.engine.device import step as device
from glmjax.engine.device.images import Hidden, ImageEncoder
from glmjax.engine.device.offload import Offload
from glmjax.engine.device.step import FROM_DEVICE, IMAGE_ROW, Scores, StepResults
from glmjax.engine.scheduling import scheduler
from glmjax.engine.scheduling.host_tier import Copy
from glmjax.engine.scheduling.scheduler import Resume, Work
from glmjax.engine.sizing import Sizes, StepShape
from glmjax.engine.steering.guide import ALL_TOKENS, Guide
from glmjax.io.progress import item_progress
from glmjax.loading import platform
from glmjax.machine import compiling
from glmjax.model.decoder import Decoder
from glmjax.sampling.head import Steering
from glmjax.sampling.params import MAX_BIASED_TOKENS
from glmjax.sampling.sampler import GENERATED, IN_PROMPT, OPTIONS, Sampler

SCORED_ROWS = 64  # at a time
Part = Literal["send", "forward", "finish", "steered finish"]
FREE_PARTS: tuple[Part, ...] = ("forward", "finish")
ALL_PARTS: tuple[Part, ...] = (*FREE_PARTS, "steered finish")


class Offsets(NamedTuple):
    """Where a sequence stands in a step's arrays."""

    sequence: int
    first_row: int


class Queued(NamedTuple):
    """A step whose layers the device may still be working on."""

    step: Sequence[Work]
    shape: StepShape
    hidden: Float[Array, "tokens hidden"]  # until the step is finished
    offsets: list[Offsets]


class Runner:
    def __init__(self, model: Decoder, sizes: Sizes) -> None:
        """Given only a model's shapes, it allocates nothing and can compile. Then `load` must come before a step."""
        self._model, self._sizes = model, sizes
        # Flattened once: walking the modules would cost more host time than the rest of a step.
        self._weights, structure = jax.tree.flatten(model.without_tower())
        whole, cache = model.runtime.layout.sharding(), model.cache_shardings

        def jit(function: Callable[..., Any], outputs: Any = whole, **options: Any) -> Any:
            return compiling.jit(function, model.runtime, out_shardings=outputs, **options)

        def with_model(function: Callable[..., Any]) -> Callable[..., Any]:
            def run(weights: list[Array], *arguments: Any) -> Any:
                return function(jax.tree.unflatten(structure, weights), *arguments)

            run.__name__ = function.__name__
            return run

        self._by_rank = model.runtime.layout.sharding("sequences")
        results = StepResults._make([whole, self._by_rank, whole])
        in_place = {"static_argnums": 1, "donate_argnums": (2, 3, 4), "keep_unused": True}
        self._forward = jit(with_model(device.forward), (cache, whole, results), **in_place)
        self._finish = jit(with_model(device.finish), (cache, whole, results), **in_place)
        self._empty_results = jit(functools.partial(StepResults.empty, model, sizes), results, static_argnums=0)
        self._results: dict[StepShape, StepResults] = {}
        self._host = SingleDeviceSharding(model.runtime.layout.mesh.local_devices[0], memory_kind="pinned_host")
        self._score = jit(with_model(device.score), static_argnums=3)
        self._reset_state = jit(device.reset_state, donate_argnums=0)
        self._copy_in_cache = jit(with_model(Decoder.copy_state), cache, donate_argnums=1)
        self._take_rows = jit(lambda hidden, rows: hidden[rows])
        self._send = compiling.jit_copy(jax.numpy.copy, model.runtime, out_shardings=whole)
        self._programs: dict[tuple[Part, StepShape], Any] = {}
        self._empty_state = jit(lambda: device.empty_state(model, sizes), (cache, whole))
        self.cache, self.states = self._empty_state.eval_shape()
        self._offload = Offload(model, sizes) if sizes.host else None
        # Padding wastes less on a GPU's finer ladder, and a CPU is slow to compile.
        growth = 2 if jax.default_backend() == "gpu" else 4
        self._shapes = sizes.step_shapes(growth)
        self.images = ImageEncoder(model, growth) if model.visual else None
        if not isinstance(self._weights[0], jax.ShapeDtypeStruct):
            self.load(model)

    def load(self, model: Decoder) -> None:
        """Takes the weights, and makes the cache."""
        self._weights = jax.tree.leaves(model.without_tower())
        self.cache, self.states = platform.allocate("the cache", self._empty_state)
        if self._offload:
            self.cache = self._offload.reserve(self.cache)
        if self.images:
            self.images.load(model)
        moving_bytes = self._offload.least_piece_bytes if self._offload else 0
        self._gaps = platform.leave_gaps(model.runtime.layout.mesh.local_devices, moving_bytes)

    def recover(self) -> None:
        """A program that was interrupted may have taken the cache's arrays, and not returned them."""
        arrays = jax.tree.leaves((self.cache, self.states))
        if any(array.is_deleted() for array in arrays):
            for array in arrays:
                array.delete()
            self.cache, self.states = platform.allocate("the cache", self._empty_state)
        if self.images:
            self.images.recover()

    def follow(self, model: Decoder) -> bool:
        """Takes the model's arrays again, and says whether any is new."""
        before, self._weights = self._weights, jax.tree.leaves(model.without_tower())
        tower_is_new = bool(self.images and self.images.follow(model))
        return tower_is_new or any(old is not new for old, new in zip(before, self._weights, strict=True))

    def warm_up(self, *, steered: bool = True) -> None:
        """Compiles and runs every program that any request can need; or without `steered`, any free request."""
        parts = ALL_PARTS if steered else FREE_PARTS
        if self._offload:
            parts += ("send",)
        jobs = [functools.partial(self.program, *each) for each in itertools.product(parts, self._shapes)]
        if self.images:
            jobs += [functools.partial(self.images.program, bucket) for bucket in self.images.buckets]
        with ThreadPoolExecutor() as compilers, item_progress("Compiling", len(jobs)) as advance:
            for _ in compilers.map(lambda job: job(), jobs):
                advance(1)
        nobody = scheduler.Sequence([], 0, state_index=self._sizes.max_sequences)
        sampler = Sampler._make([np.zeros(2, np.uint32), *np.ones(len(OPTIONS))])
        for output in ([], [0]):
            self.reset_state(nobody, np.zeros(0, np.int32), output, sampler)
        if self._sizes.snapshots:
            self._copy_state(0, nobody.state_index, nobody.state_index)
        if self.images:
            self.images.warm_up()
        for shape in self._shapes:
            if self.images and not shape.per_sequence:
                self._show(shape, self.images.show_nothing)
            if self._offload:  # as beside loads
                self._call("forward", shape, self.program("send", shape)(self._inputs(shape, [], [])))
            queued = self._run(shape, [])
            jax.block_until_ready([self.score(queued.hidden, [0], [0], with_top) for with_top in (False, True)])
            jax.block_until_ready([self.finish(queued, None), steered and self.finish(queued, {})])

    def program(self, part: Part, shape: StepShape) -> Any:
        if (part, shape) not in self._programs:
            arguments = self._weights, shape, self.cache, self.states, self._empty_results.eval_shape(shape)
            whole = self._model.runtime.layout.sharding()  # as "send" leaves them
            inputs = jax.ShapeDtypeStruct(self._inputs(shape, [], []).shape, np.int32, sharding=whole)
            if part == "send":
                lowered = self._send.lower(inputs)
            elif part == "forward":
                lowered = self._forward.lower(*arguments, inputs)
            else:
                lowered = self._finish.lower(*arguments, None if part == "finish" else self._steering(shape, []))
            self._programs[part, shape] = lowered.compile()
        return self._programs[part, shape]

    def reset_state(
        self, sequence: scheduler.Sequence, prompt: Int32[np.ndarray, " tokens"], output: list[int], sampler: Sampler
    ) -> None:
        page_row = np.zeros(self._sizes.pages_per_sequence, np.int32)
        page_row[: len(sequence.pages)] = sequence.pages
        history = None  # most have none, and the other sequences would wait for its transfer
        if len(prompt) or output:
            history = np.zeros(self._model.config.vocab_size, np.int32)
            history[prompt] = IN_PROMPT
            np.add.at(history, np.array(output, int), GENERATED)
        row, options = self._sizes.state_row(sequence.rank, sequence.state_index), np.array(sampler[1:], np.float32)
        self.states = self._reset_state(self.states, np.int32(row), page_row, history, sampler.key, options)

    def copy(self, copies: Sequence[tuple[int, Copy | Resume]]) -> None:
        """Call before every step, even with none: the last step's loads land here."""
        if self._offload:
            self.cache = self._offload.land(self.cache)
        for rank, copy in copies:
            if isinstance(copy, Resume):
                self._copy_state(rank, *copy)
        if self._offload:
            self._offload.begin(self.cache, [(rank, copy) for rank, copy in copies if isinstance(copy, Copy)])

    def run(self, step: Sequence[Work]) -> Queued:
        """Queues a step's layers, which `finish` must follow. Each rank's tokens are packed in the order given."""
        tokens = Counter[int]()
        for work in step:
            tokens[work.sequence.rank] += work.count
        decodes = all(work.start is None for work in step)
        shapes = [shape for shape in self._shapes if bool(shape.per_sequence) == decodes]
        return self._run(next(shape for shape in shapes if shape.tokens >= max(tokens.values())), step)

    def finish(self, queued: Queued, guides: Mapping[int, Guide] | None) -> Int32[Array, "sequences columns"]:
        """The step's tokens, on their way to the host's memory, for `Sampled.unpack`.

        A steered step has `guides`, by their work's place in the step.
        """
        if guides is None:
            results = self._call("finish", queued.shape, None)
        else:
            steered = [(guide, queued.step[place], queued.offsets[place].sequence) for place, guide in guides.items()]
            results = self._call("steered finish", queued.shape, self._steering(queued.shape, steered))
        sampled = jax.device_put(results.sampled.addressable_data(0), self._host)
        for work in queued.step:
            if work.save is not None:
                self._copy_state(work.sequence.rank, work.sequence.state_index, work.save)
        return sampled

    def score(
        self, hidden: Float[Array, "tokens hidden"], rows: Sequence[int], targets: Sequence[int], with_top: bool
    ) -> list[Scores]:
        """Queues the scoring of these rows, in blocks. The last block is padded."""
        blocks = np.pad(np.array([rows, targets], np.int32), ((0, 0), (0, -len(rows) % SCORED_ROWS)))
        return [
            self._score(self._weights, self._take_rows(hidden, block_rows), block_targets, with_top)
            for block_rows, block_targets in zip(*blocks.reshape(2, -1, SCORED_ROWS), strict=True)
        ]

    def _run(self, shape: StepShape, step: Sequence[Work]) -> Queued:
        offsets = []
        free = [Offsets(rank * shape.sequences, rank * shape.tokens) for rank in range(self._sizes.ranks)]
        for work in step:
            rank = work.sequence.rank
            offsets.append(free[rank])
            free[rank] = Offsets(free[rank].sequence + 1, free[rank].first_row + work.count)
        inputs = self._inputs(shape, step, offsets)
        for work, (_, first_row) in zip(step, offsets, strict=True):
            for image, row, tokens in _images_in(work, first_row):
                assert self.images
                self._show(shape, functools.partial(self.images.show, first_row=row, image=image, tokens=tokens))
                inputs[row : row + len(tokens)] = IMAGE_ROW
        if self._offload and self._offload.has_loads_due:
            inputs = self.program("send", shape)(inputs)  # ahead of the loads, which take milliseconds
            self._offload.fetch()
        return Queued(step, shape, self._call("forward", shape, inputs).hidden, offsets)

    def _show(self, shape: StepShape, overwrite: Callable[[Hidden], Hidden]) -> None:
        """The last step's hidden states are no longer needed, so their array brings the images' embeddings in."""
        results = self._results.pop(shape, None) or self._empty_results(shape)
        self._results[shape] = results._replace(hidden=overwrite(results.hidden))

    def _call(self, part: Part, shape: StepShape, given: Int32[np.ndarray, " inputs"] | Steering | None) -> StepResults:
        program = self.program(part, shape)
        results = self._results.pop(shape, None) or self._empty_results(shape)
        self.cache, self.states, self._results[shape] = program(self._weights, self.cache, self.states, results, given)
        return self._results[shape]

    def _steering(self, shape: StepShape, steered: Sequence[tuple[Guide, Work, int]]) -> Steering:
        """Each guide comes with its work, and its sequence's index in the step's arrays."""
        sequences, vocab_size = self._sizes.ranks * shape.sequences, self._model.config.vocab_size
        masks = np.full((sequences, 1 + self._sizes.drafts, -(-vocab_size // 32)), ALL_TOKENS)
        biased_ids = np.full((sequences, MAX_BIASED_TOKENS), vocab_size, np.int32)
        biases = np.zeros(biased_ids.shape, np.float32)
        for guide, work, index in steered:
            bias = guide.rules.bias
            guide.fill(masks[index] if work.start is None else masks[index, :1])
            biased_ids[index, : len(bias)], biases[index, : len(bias)] = list(bias), list(bias.values())
        arrays = masks, biased_ids, biases
        return Steering(*(jax.make_array_from_callback(x.shape, self._by_rank, x.__getitem__) for x in arrays))

    def _copy_state(self, rank: int, source: int, target: int) -> None:
        # The other ranks copy their padding's state.
        indices = np.full((2, self._sizes.ranks), self._sizes.max_sequences, np.int32)
        indices[:, rank] = source, target
        self.cache = self._copy_in_cache(self._weights, self.cache, *indices)

    def _inputs(
        self, shape: StepShape, step: Sequence[Work], offsets: Sequence[Offsets]
    ) -> Int32[np.ndarray, " inputs"]:
        sizes = self._sizes
        token_ids = np.zeros(sizes.ranks * shape.tokens, np.int32)
        input_rows = np.zeros((len(device.SequenceInputs._fields), sizes.ranks * shape.sequences), np.int32)
        padding = [sizes.state_row(rank, sizes.max_sequences) for rank in range(sizes.ranks)]
        input_rows[0] = np.repeat(padding, shape.sequences)
        for work, (index, row) in zip(step, offsets, strict=True):
            sequence, past, next_token = work.sequence, FROM_DEVICE, FROM_DEVICE
            if work.start is not None:
                past, end = work.start, work.start + work.count
                token_ids[row : row + work.count] = sequence.tokens[past:end]
                next_token = FROM_DEVICE if work.samples else sequence.tokens[end]
            state_row = sizes.state_row(sequence.rank, sequence.state_index)
            last_page = len(sequence.pages) - 1, sequence.pages[-1]
            input_rows[:, index] = state_row, work.count, past, next_token, *last_page
        return np.concatenate([token_ids, input_rows.ravel()])


def _images_in(work: Work, first_row: int) -> Iterator[tuple[PromptImage, int, range]]:
    """Each with its first row in the step, and those of its tokens that the chunk holds."""
    if work.start is not None:
        for image in work.sequence.images:
            ahead = work.start - image.start
            if tokens := range(max(ahead, 0), min(ahead + work.count, image.tokens)):
                yield image, first_row + tokens.start - ahead, tokens
