"""Pictures as people have them, and as they should not."""

import base64
import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from foretree import ForetreeError
from foretree.runtime.pictures import decoding, parts
from vlms import data_url, noise, saved

PNG = saved(noise())


def pixels_of(given):
    picture = parts.read_picture(given if isinstance(given, dict) else {"type": "image", "image": given})
    content = picture.content
    return np.asarray(decoding.decode(content, picture.name) if isinstance(content, bytes) else content)


def claiming(width, height):
    """A PNG whose header states this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("RGBA", "LA", "L", "1", "P")),
        *((mode, "JPEG", {"progressive": True}) for mode in ("RGB", "L", "CMYK")),
        ("P", "PNG", {"transparency": 3}),
        ("P", "GIF", {"transparency": 3}),
        ("RGB", "GIF", {"save_all": True, "append_images": [noise(seed=2)]}),
        ("RGB", "MPO", {"save_all": True, "append_images": [noise(seed=2)]}),
        ("RGBA", "WEBP", {}),
        ("RGB", "BMP", {}),
        ("CMYK", "TIFF", {"compression": "tiff_lzw"}),
    ],
)
def test_modes_and_formats_give_the_pixels_of_transformers(mode, kind, options):
    image = noise()
    image.putalpha(noise(seed=1).convert("L"))
    data = saved((image if "A" in mode else noise()).convert(mode), kind, **options)
    expected = convert_to_rgb(Image.open(io.BytesIO(data)), return_numpy=True)
    assert np.array_equal(pixels_of(data), expected)
    assert np.array_equal(pixels_of(Image.open(io.BytesIO(data))), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_upright_once(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(noise(), kind, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert expected.shape[:2] == ((50, 30) if 5 <= orientation <= 8 else (30, 50))
        for given in data, Image.open(io.BytesIO(data)):
            kept = parts.with_data_url(parts.read_picture({"type": "image", "image": given}))
            assert np.array_equal(pixels_of(given), expected) and np.array_equal(pixels_of(kept), expected)


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bits_are_scaled_and_not_clipped(kind, order):
    grey = np.asarray(noise().convert("L"))
    deep = Image.fromarray((grey.astype(int) * 257).astype(order))
    assert np.array_equal(pixels_of(saved(deep, kind)), np.dstack([grey] * 3))
    clear = pixels_of(saved(Image.fromarray(grey * np.uint16(257)), transparency=int(grey[0, 0]) * 257))
    assert np.array_equal(clear[..., 0], np.where(grey == grey[0, 0], 255, grey))


def test_every_shape_of_part(tmp_path):
    (path := tmp_path / "a picture.jpg").write_bytes(PNG)  # the content decides, not the name
    url, wrapped = data_url(noise()), base64.encodebytes(PNG).decode()
    for part in [
        *({"type": "image", "image": each} for each in (path, str(path), bytearray(PNG), url, noise())),
        {"type": "image", "path": str(path), "text": None},
        {"type": "image", "url": f"DATA:;base64,{wrapped}"},
        {"type": "image", "base64": base64.urlsafe_b64encode(PNG).decode().rstrip("=")},
        {"type": "image_url", "image_url": url},
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "input_image", "image_url": url, "detail": "auto", "file_id": None},
    ]:
        assert np.array_equal(pixels_of(part), noise())


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning", "ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (b"", "is empty"),
        (b"<svg/>", "none of the formats JPEG, PNG"),
        *((saved(noise(), kind), "none of the formats") for kind in ("EPS", "PPM", "ICO")),
        *((saved(noise(), kind)[:900], "damaged") for kind in decoding.FORMATS),
        (claiming(9000, 9000), "9000 by 9000 pixels: .* 80000000 in all"),
        (claiming(10000, 10000), "80000000"),
        (claiming(60000, 60000), "limit of 80000000 pixels"),
        (claiming(70000, 1), "65535 a side"),
        (Image.new("RGB", (0, 5)), "0 by 5"),
        (saved(noise().convert("F"), "TIFF"), "8 or 16 bits"),
        (np.zeros((5, 5, 3)), "must be a path, bytes, a PIL image or a data URL"),
        ("no-such.png", "cannot read no-such.png"),
        (".", "cannot read"),
        ("", "must be a path"),
        ("iVBOR" * 1000, "is no path"),
        ("https://pictures.invalid/a.png", "nothing is fetched"),
        ("data:image/png,abc", "must begin like"),
        ("data:image/png;base64,a*cé", "not valid base64"),
        ({"type": "image"}, "exactly one of"),
        ({"type": "image_url", "url": "a", "image_url": {"url": "b"}}, "exactly one of"),
        ({"type": "input_image", "file_id": "file-1"}, "'file_id' is not supported"),
        ({"type": "image", "image": PNG, "detail": "some"}, "detail must be one of"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_no_picture_gets_one_line(given, complaint):
    with pytest.raises(ForetreeError, match=complaint):
        pixels_of(given)


def test_the_limit_on_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MAX_BYTES", len(PNG) - 1)
    (path := tmp_path / "a.png").write_bytes(PNG)
    for given in path, PNG, data_url(noise()):
        with pytest.raises(ForetreeError, match=f"limit of {len(PNG) - 1} bytes"):
            pixels_of(given)


def test_without_pillow_the_extra_is_named(monkeypatch):
    image = noise()
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.delitem(sys.modules, decoding.__name__)
    with pytest.raises(ForetreeError, match=r"foretree\[pictures\]"):
        pixels_of(image)
