"""Reads images of more than 8 bits per channel, and maps their values to 8 bits."""

import io
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clipld.data import limits

type PixelRange = tuple[float, float]  # the values of black and white

BIT_DEPTHS = (8, 10, 12, 14, 16)
OUTLIER_PERCENT = 0.1  # at each end, such as hot pixels
SAMPLE_SIDE = 64
NO_DATA_VALUES = (-(2**31), -99999, -32768, -32767, -9999, 32767, 65535, 2**31 - 1, 2**32 - 1)
_WIDE_RAW_MODE = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")


def is_wide_gray(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def read_wide_color(image: Any, reopen: Callable[[], Any]) -> np.ndarray | None:
    """Return (H, W, channels) uint16 for a 16-bit colour image that is not loaded yet.

    Pillow keeps only the high bytes. Declaring the other byte order makes it keep the low ones.
    """
    modes = [t.args[0] if isinstance(t.args, tuple) else t.args for t in getattr(image, "tile", ())]
    matches: list[Any] = [_WIDE_RAW_MODE.fullmatch(str(mode)) for mode in modes]
    if not (matches and all(matches)) or 2 * math.prod(image.size) > limits.MAX_FULL_SIZE_PIXELS:
        return None
    with reopen() as low:
        for number, (tile, match) in enumerate(zip(low.tile, matches, strict=True)):
            mode = f"{match[1]};16{'L' if match[2] == 'B' else 'B'}"
            args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            low.tile[number] = tile._replace(args=args)
        return np.asarray(image, np.uint16) << 8 | np.asarray(low)


def read_tiff_array(source: Path | str | bytes) -> np.ndarray | None:
    """Read a TIFF that Pillow cannot, such as float RGB, as (H, W, 1 or 3). None: not a TIFF."""
    import tifffile  # imported lazily, as few datasets need it

    try:
        file = tifffile.TiffFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except tifffile.TiffFileError:
        return None
    with file:
        if (page := file.pages.first).samplesperpixel not in (1, 3) or page.imagedepth > 1:
            raise ValueError(f"a TIFF of shape {page.shape}; save 1 or 3 of its bands")
        if page.nbytes > 3 * limits.MAX_FULL_SIZE_PIXELS:
            raise ValueError(f"a TIFF of {page.nbytes:,} bytes of {page.dtype}; scale it down")
        values = page.asarray()
        return (
            np.moveaxis(values, page.axes.index("S"), 2) if values.ndim == 3 else values[..., None]
        )


def sample_values(pixels: Image.Image | np.ndarray) -> np.ndarray:
    """Return colour values from a regular grid, without those that mark missing data."""
    if isinstance(pixels, Image.Image):
        size = min(pixels.width, SAMPLE_SIDE), min(pixels.height, SAMPLE_SIDE)
        pixels = np.asarray(pixels.resize(size, Image.Resampling.NEAREST))[..., None]
    row_step, column_step = (max(1, side // SAMPLE_SIDE) for side in pixels.shape[:2])
    values = pixels[::row_step, ::column_step, :3]
    wide = values.astype(float)
    return values[(np.abs(wide) < 1e30) & ~np.isin(wide, NO_DATA_VALUES)]  # also excludes NaN


def infer_range(values: np.ndarray) -> PixelRange:
    """Return a conventional range if `values` fill it, and otherwise their own."""
    if not len(values):
        return 0.0, 1.0 if values.dtype.kind == "f" else 65535.0
    low, high = np.percentile(
        values.astype(float), [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT]
    ).tolist()
    is_offset = 0 < 8 * (high - low) < high  # as in thermal images, which would be flat
    if low < -high / 100 or (is_offset and high > 255):
        return float(f"{low:.6g}"), float(f"{high:.6g}") if high > low else low + 1
    is_float = values.dtype.kind == "f"
    maxima = (1, 255) if is_float else tuple(2**bits - 1 for bits in (1, *BIT_DEPTHS))
    for maximum in maxima:
        if high <= maximum * (1.02 if is_float else 1) and (
            high > maximum / 4 or not (is_float and high)
        ):
            return 0.0, float(maximum)
    return 0.0, float(f"{high:.6g}")


def scale_to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    low, high = pixel_range
    scaled = (np.nan_to_num(values, nan=low).clip(*np.array(pixel_range)) - low) * (
        255 / (high - low)
    )
    return scaled.round().astype(np.uint8)


def convert_array(values: np.ndarray, pixel_range: PixelRange) -> Image.Image:
    """Convert (H, W, 1, 3 or 4), a few rows at a time. A fourth channel is 16-bit alpha."""
    if values.shape[2] == 4 and values[..., 3].max() < 65535:  # nothing is opaque: a fourth band
        values = values[..., :3]
    pixels = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), 256):
        pixels[top : top + 256] = scale_to_bytes(values[top : top + 256], pixel_range)
    if values.shape[2] == 4:
        pixels[..., 3] = values[..., 3] >> 8
    return Image.fromarray(pixels[..., 0] if values.shape[2] == 1 else pixels)
