"""Image files as people save them, decoded to the colours that a viewer shows on a white page."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from glmjax.errors import InputError, first_line

MAX_PIXELS, MAX_SIDE = 2**26, 2**16
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # some of Pillow's others run external programs
_GREY_SCALES = {"L;2": 85, "L;4": 17}  # by Pillow's raw mode
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = bytes | Image.Image  # a file's content, or what a Python caller has opened


def image_size(source: ImageSource) -> tuple[int, int]:
    """Width and height before any rotation, from the header alone."""
    with _opened(source) as image:
        return image.size


def decode_image(source: ImageSource) -> Image.Image:
    """Upright and in RGB. Of an animation, the first frame."""
    with _opened(source) as image:
        if isinstance(image, PngImageFile) and image.tile and "transparency" in image.info:
            _mend_colour_key(image)
        image.load()
        # Pillow's `exif_transpose` also rewrites the other tags, and fails on those that cameras get wrong.
        with contextlib.suppress(Exception):
            image = image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
        if image.mode.startswith("I;16"):  # Pillow would clip its greys to white
            greys = np.asarray(image)
            greys = np.where(greys == image.info.get("transparency", -1), 255, np.rint(greys / 257))
            image = Image.fromarray(greys.astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _mend_colour_key(image: PngImageFile) -> None:
    """Pillow scales a PNG's pixels to 8 bits as it loads them, but not the colour that is marked as transparent."""
    raw_mode = str(image.tile[0].args)
    if raw_mode in _GREY_SCALES:
        image.info["transparency"] *= _GREY_SCALES[raw_mode]
    elif raw_mode == "RGB;16B":  # it keeps the upper bytes, which an opaque colour may share with the key
        assert image.fp
        image.fp.seek(0)
        lower = PngImageFile(image.fp)
        lower.tile = [lower.tile[0]._replace(args="RGB;16L")]
        upper_key, lower_key = np.divmod(image.info.pop("transparency"), 256)
        opaque = (np.asarray(lower) != lower_key).any(axis=2) | (np.asarray(image) != upper_key).any(axis=2)
        image.putalpha(Image.fromarray(opaque))


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    limits = f"the limit is {MAX_PIXELS:,}, and 1 to {MAX_SIDE:,} on each side"
    try:
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise InputError(f"it has {image.width} x {image.height} pixels; {limits}")
        if image.mode in ("I", "F"):
            raise InputError(f"its mode {image.mode} does not say which value is white: convert it to 8 bits")
        yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"it has too many pixels; {limits}") from error
    except UnidentifiedImageError as error:
        raise InputError("it is not a PNG, JPEG, WebP or GIF file") from error
    except Exception as error:  # Pillow's decoders raise all kinds
        closed = "" if isinstance(source, bytes) else ", and its file may have been closed"
        raise InputError(f"it cannot be decoded{closed}: {first_line(error)}") from error
