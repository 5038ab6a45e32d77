"""Matches images with their caption files, and splits a file's text into captions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from clipld.data import limits
from clipld.data.file_listing import join_location, read_file
from clipld.data.readers.encoding import decode_text
from clipld.data.readers.json_rows import parse_json
from clipld.errors import InputError

# A class number and the coordinates of a box, a polygon or key points.
_YOLO_LINE = re.compile(rb"\s*\d+(\.0)?(\s+-?[\d.]+(e-?\d+)?){4,}\s*")
_YOLO_PROBE_COUNT = 50  # files in each directory; an image without objects has an empty one


def match_caption_files(
    root: str, images: list[str], files: list[str], infer_layout: bool
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the candidate caption files of each image that has any, and YOLO's label files.

    A file beside the image has priority over those in a parallel directory without images.
    """
    texts = {name[:-4]: name for name in files if name.lower().endswith(".txt")}
    image_directories = {name.rpartition("/")[0] for name in images}
    parallel = defaultdict(list)
    for stem, name in texts.items():
        if infer_layout and stem.rpartition("/")[0] not in image_directories:
            for key in _remove_each_directory(stem):
                parallel[key].append(name)

    matches = {}
    for image in images if texts else ():
        stem = image.rpartition(".")[0]
        if sidecar := texts.get(image) or texts.get(stem):
            matches[image] = [sidecar]
        elif parallel:
            keys = (k for name in (stem, image) for k in (name, *_remove_each_directory(name)))
            matches[image] = sorted({name for key in keys for name in parallel.get(key, ())})
    matched = sorted({name for names in matches.values() for name in names})
    labels = _find_yolo_files(root, matched) if infer_layout else set()
    matches = {image: [n for n in names if n not in labels] for image, names in matches.items()}
    return {image: names for image, names in matches.items() if names}, sorted(labels)


def _remove_each_directory(path: str) -> Iterator[str]:
    """For "train/text/a", yield "text/a" and "train/a"."""
    parts = path.split("/")
    return ("/".join(parts[:index] + parts[index + 1 :]) for index in range(len(parts) - 1))


def _find_yolo_files(root: str, files: list[str]) -> set[str]:
    by_directory = defaultdict(list)
    for name in files:
        by_directory[name.rpartition("/")[0]].append(name)

    def has_yolo_labels(names: list[str]) -> bool:
        paths = (join_location(root, name) for name in names[:_YOLO_PROBE_COUNT])
        heads = filter(None, (read_file(path, 200, is_truncated=True).strip() for path in paths))
        lines = [head.splitlines()[0].rstrip(b"e- ") for head in islice(heads, 3)]
        return bool(lines) and all(map(_YOLO_LINE.fullmatch, lines))

    return {name for names in by_directory.values() if has_yolo_labels(names) for name in names}


def read_text_file(location: str, fallback_encoding: str | None) -> str:
    data = read_file(location, limits.MAX_ROW_BYTES)
    try:
        return decode_text(data, fallback_encoding)
    except InputError as error:
        raise InputError(f"{location.rpartition('/')[2]}: {error}") from None


def split_captions(text: str, json_text: str = "") -> list[str]:
    """Return one caption per line, unless the sample's JSON has all of `text` as one value."""
    if len(lines := text.strip().splitlines()) > 1 and json_text:
        with suppress(ValueError, AttributeError):
            values = (value for value in parse_json(json_text).values() if isinstance(value, str))
            if any(value.strip().splitlines() == lines for value in values):
                return [text.strip()]
    return text.splitlines()
