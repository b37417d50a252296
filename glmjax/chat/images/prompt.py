"""Token ids with the images that stand among them.

An agent sends all its earlier screenshots with each turn. So a file that has been decoded is known by its hash after
that. A waiting prompt holds only its files, since pixels can take a thousand times the room.
"""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8

from glmjax.chat.images.cells import cells_of, grid_for
from glmjax.chat.images.parts import source_of
from glmjax.errors import ContextOverflow, InputError, located
from glmjax.io.images import ImageSource, decode_image, image_size
from glmjax.model.config import VisionConfig

MAX_IMAGES, MAX_TOTAL_PIXELS = 512, 2**30  # of one prompt
_IMAGE_RUN = 4  # tokens


class _Key(NamedTuple):
    file_hash: object
    config: VisionConfig
    salt: str | None  # so that timing tells nothing of others' images


@dataclass(frozen=True)
class _File:
    key: _Key
    source: ImageSource = field(compare=False)


@dataclass(frozen=True)
class PromptImage:
    start: int  # its first token's position
    grid: tuple[int, int]
    digest: bytes  # of the salt and the pixels, however they were saved
    file: _File = field(repr=False)

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def held_bytes(self) -> int:
        return len(self.file.source) if isinstance(self.file.source, bytes) else 0

    def cells(self) -> UInt8[np.ndarray, "rows columns side side 3"]:
        return _cells(self.file)


class ImagePrompt(list[int]):
    images: Sequence[PromptImage] = ()


def images_in(prompt: Sequence[int]) -> Sequence[PromptImage]:
    return prompt.images if isinstance(prompt, ImagePrompt) else ()


def check_no_image_is_lost(prompt: Sequence[int], config: VisionConfig | None) -> None:
    """The token ids of a prompt with images do not hold them. Random ids are never such a run."""
    if config and not images_in(prompt) and config.image_token_id in prompt:
        marks = np.asarray(prompt) == config.image_token_id
        if np.convolve(marks, np.ones(_IMAGE_RUN)).max() >= _IMAGE_RUN:
            raise InputError("the prompt has an image's tokens, but token ids cannot carry the image: send messages")


def with_images(
    token_ids: Sequence[int],
    parts: Sequence[Mapping[str, Any]],
    config: VisionConfig,
    max_model_len: int | None = None,
    salt: str | None = None,
) -> ImagePrompt:
    """Each image token becomes as many as its image has cells. Limits are checked before any image is decoded."""
    if len(parts) > MAX_IMAGES:
        raise InputError(f"the prompt has {len(parts)} images; the limit is {MAX_IMAGES}")
    places = [place for place, token_id in enumerate(token_ids) if token_id == config.image_token_id]
    if len(places) != len(parts):
        raise InputError(f"the chat template wrote {len(places)} image tokens for {len(parts)} images")
    sources, sizes = [], []
    for number, part in enumerate(parts, 1):
        with located(f"image {number}"):
            sources.append(source_of(part))
            sizes.append(image_size(sources[-1]))
    _check_totals(sizes, len(token_ids) - len(parts), config, max_model_len)

    prompt, images, done = ImagePrompt(), [], 0
    for number, (place, source) in enumerate(zip(places, sources, strict=True), 1):
        # A caller's own image object may change between calls, so nothing is known of it.
        file_hash = hashlib.sha256(source).digest() if isinstance(source, bytes) else object()
        file = _File(_Key(file_hash, config, salt), source)
        prompt += token_ids[done:place]
        with located(f"image {number}"):
            images.append(PromptImage(len(prompt), *_grid_and_digest(file), file))
        prompt += [config.image_token_id] * images[-1].tokens
        done = place + 1
    prompt += token_ids[done:]
    prompt.images = images
    return prompt


def _check_totals(sizes: list[tuple[int, int]], text: int, config: VisionConfig, max_model_len: int | None) -> None:
    if (pixels := sum(map(math.prod, sizes))) > MAX_TOTAL_PIXELS:
        raise InputError(f"the prompt's images have {pixels:,} pixels in all; the limit is {MAX_TOTAL_PIXELS:,}")
    # Whether an image is to be turned may show only once it is decoded.
    least = sum(min(math.prod(grid_for(*each, config)) for each in (size, size[::-1])) for size in sizes)
    if max_model_len and text + least > max_model_len:
        raise ContextOverflow(max_model_len, text + least, f"{text} of text and at least {least} of images")


def _grid_and_digest(file: _File) -> tuple[tuple[int, int], bytes]:
    if not (known := _known(file.key)):
        cells = _cells(file)
        digest = hashlib.sha256(ascii((file.key.salt, cells.shape)).encode())
        digest.update(cells.data)
        known.append((cells.shape[:2], digest.digest()))
    return known[0]


@functools.lru_cache(2**14)
def _known(key: _Key) -> list[Any]:
    """A place for what was found. Keyed by the file itself, the cache would keep its content."""
    return []


@functools.lru_cache(128)  # until the tower reads them; 19 MB each at most
def _decoded(key: _Key) -> list[np.ndarray]:
    """Likewise, for the cells."""
    return []


def _cells(file: _File) -> UInt8[np.ndarray, "rows columns side side 3"]:
    if not (decoded := _decoded(file.key)):
        decoded.append(cells_of(decode_image(file.source), file.key.config))
    return decoded[0]
