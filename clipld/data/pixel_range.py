"""Finds the one range that maps a dataset's float, 16-bit and 32-bit images to 8 bits."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipld.data.images import sample_wide_values
from clipld.data.index import DatasetIndex
from clipld.data.inspection import sample_evenly
from clipld.data.pixel_values import PixelRange, infer_range
from clipld.data.stream import Stream
from clipld.data.stream_copies import read_first_images
from clipld.errors import InputError

MAX_SAMPLED_IMAGES = 128
CLIPPED_RANGE_FRACTION = 0.25  # of a stored range, by which new data may exceed it at either end
MAX_RANGE_RATIO = 4.1  # two bits: ranges within this factor describe the same kind of data


def resolve_pixel_range(
    source: DatasetIndex | Stream, given: tuple[float, ...], stored: PixelRange | None
) -> PixelRange | None:
    """Prefer --pixel-range, then the model's `stored` range if it is similar, then the data's."""
    if given:
        if not given[0] < given[1]:
            raise InputError(f"--pixel-range {given[0]:g} {given[1]:g}: LOW must be below HIGH.")
        return given[0], given[1]
    found = find_pixel_range(source)
    if not (stored and found):
        return stored or found
    margin = CLIPPED_RANGE_FRACTION * (stored[1] - stored[0])
    is_contained = stored[0] - margin <= found[0] and found[1] <= stored[1] + margin
    return stored if is_contained and _are_similar(found, stored) else found


def find_pixel_range(source: DatasetIndex | Stream) -> PixelRange | None:
    """Return None if the sampled images have 8 bits per channel."""
    candidates = _find_candidates(index := source.preview if isinstance(source, Stream) else source)
    if isinstance(source, Stream) and len(candidates):  # its preview holds no image data
        candidates = _find_candidates(index := read_first_images(source))
    samples: dict[bool, list[np.ndarray]] = {}  # by whether they are floats
    for image_id in candidates[sample_evenly(len(candidates), MAX_SAMPLED_IMAGES)].tolist():
        with suppress(OSError, pa.ArrowException):  # the loader reports it
            if (values := sample_wide_values(index.get_image(image_id)[1])) is not None:
                samples.setdefault(values.dtype.kind == "f", []).append(values)
    ranges = [infer_range(np.concatenate(parts)) for parts in samples.values()]
    if len(ranges) == 2 and not _are_similar(*ranges):
        raise InputError(
            f"The data mixes float and integer images, with values from {ranges[0][0]:g} to "
            f"{ranges[0][1]:g} and from {ranges[1][0]:g} to {ranges[1][1]:g}. Convert them to one "
            "type, or set --pixel-range."
        )
    return max(ranges, key=lambda bounds: bounds[1] - bounds[0], default=None)


def _find_candidates(index: DatasetIndex) -> np.ndarray:
    """Return the ids of the images whose names do not rule out more than 8 bits."""
    if not len(index.images):
        return np.arange(0)
    is_8_bit = pc.match_substring_regex(index.images.table["name"], r"(?i)\.(jpe?g|webp|bmp|gif)$")
    return np.flatnonzero(~is_8_bit.fill_null(False).to_numpy()[index.images.rows])


def _are_similar(first: PixelRange, second: PixelRange) -> bool:
    widths = first[1] - first[0], second[1] - second[0]
    overlap = min(first[1], second[1]) - max(first[0], second[0])
    return max(widths) <= MAX_RANGE_RATIO * overlap
