"""Image files as people save them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from glmjax.errors import InputError
from glmjax.io.images import decode_image, image_size
from tests.support.images import chunk, header_of, picture, saved, written

CLEAN = written("348+275")
INK = Image.merge("RGBA", [*Image.new("RGB", CLEAN.size).split(), CLEAN.convert("L").point(lambda grey: 255 - grey)])
GREYS = np.asarray(CLEAN.convert("L"), np.uint16) * 257
# Orientation 6, and an XResolution of "72".
ODD_EXIF = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)


def turned(format, orientation, **options):
    """Stored so that the EXIF tag sets it upright."""
    stored = {2: Image.FLIP_LEFT_RIGHT, 3: Image.ROTATE_180, 6: Image.ROTATE_90, 8: Image.ROTATE_270}[orientation]
    (exif := Image.Exif())[0x0112] = orientation
    return saved(CLEAN.transpose(stored), format, exif=exif, **options)


def with_exif_last():
    """As ImageMagick writes a PNG."""
    (exif := Image.Exif())[0x0112] = 6
    content = saved(CLEAN.transpose(Image.ROTATE_90))
    return content[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:]


def keyed(key):
    """Its paper is a dark colour, which is marked as transparent."""
    image = CLEAN.copy()
    image.paste(key, mask=CLEAN.convert("L").point(lambda grey: 255 * (grey == 255)))
    return saved(image, transparency=key)


LOSSLESS = {
    "png": saved(CLEAN),
    "grey": saved(CLEAN.convert("L")),
    "16 bits": saved(Image.fromarray(GREYS)),
    "palette": saved(CLEAN.quantize(256)),
    "alpha": saved(INK),
    "grey alpha": saved(INK.convert("LA")),
    "colour key": keyed((1, 2, 3)),
    "gif": saved(CLEAN, "GIF"),
    "transparent gif": saved(CLEAN.convert("L"), "GIF", transparency=255),
    "animated gif": saved(CLEAN, "GIF", save_all=True, append_images=[written("1111111")]),
    "animated webp": saved(CLEAN, "WEBP", lossless=True, save_all=True, append_images=[written("1111111")]),
    "webp alpha": saved(INK, "WEBP", lossless=True),
    "turned webp": turned("WEBP", 8, lossless=True),
    "mirrored png": turned("PNG", 2),
    "exif last": with_exif_last(),
    "junk exif": saved(CLEAN, exif=b"Exif\0\0junk junk junk"),
    "a text where exif wants a number": saved(CLEAN.transpose(Image.ROTATE_90), exif=ODD_EXIF),
    "16 bits with a key": saved(Image.fromarray(np.where(GREYS == 65535, np.uint16(999), GREYS)), transparency=999),
}
LOSSY = {
    "jpeg": saved(CLEAN, "JPEG", quality=95),
    "progressive": saved(CLEAN, "JPEG", quality=95, progressive=True),
    "cmyk": saved(CLEAN.convert("CMYK"), "JPEG", quality=95),
    "a phone's two pictures": saved(CLEAN, "MPO", quality=95, save_all=True, append_images=[written("1")]),
    **{f"orientation {each}": turned("JPEG", each, quality=95) for each in (3, 6, 8)},
}


@pytest.mark.parametrize("name", [*LOSSLESS, *LOSSY])
def test_a_saved_file_gives_the_clean_picture(name):
    decoded = decode_image((LOSSLESS | LOSSY)[name])
    assert (decoded.mode, decoded.size) == ("RGB", CLEAN.size)
    assert np.abs(np.asarray(decoded, int) - np.asarray(CLEAN)).max() <= (0 if name in LOSSLESS else 16)


@pytest.mark.parametrize(
    ("bits", "colour_type", "pixels", "key", "other"),
    [
        (2, 0, "60", "0001", 170),
        (4, 0, "3a", "0003", 170),
        (16, 2, "1234" * 3 + "5555" * 3, "1234" * 3, 85),
        (16, 2, "0001" * 3 + "0000" * 3, "0001" * 3, 0),
    ],
)
def test_a_transparent_colour_is_found_at_any_depth(bits, colour_type, pixels, key, other):
    """Pillow cannot write these, but optipng and ImageMagick do."""
    header, row = struct.pack(">IIBBxxx", 2, 1, bits, colour_type), zlib.compress(bytes.fromhex("00" + pixels))
    chunks = {b"IHDR": header, b"tRNS": bytes.fromhex(key), b"IDAT": row, b"IEND": b""}
    content = saved(CLEAN)[:8] + b"".join(chunk(*each) for each in chunks.items())
    opened = Image.open(io.BytesIO(content))
    for source in (content, opened, opened):
        assert np.asarray(decode_image(source)).tolist() == [[[255] * 3, [other] * 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (b"<svg/>", "not a PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a PNG"),
        (saved(CLEAN, "TIFF"), "not a PNG"),
        (saved(picture(90, 90))[:4000], "cannot be decoded"),
        (saved(picture(90, 90), "JPEG")[:1500], "cannot be decoded"),
        (header_of(8193, 8192), "8193 x 8192 pixels; the limit is"),
        (header_of(1, 65537), "65,536 on each side"),
        (Image.new("F", (9, 9)), "which value is white"),
        (header_of(2**20, 2**20), "too many pixels; the limit is"),
    ],
    ids=range(10),
)
def test_refusals(content, message):
    with pytest.raises(InputError, match=message):
        decode_image(content)


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_pillows(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    content = saved(picture(5, 3), exif=exif)
    np.testing.assert_array_equal(decode_image(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def test_the_size_needs_no_pixels():
    assert image_size(header_of(8192, 8192)) == (8192, 8192)
