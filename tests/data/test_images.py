import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from clipld.data import images, limits
from clipld.data.images import decode_image
from clipld.data.transforms import build_transform


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "a.jpg", exif=exif)
    assert decode_image(tmp_path / "a.jpg").size == (10, 30)


@pytest.mark.parametrize(
    ("image", "format", "color"),
    [
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 255)), "PNG", (0, 0, 0)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (4, 4), (0, 0, 255)).convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_color_modes_convert_to_rgb_regardless_of_extension(tmp_path, image, format, color):
    image.save(tmp_path / "a.jpg", format)
    assert decode_image(tmp_path / "a.jpg").getpixel((0, 0)) == color


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "1", "I;16"])
def test_conversion_in_strips_is_exact_and_large_image_is_reduced(monkeypatch, format, mode):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    image = Image.frombytes(mode, (60, 48), rng.bytes(60 * 48 * 4))
    options = {"transparency": 3} if mode == "P" else {}
    image.putpalette(rng.bytes(768)) if mode == "P" else None
    image.save(file := io.BytesIO(), format, exif=exif, **options)
    expected = decode_image(file.getvalue())
    monkeypatch.setattr(images, "_STRIP_PIXELS", 500)
    assert decode_image(file.getvalue()).tobytes() == expected.tobytes()
    monkeypatch.setattr(limits, "MAX_FULL_SIZE_PIXELS", 1000)
    monkeypatch.setattr(images, "_REDUCED_PIXELS", 400)
    assert decode_image(file.getvalue()).tobytes() == expected.reduce(3).tobytes()
    assert decode_image(file.getvalue(), 20).size == (24, 30)


def test_one_thread_decodes_all_oversized_images(monkeypatch):
    Image.new("L", (40, 40)).save(file := io.BytesIO(), "PNG")
    monkeypatch.setattr(limits, "MAX_FULL_SIZE_PIXELS", 1000)
    monkeypatch.setattr(images, "_load_as_rgb", lambda *_: threading.current_thread())
    with ThreadPoolExecutor(4) as executor:
        threads = set(executor.map(decode_image, [file.getvalue()] * 16))
    assert threads == {decode_image(file.getvalue())}


def test_invalid_files_return_reason(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "truncated.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "truncated.jpg").read_bytes()[:900])
    (tmp_path / "page.jpg").write_text("<html>")
    reasons = {"truncated": "truncated", "page": "not an image", "missing": "No such file"}
    for name, reason in reasons.items():
        assert reason in decode_image(tmp_path / f"{name}.jpg")


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "PPM", "JPEG2000"]
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decoded_image_is_independent_of_file(tmp_path, format, mode):
    Image.radial_gradient("L").convert(mode).save(file := tmp_path / "image", format)
    with Image.open(file) as original:
        expected = original.convert("RGB").tobytes()
    image = decode_image(file)
    file.write_bytes(bytes(file.stat().st_size))
    assert image.tobytes() == expected


def test_animation_decodes_to_first_frame(tmp_path):
    frames = [Image.new("RGB", (4, 4), color) for color in ("red", "blue")]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    assert decode_image((tmp_path / "a.gif").read_bytes()).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_reduced_jpeg_decode_approximates_full_decode(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pattern = Image.fromarray(rng.integers(0, 256, (5, 5, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = seed + 1
    pattern.resize(rng.integers(1800, 3000, 2).tolist()).save(tmp_path / "a.jpg", exif=exif)
    transform = build_transform({"size": 224}, augment=False)
    full, reduced = (decode_image(tmp_path / "a.jpg", s) for s in (None, transform.min_decode_size))
    assert 448 <= min(reduced.size) <= min(full.size) / 4 + 1
    assert (transform.apply(reduced).float() - transform.apply(full)).abs().mean() < 2


@pytest.mark.parametrize("aug_cfg", [[], ["use_timm=True"]])
def test_min_decode_size_accounts_for_smallest_crop(aug_cfg):
    transform = build_transform({"size": 100}, True, ["scale=(0.04,1)", *aug_cfg])
    assert transform.min_decode_size == 1000
