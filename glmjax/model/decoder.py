"""The whole model: embedding, a loop over the layers that the plan lists, final norm and output head."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int32

from glmjax.model.attention import SparseAttention
from glmjax.model.batch import Batch, Observer, Step
from glmjax.model.cache import Cache
from glmjax.model.config import ModelConfig
from glmjax.model.indexer import Indexer
from glmjax.model.kda import DeltaAttention
from glmjax.model.mlp import DenseMLP
from glmjax.model.moe import MixtureOfExperts
from glmjax.model.mtp import MTP_LAYER, MultiTokenPrediction, Reused
from glmjax.model.padding import pad_rows
from glmjax.model.plan import Loop, Parts, find_loops
from glmjax.model.residual import Residual
from glmjax.model.runtime import Runtime
from glmjax.model.weights import FormatOf, Scope, TensorSpec
from pallas_kernels.activations import Activations
from pallas_kernels.backend import FLOAT32
from pallas_kernels.dense_mla import Selection
from pallas_kernels.kda.reference import keep_tokens
from pallas_kernels.linear import linear
from pallas_kernels.stacks import Layer, from_storage
from pallas_kernels.top_k import selection_width

T = TypeVar("T")
_Carry = tuple[Residual, Cache, Selection]
_BLOCKS = {
    "mla": SparseAttention,
    "kda": DeltaAttention,
    "indexer": Indexer,
    "dense": DenseMLP,
    "moe": MixtureOfExperts,
}


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, runtime: Runtime, format_of: FormatOf, *, mtp: bool = False) -> None:
        """With `mtp`, the checkpoint's draft layer joins the stacks, and the caches, as one more layer."""

        def scope(*prefixes: str) -> Scope:
            return Scope(np.array(prefixes, object), format_of, config.quantization.scale_suffix, runtime)

        self.config, self.runtime = config, runtime
        vocab, hidden = config.vocab_size, config.hidden_size
        self.embed_tokens = scope(config.prefix).plain_matrix(
            "embed_tokens.weight", vocab, hidden, split_outputs="vocab"
        )
        self.norm = scope(config.prefix).gain("norm.weight", hidden)
        self.lm_head = scope("").linear("lm_head", vocab, hidden, split_outputs="vocab")

        # Blocks of one kind share a stack if their weights have the same formats.
        structures: list[Any] = []
        members: dict[tuple[str, str, ModelConfig], list[str]] = {}
        depth = len(config.layers)

        def join_stack(kind: str, number: int) -> str:
            prefix = f"{config.prefix}layers.{number}."
            own_config = config if number < depth else replace(config, hyper=None)  # a draft layer's residual is plain
            structure = jax.tree.structure(_BLOCKS[kind](own_config, scope(prefix)))
            if structure not in structures:
                structures.append(structure)
            name = f"{kind}_{structures.index(structure)}"
            members.setdefault((kind, name, own_config), []).append(prefix)
            return name

        layers = []
        self.plans = (*config.layers, MTP_LAYER) if mtp else config.layers
        for number, plan in enumerate(self.plans):
            index = (join_stack("indexer", number), "index") if plan.indexer == "own" else (None, None)
            layers.append(
                Parts("all", join_stack(plan.mixer, number), plan.mixer, join_stack(plan.mlp, number), *index)
            )
        self.loops, self.mtp_loops = find_loops(layers[:depth]), find_loops(layers, depth)
        self.mtp = MultiTokenPrediction(config, scope(f"{config.prefix}layers.{depth}.")) if mtp else None
        self.stacks = nnx.Dict({name: _BLOCKS[kind](own, scope(*each)) for (kind, name, own), each in members.items()})

    def with_weights(self, make: Callable[[list[TensorSpec]], list[Array]]) -> "Decoder":
        """This declared model with arrays in place of its specs. `make` gives those of the checkpoint's tensors."""
        specs, structure = jax.tree.flatten(self)
        made = iter(make([spec for spec in specs if spec.names.size]))
        model = jax.tree.unflatten(structure, [next(made) if spec.names.size else spec for spec in specs])
        for stack in model.stacks.values():
            if isinstance(stack, DeltaAttention):
                stack.fill_copies()
        return model

    def with_shapes(self) -> "Decoder":
        """This declared model with shapes in place of weights, which is enough to compile it."""
        sharding = self.runtime.layout.sharding
        return jax.tree.map(
            lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding(*spec.axes)), self
        )

    def new_cache(self, pages: int, slots: int = 1, drafts: int = 0) -> Cache:
        """With `drafts`, a step may hold that many for each sequence, and `keep` must follow every step."""
        return Cache.empty(self.config, self.plans, self.runtime, pages, slots, drafts)

    @property
    def ranks(self) -> int:
        """How many groups of devices hold sequences of their own."""
        return self.runtime.layout.shards("sequences")

    @property
    def bytes_on_device(self) -> int:
        """Of a declared model's weights."""
        return sum(spec.bytes_on_device(self.runtime.layout) for spec in jax.tree.leaves(self))

    @property
    def cache_shardings(self) -> Any:
        return Cache.shardings(self.config, self.runtime.layout)

    def __call__(
        self, batch: Batch, cache: Cache, observer: Observer | None = None
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        """One step: caches the batch's tokens and returns their hidden states, after the final norm."""
        return self._on_each_device(functools.partial(Decoder._step, observer=observer), cache, batch)

    def keep(self, batch: Batch, kept: Int32[Array, " sequences"], cache: Cache) -> Cache:
        """Settles a step with drafts: of each decoding sequence's tokens, only the first `kept` stand."""
        return self._on_each_device(Decoder._keep, cache, batch, kept)[1] if cache.recurrent else cache

    def copy_state(self, cache: Cache, sources: Int32[Array, " ranks"], targets: Int32[Array, " ranks"]) -> Cache:
        """On each rank, copies one state slot to another."""
        return self._on_each_device(Decoder._copy_state, cache, sources, targets)[1]

    def draft(
        self, batch: Batch, hidden: Float[Array, "tokens hidden"], cache: Cache, reused: Reused | None = None
    ) -> tuple[Float[Array, "tokens hidden"], Cache, Int32[Array, "tokens selected"]]:
        """One step of the MTP layer. Given the token after a row's position, it predicts the one after that.

        Also returns what each row attended to.
        """
        (hidden, selected), cache = self._on_each_device(Decoder._draft, cache, batch, hidden, reused)
        return hidden, cache, selected

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        padded = pad_rows(hidden, self.ranks)
        return self._on_each_device(lambda model, _, rows: (model._logits(rows), None), None, padded)[0][: len(hidden)]

    def _on_each_device(
        self, method: Callable[..., tuple[T, Any]], cache: Cache | None, *arguments: Any
    ) -> tuple[T, Cache]:
        """Runs `method` on each device's shard of the weights and the cache, and on its rank's rows of all else."""
        layout, rows = self.runtime.layout, self.runtime.layout.sharding("sequences").spec
        assert all(each.ranks == self.ranks for each in arguments if isinstance(each, Batch))
        arguments = tuple(replace(each, ranks=1) if isinstance(each, Batch) else each for each in arguments)
        argument_specs = jax.tree.map(lambda array: rows if jnp.ndim(array) else layout.sharding().spec, arguments)
        weights, structure = jax.tree.flatten(self)
        parameters = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, nnx.Param))
        weight_specs = [layout.sharding(*parameter.axes).spec for parameter in parameters]
        cache_specs = cache and jax.tree.map(lambda sharding: sharding.spec, self.cache_shardings)
        return jax.shard_map(
            lambda weights, cache, arguments: method(jax.tree.unflatten(structure, weights), cache, *arguments),
            mesh=layout.mesh,
            in_specs=(weight_specs, cache_specs, argument_specs),
            out_specs=(rows, cache_specs),
            check_vma=False,
        )(weights, cache, arguments)

    def _step(
        self, cache: Cache, batch: Batch, observer: Observer | None
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        config = self.config
        step = replace(Step.begin(config, self.runtime, batch, cache.recurrent), observer=observer)
        residual = Residual.start(self._embed(batch.token_ids), config.hyper.streams if config.hyper else None)
        residual, cache, _ = self._run(step, self.loops, residual, cache)
        return residual.output(step.backend, self.norm.at(Layer.at(0)), config.rms_norm_eps), cache

    def _keep(self, cache: Cache, batch: Batch, kept: Int32[Array, " sequences"]) -> tuple[None, Cache]:
        assert cache.recurrent is not None
        return None, cache._replace(recurrent=keep_tokens(self.runtime.backend, batch.spans(), kept, cache.recurrent))

    def _copy_state(self, cache: Cache, source: Int32[Array, "1"], target: Int32[Array, "1"]) -> tuple[None, Cache]:
        return None, cache.copy_slot(source[0], target[0])

    def _draft(
        self, cache: Cache, batch: Batch, hidden: Float[Array, "tokens hidden"], reused: Reused | None
    ) -> tuple[tuple[Float[Array, "tokens hidden"], Int32[Array, "tokens selected"]], Cache]:
        assert self.mtp is not None
        step, selected = Step.begin(self.config, self.runtime, batch, None, reused.ahead if reused else 0), None
        if reused:  # nothing would ever read these rows, so they are not cached
            step, selected = replace(step, slots=jnp.full_like(step.slots, -1), dense=None), reused.selected
        joined = self.mtp.join(step.backend, self._embed(batch.token_ids), hidden)
        residual, cache, selection = self._run(step, self.mtp_loops, Residual.start(joined, None), cache, selected)
        return (self.mtp.output(step.backend, residual), selection.slots), cache

    def _run(
        self,
        step: Step,
        loops: tuple[Loop, ...],
        residual: Residual,
        cache: Cache,
        selected: Int32[Array, "tokens selected"] | None = None,
    ) -> _Carry:
        """Given `selected`, every layer attends to that and no indexer runs."""
        runs_indexers = selected is None

        def run_layers(loop: Loop, repeat: Int32[Array, ""] | int, carry: _Carry) -> _Carry:
            residual, cache, selection = carry
            for layer in loop.body:
                at, names = layer.at(jnp.asarray(repeat, jnp.int32)), layer.stacks
                mixer = self.stacks[names.mixer]
                if isinstance(mixer, DeltaAttention):
                    assert cache.recurrent is not None
                    residual, state = mixer(step, at, residual, cache.recurrent)
                    cache = cache._replace(recurrent=state)
                else:
                    indexer = self.stacks[names.indexer] if names.indexer and runs_indexers else None
                    residual, cache, selection = mixer(step, at, residual, cache, selection, indexer)
                residual = self.stacks[names.mlp](step, at, residual)
                step.observe("stream", at.number, residual.stream)
            return residual, cache, selection

        if selected is None:
            pool = self.config.index_kpool
            selected = jnp.full((len(step.slots), selection_width(self.config.index_topk // pool, pool)), -1, jnp.int32)
        mask = jnp.zeros((len(step.slots), step.dense.reach // 32), jnp.int32) if step.dense else None
        carry = (residual, cache, Selection(selected, mask))
        for loop in loops:
            body = functools.partial(run_layers, loop)
            carry = jax.lax.fori_loop(0, loop.repeats, body, carry) if loop.repeats > 1 else body(0, carry)
        return carry

    def _embed(self, token_ids: Int32[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        peers, table = self.runtime.layout.peers("vocab"), self.embed_tokens.at(Layer.at(0))
        local_ids = peers.local_ids(token_ids, table.outputs)
        vectors = from_storage(table.stack[0, local_ids], table.format.dtype).astype(self.runtime.backend.dtype)
        held_here = (local_ids >= 0) & (local_ids < table.outputs)
        return peers.sum(jnp.where(held_here[:, None], vectors, 0))

    def _logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        (logits,) = linear(self.runtime.backend, Activations(hidden), [self.lm_head.at(Layer.at(0))], FLOAT32)
        return self.runtime.layout.peers("vocab").gather(logits, axis=1)
