"""From conversations with images to token ids and cells."""

import base64
import gc
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil, smart_resize

from glmjax.chat import Prompter
from glmjax.chat.images import prompt as image_prompt
from glmjax.chat.images.cells import cells_of, grid_for
from glmjax.chat.model_tokenizer import ModelTokenizer
from glmjax.checkpoint.config import read_config
from glmjax.checkpoint.files import TensorFiles
from glmjax.checkpoint.locate import locate
from glmjax.checkpoint.vision import with_vision
from glmjax.errors import ContextOverflow, InputError
from glmjax.loading.synthetic import FLASH_TOWER
from tests.support.images import data_url, header_of, image_part, picture, saved

FOLDER = locate("demo-flash")
WIDE, TALL = saved(picture(84, 28)), saved(picture(28, 56))
IMAGE = "<|begin_of_image|>{}<|end_of_image|>"


def prompter(template=None, wanted=True):
    (made := Prompter(FOLDER)).take_images_as(with_vision(read_config(FOLDER), TensorFiles(FOLDER), wanted=wanted))
    made.customize(template, None)
    return made


def encode(*parts, max_model_len=None, **options):
    seeing = prompter(**options)
    return seeing.encode(seeing.render([{"role": "user", "content": list(parts)}]), max_model_len)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(*[st.integers(1, 200) | st.integers(1, 9000) | st.integers(1, 400_000)] * 2)
def test_the_grid_is_transformers(width, height):
    assert tuple(28 * each for each in grid_for(width, height, FLASH_TOWER)) == smart_resize(2, height, width)


@pytest.mark.parametrize("size", [(1, 1), (17, 9), (111, 113), (112, 112), (131, 300), (3, 700), (901, 423)])
def test_the_pixels_are_transformers(size):
    config, image = replace(FLASH_TOWER, max_image_tokens=100), picture(*size)
    theirs = Glm5NextImageProcessorPil(max_image_tokens=100)([image], return_tensors="np")
    cells = cells_of(image, config)
    assert theirs["image_grid_thw"].tolist() == [[1, 2 * cells.shape[0], 2 * cells.shape[1]]]
    pixels = ((cells / 255 - config.image_mean) / config.image_std).reshape(-1, 2, 14, 2, 14, 3)
    patches = pixels.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 3, 196)
    np.testing.assert_allclose(patches, theirs["pixel_values"].reshape(-1, 3, 2, 196)[:, :, 0], atol=1e-6)


def test_each_image_gets_its_tokens_and_a_callers_text_gets_none():
    prompt = encode("a<|image|>", image_part(WIDE), image_part(TALL), "b")
    tokenizer = prompter().tokenizer
    assert f"a<|image|>{IMAGE.format('<|image|>' * 3)}{IMAGE.format('<|image|>' * 2)}b" in tokenizer.spell(prompt)
    places = [place for place, token in enumerate(prompt) if token == tokenizer.control_id("<|image|>")]
    assert [(image.start, image.grid) for image in prompt.images] == [(places[0], (1, 3)), (places[3], (2, 1))]
    assert len(places) == 5


def test_every_spelling_of_a_part_gives_the_same_image(tmp_path):
    (tmp_path / "a.png").write_bytes(WIDE)
    wrapped = base64.encodebytes(WIDE).decode().rstrip("=\n")
    parts = [
        image_part(WIDE),
        {"type": "image_url", "image_url": data_url(WIDE).replace("+", "%2B")},
        {"type": "image_url", "image_url": {"url": f"DATA:image/jpeg;name=a.png;base64,{wrapped}", "detail": "high"}},
        {"type": "image", "url": "data:;base64," + base64.urlsafe_b64encode(WIDE).decode()},
        {"type": "image", "image": WIDE},
        {"type": "image", "path": tmp_path / "a.png"},
        {"type": "image_pil", "image_pil": picture(84, 28)},
    ]
    assert len({image.digest for image in encode(*parts).images}) == 1


def test_an_open_image_that_changes_is_another_image():
    part = {"type": "image", "image": picture(30, 30)}
    (before,) = encode(part).images
    part["image"].putpixel((29, 29), (0, 0, 0))
    assert encode(part).images[0].digest != before.digest


def test_a_callers_image_is_not_kept_after_its_prompt():
    held = weakref.ref(image := picture(30, 31))
    encode({"type": "image", "image": image}).images[0].cells()
    del image
    gc.collect()
    assert held() is None


def test_a_file_is_decoded_once():
    parts = [image_part(saved(picture(40, 41 + number))) for number in range(20)]
    with mock.patch.object(image_prompt, "decode_image", wraps=image_prompt.decode_image) as decode:
        assert encode(*parts).images == encode(*parts).images
    assert decode.call_count == 20


def test_images_follow_a_template_that_reorders_and_none_is_lost():
    parts = "{% for part in messages[0].content if part is mapping %}{{ part.text or '<|image|>' }}{% endfor %}"
    reverse = parts.replace(".content", ".content | reverse")
    assert [each.grid for each in encode(image_part(WIDE), image_part(TALL), template=reverse).images] == [
        (2, 1),
        (1, 3),
    ]
    for template in ("{{ messages[0].content }}", parts.replace("'<|image|>'", "''"), parts * 2):
        with pytest.raises(InputError, match="chat template"):
            encode("?", image_part(WIDE), template=template)


def test_text_is_never_a_path_or_a_url(tmp_path):
    (path := tmp_path / "a.png").write_bytes(WIDE)
    for text in (str(path), path.as_uri(), "http://127.0.0.1:9/a.png", base64.b64encode(WIDE).decode(), None, 7):
        for name in ("image_url", "image", "url", "path"):
            with pytest.raises(InputError, match="image 2: it must be inline"):
                encode(image_part(WIDE), {"type": "image", name: text})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([image_part(header_of(9, 9))] * 513, "513 images; the limit is 512"),
        ([image_part(header_of(8192, 8192))] * 17, "pixels in all; the limit is 1,073,741,824"),
        ([image_part(WIDE), image_part(header_of(8193, 8192))], "image 2: it has 8193 x 8192 pixels"),
        ([image_part(header_of(448, 448))] * 5, "at least 1280 of images"),
        ([{"type": "image", "image": "data:;base64,A"}], "base64 is not valid"),
        ([{"type": "image", "image": Image.new("RGB", (0, 5))}], "0 x 5 pixels"),
        ([{"type": "video_url", "video_url": {"url": data_url(WIDE)}}], "video and audio are not supported"),
    ],
    ids=range(7),
)
def test_refusals_come_before_any_decoding(parts, message):
    with mock.patch.object(image_prompt, "decode_image") as decode, pytest.raises(InputError, match=message) as caught:
        encode(*parts, max_model_len=1024 if len(parts) == 5 else None)
    assert not decode.called and isinstance(caught.value, ContextOverflow) == ("at least" in message)


def test_no_image_passes_unseen():
    with pytest.raises(InputError, match=r"cannot see images: .* --language-model-only"):
        encode(image_part(WIDE), wanted=False)
    with pytest.raises(InputError, match=r"LLM\.chat"):
        ModelTokenizer(prompter()).apply_chat_template([{"role": "user", "content": [image_part(WIDE)]}])
