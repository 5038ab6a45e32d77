"""Images of more than 8 bits per channel, and HEIC."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
import tifffile
import tiny
from PIL import Image

import clipld
from clipld.cli.main import run_command
from clipld.data.images import decode_image
from clipld.data.pixel_values import infer_range

RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)
COLOR_RAMP = np.stack([RAMP, RAMP[::-1], RAMP**2], axis=2)


def encode_tiff(values, **options):
    options |= {"photometric": "rgb"} if values.ndim == 3 else {}
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def encode_wide_png(values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">2I5B", *values.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


ENCODERS = {
    "float32": lambda x: encode_tiff(x.astype("f4")),
    "float64": lambda x: encode_tiff(x * 255),
    "int32": lambda x: encode_tiff((x * 3e6).astype("i4")),
    "signed": lambda x: encode_tiff((x * 3000 - 1000).astype("i2")),
    "12 bits": lambda x: encode_tiff((x * 4095).astype("u2")),
    "big-endian": lambda x: encode_tiff((x * 4095).astype(">u2")),
    "compressed": lambda x: encode_tiff((x * 1023).astype("u2"), compression="zlib"),
    "16 bits": lambda x: encode_tiff((x * 65535).astype("u2")),
}


@pytest.mark.parametrize("values", [RAMP, COLOR_RAMP], ids=["gray", "color"])
@pytest.mark.parametrize("kind", ENCODERS)
def test_wide_tiff_fills_8_bits(kind, values):
    actual = np.asarray(decode_image(ENCODERS[kind](values)))
    assert np.abs(actual - 255 * values.reshape(48, 64, -1)).max() < 1.5


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_planar_tiff_and_color_png_keep_low_bits(dtype):
    values = (COLOR_RAMP * 4095).astype(dtype)
    for data in (
        encode_wide_png(values),
        encode_tiff(np.moveaxis(values, 2, 0), planarconfig="separate"),
    ):
        assert np.abs(np.asarray(decode_image(data, None, (0, 4095))) - 255 * COLOR_RAMP).max() < 1


def test_nan_is_black_and_many_bands_are_named():
    values = np.where(RAMP < 0.1, np.nan, RAMP).astype("f4")
    values[-1, -1] = -3.4e38
    actual = np.asarray(decode_image(encode_tiff(values)))[..., 0]
    assert (actual[0, 0], actual[24, 0], actual[-1, -1]) == (0, 128, 0)
    bands = encode_tiff(np.zeros((8, 8, 13), "f4"), planarconfig="contig")
    assert "save 1 or 3 of its bands" in decode_image(bands)


@pytest.mark.parametrize(
    ("dtype", "high", "marker"), [("f4", 1, -9999), ("u2", 1023, 65535), ("f2", 1, np.nan)]
)
@pytest.mark.filterwarnings("error")
def test_missing_data_does_not_widen_range(dtype, high, marker):
    values = (RAMP * high).astype(dtype)
    values[:, :20] = marker
    assert (
        np.abs(np.asarray(decode_image(encode_tiff(values)))[:, 20:, 0] - 255 * RAMP[:, 20:]).max()
        < 1.5
    )


@pytest.mark.parametrize(("fourth", "corner"), [(4095, 0), (65535, 255)], ids=["band", "alpha"])
def test_fourth_channel_is_alpha_only_if_some_pixel_is_opaque(fourth, corner):
    values = np.dstack([4095 * RAMP] * 3 + [fourth * (RAMP > 0.5)]).astype("u2")
    actual = np.asarray(decode_image(encode_tiff(values)))
    assert (actual[0, 0, 0], actual[36, 0, 0]) == (corner, 191)


@pytest.mark.parametrize("seed", range(20))
def test_inferred_range_gives_contrast_despite_outliers(seed):
    rng = np.random.default_rng(seed)
    width = 10 ** rng.uniform(2.5, 6) if seed % 2 else 10 ** rng.uniform(-3, 6)
    values = rng.choice([0, -width, 20 * width + 300]) + width * rng.random(10_000)
    values[:3] = 1e9
    low, high = infer_range(values.astype("i4" if seed % 2 else "f4"))
    scaled = (values[3:] - low) / (high - low)
    assert np.ptp(scaled) > 0.2 and -0.01 < scaled.min() < scaled.max() < 1.03


def write_scans(directory, encode):
    for number in range(40):
        (class_directory := directory / ["dark", "bright"][number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        values = np.roll(RAMP, 70 * number) * [0.05, 1][number % 2]
        (class_directory / f"{number}.tif").write_bytes(encode(values))
    return directory


@pytest.mark.parametrize("flags", [{}, {"aug_cfg": "scale=(0.2,1)"}])
def test_run_equals_one_on_8_bit_images_and_stores_range(train_model, tmp_path, capsys, flags):
    """A range for each image would brighten the dark class."""

    def quantize(values):
        return (values * 255).round().astype("u1")

    plain = write_scans(tmp_path / "plain", lambda x: encode_tiff(quantize(x)))
    wide = write_scans(
        tmp_path / "wide", lambda x: encode_tiff((quantize(x) / 255 * 4095).astype("u2"))
    )
    expected, actual = (
        train_model(train_data=d, val_data=d, select="last", **flags) for d in (plain, wide)
    )
    assert tiny.are_weights_equal(*(tiny.read_weights(r.model_path) for r in (expected, actual)))
    assert (actual.after, capsys.readouterr().out.count("pixel range 0 to 4095")) == (
        expected.after,
        1,
    )
    config = json.loads((actual.model_path / "open_clip_config.json").read_text())
    assert config["clipld"]["pixel_range"] == [0, 4095]

    dim = write_scans(tmp_path / "dim", lambda x: encode_tiff((x * 1000).astype("u2")))
    floats = write_scans(tmp_path / "floats", ENCODERS["float32"])
    for data, extra, text in (
        (dim, [], "0 to 4095"),
        (floats, [], "0 to 1"),
        (
            write_scans(tmp_path / "14", lambda x: encode_tiff((x * 16000).astype("u2"))),
            [],
            "0 to 16383",
        ),
        (dim, ["--pixel-range", "-5", "9"], "-5 to 9"),
    ):
        assert (
            run_command(
                "evaluate", ["--model", str(actual.folder), "--val-data", str(data), *extra]
            )
            == 0
        )
        assert f"pixel range {text}\n" in capsys.readouterr().out


def test_stream_has_one_range(train_model, tmp_path, capsys):
    files = sorted(write_scans(tmp_path / "d", ENCODERS["12 bits"]).glob("*/*"))
    members = [
        m
        for n, f in enumerate(files)
        for m in ((f"{n}.tif", f.read_bytes()), (f"{n}.txt", f"scan {n}"))
    ]
    train_model(
        train_data=tiny.write_tar(tmp_path / "0.tar", members), train_num_samples=32, dry_run=True
    )
    assert "pixel range 0 to 4095" in capsys.readouterr().out


def test_ambiguous_or_empty_range_is_an_error(train_model, tmp_path):
    root = write_scans(tmp_path / "d", ENCODERS["12 bits"])
    (root / "bright/float.tif").write_bytes(ENCODERS["float32"](RAMP))
    with pytest.raises(clipld.InputError, match=r"mixes float and integer .* --pixel-range"):
        train_model(train_data=root)
    with pytest.raises(clipld.InputError, match="LOW must be below HIGH"):
        train_model(train_data=root, pixel_range=(3, 3))


def test_heic_is_decoded_upright():
    image, exif = Image.new("RGB", (64, 32), (200, 30, 30)), Image.Exif()
    exif[0x0112] = 6
    image.save(file := io.BytesIO(), "HEIF", exif=exif.tobytes())
    decoded = decode_image(file.getvalue())
    assert decoded.size == (32, 64)
    assert decoded.getpixel((9, 9)) == pytest.approx((200, 30, 30), abs=4)
