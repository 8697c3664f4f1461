"""Decodes a picture with Pillow, to upright 8-bit RGB. It is imported on first use, since Pillow is an extra."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from foretree.runtime.errors import ForetreeError, brief

try:
    from PIL import ExifTags, Image, UnidentifiedImageError
except ImportError as error:
    raise ForetreeError("pictures need Pillow: pip install 'foretree[pictures]'") from error

# Pillow knows many more, of which some are little tested and one runs Ghostscript.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WebP", "TIFF")
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # the memory of a resize grows with a side, however thin the picture
# By EXIF orientation. ImageOps.exif_transpose also writes the tags back, and fails on those that cameras get wrong.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, name: str) -> Image.Image:
    """Of an animation, the first frame."""
    with _reading(name):
        return _upright_rgb(_open(data), name)


def snapshot(image: object, name: str) -> Image.Image:
    """A copy of the caller's own, which it may go on to change."""
    if not isinstance(image, Image.Image):
        raise ForetreeError(f"a picture must be a path, bytes, a PIL image or a data URL, not {brief(image)}")
    with _reading(name):
        upright = _upright_rgb(image, name)
        copy = upright.copy() if upright is image else upright
        copy.info = {}  # or saving it would write tags that have been applied
        return copy


def as_file(content: bytes | Image.Image, name: str) -> tuple[str, bytes]:
    """Its media type and its bytes."""
    if isinstance(content, bytes):
        with _reading(name):
            kind = _open(content).format or ""
        return f"image/{'jpeg' if kind == 'MPO' else kind.lower()}", content  # phones add a depth map to a JPEG
    content.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "image/png", file.getvalue()


def _open(data: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ForetreeError(
            f"{name} has {width} by {height} pixels: the limits are 1 to {MAX_SIDE} a side, and {MAX_PIXELS} in all"
        )
    if image.mode in ("I", "F"):
        raise ForetreeError(f"{name} has signed or 32-bit samples, whose range is unknown: save it with 8 or 16 bits")
    image.load()  # which turns a TIFF, and drops its tag
    turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _rgb(image)
    return image if turn is None else image.transpose(turn)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip at 255, and leave it nearly all white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (ForetreeError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise ForetreeError(f"{name} is damaged, or in none of the formats {', '.join(FORMATS)}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ForetreeError(f"{name} has more than the limit of {MAX_PIXELS} pixels") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ForetreeError(f"{name} is cut short or damaged ({error})") from error
