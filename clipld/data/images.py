"""Thread-safe image decoding to RGB, with EXIF orientation and transparency applied."""

import io
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from clipld.data import limits
from clipld.data.pixel_values import (
    PixelRange,
    convert_array,
    infer_range,
    is_wide_gray,
    read_tiff_array,
    read_wide_color,
    sample_values,
    scale_to_bytes,
)

type Source = Path | str | bytes

if _HAS_HEIF := bool(find_spec("pillow_heif")):
    import pillow_heif

    pillow_heif.register_heif_opener()

# An allowlist, because Pillow passes some other formats, such as EPS, to external programs.
_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "AVIF",
    "TIFF",
    "BMP",
    "GIF",
    "PPM",
    "JPEG2000",
    *["HEIF"] * _HAS_HEIF,
)
_SUPPORTED_SUFFIXES = [s for s, name in Image.registered_extensions().items() if name in _FORMATS]
# Files with unsupported suffixes are indexed too, so that they are reported as skipped.
IMAGE_SUFFIXES = (*_SUPPORTED_SUFFIXES, ".heic", ".heif", ".jxl")

_HEIC_REMEDY = "; for HEIC, run: pip install pillow-heif"
_TOO_MANY_PIXELS = f"over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels; scale it down"
_STRIP_PIXELS = 1 << 22  # converted at a time, since conversion takes up to 26 bytes per pixel
_REDUCED_PIXELS = 16_000_000
# One thread decodes all oversized images. A lock would not bound their memory, because the
# allocator caches freed memory for each thread.
_oversized_decoder = ThreadPoolExecutor(1, "clipld-decode-oversized")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def decode_image(
    source: Source, min_decode_size: int | None = None, pixel_range: PixelRange | None = None
) -> Image.Image | str:
    """Return the fully loaded RGB image in `source`, or the reason that it is unusable.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale if both sides stay at least `min_decode_size`.
    An image that still has over `limits.MAX_FULL_SIZE_PIXELS` is reduced by an integer factor.
    `pixel_range` maps values of over 8 bits; by default it is inferred from this image alone.
    """
    try:
        with _open_pixels(source, min_decode_size) as (image, values):
            if values is not None:
                converted = convert_array(values, pixel_range or infer_range(sample_values(values)))
                converted.info = (
                    {"exif": image.info["exif"]} if image and "exif" in image.info else {}
                )
                return _load_as_rgb(converted, 1, None)
            if (pixel_count := image.width * image.height) <= limits.MAX_FULL_SIZE_PIXELS:
                return _load_as_rgb(image, 1, pixel_range)
            max_factor = min(image.size) // (min_decode_size or 1)
            factor = max(2, min(max_factor, math.ceil(math.sqrt(pixel_count / _REDUCED_PIXELS))))
            return _oversized_decoder.submit(_load_as_rgb, image, factor, pixel_range).result()
    except MemoryError:
        return "too large to decode in the free memory; scale it down"
    except Image.DecompressionBombError:
        return _TOO_MANY_PIXELS
    except Image.UnidentifiedImageError:
        return "not an image, or in an unsupported format" + _HEIC_REMEDY * (not _HAS_HEIF)
    except Exception as error:  # decoders raise many exception types for corrupt files
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def sample_wide_values(source: Source) -> np.ndarray | None:
    """Return some of the values of an image of over 8 bits per channel, or else None."""
    with suppress(Exception), _open_pixels(source) as (image, values):  # `decode_image` reports it
        if values is not None or is_wide_gray(image):
            return sample_values(image if values is None else values)
    return None


@contextmanager
def _open_pixels(
    source: Source, min_decode_size: int | None = None
) -> Iterator[tuple[Any, np.ndarray | None]]:
    """Yield the unloaded image, and its values if Pillow has no mode that can hold them."""

    def open_image() -> Any:
        return Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS
        )

    try:
        image = open_image()
    except Image.UnidentifiedImageError:
        if (values := read_tiff_array(source)) is None:
            raise
        _check_size(*values.shape[:2])
        yield None, values
        return
    with image:
        _check_size(*image.size)
        if min_decode_size:
            image.draft(None, (min_decode_size, min_decode_size))
        yield image, read_wide_color(image, open_image)


def _check_size(*sides: int) -> None:
    if math.prod(sides) > limits.MAX_IMAGE_PIXELS:
        raise ValueError(_TOO_MANY_PIXELS)
    if max(sides) > limits.MAX_ASPECT_RATIO * min(sides):
        raise ValueError(f"aspect ratio over the limit of {limits.MAX_ASPECT_RATIO:,} to 1")


def _load_as_rgb(image: Image.Image, factor: int, pixel_range: PixelRange | None) -> Image.Image:
    image.load()
    if is_wide_gray(image) and not pixel_range:
        pixel_range = infer_range(sample_values(image))
    is_rgb = image.mode == "RGB" and not image.has_transparency_data
    if image.width * image.height > _STRIP_PIXELS and (factor > 1 or not is_rgb):
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        with closing(image):  # frees the full-size pixels
            image = _convert_in_strips(image, factor, pixel_range)
        image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return _convert_to_rgb(image, pixel_range)


def _convert_in_strips(
    image: Image.Image, factor: int, pixel_range: PixelRange | None
) -> Image.Image:
    """Return `_convert_to_rgb(image).reduce(factor)`, without full-size intermediate copies."""
    result = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    height = factor * max(1, _STRIP_PIXELS // (factor * image.width))
    for top in range(0, image.height, height):
        strip = image.crop((0, top, image.width, min(top + height, image.height)))
        result.paste(_convert_to_rgb(strip, pixel_range).reduce(factor), (0, top // factor))
    return result


def _convert_to_rgb(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    if pixel_range and is_wide_gray(image):  # `convert` would clip it at 255
        scaled = scale_to_bytes(pixels := np.asarray(image), pixel_range)
        scaled[pixels == image.info.get("transparency", np.nan)] = 255
        image = Image.fromarray(scaled)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
