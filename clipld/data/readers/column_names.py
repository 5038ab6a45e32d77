"""The conventional names of a table's columns, and lookup by name or number."""

import re

from clipld.config.schema import SourceConfig

type DefaultNames = tuple[tuple[str, ...], ...]  # a group applies only if no earlier one matches

IMAGE_NAMES = (
    ("filepath", "file_path", "image_path", "image", "file_name", "filename", "path"),
    ("img", "img_path", "file", "image_file", "image_name", "image_filename", "images", "jpg"),
)
CAPTION_NAMES = (
    ("title", "caption", "text"),
    ("captions", "texts", "txt", "sentence", "sentences", "description", "alt_text"),
)
LABEL_NAMES = (("label",), ("labels", "class", "class_name", "category"))
SPLIT_NAMES = (("split",), ("subset",), ("partition", "data_split", "data_set"))
# The field that holds the text, where a caption is an object. Karpathy's splits use "raw".
CAPTION_FIELDS = ("raw", "caption", "text", "sentence")


def find_columns(header: list[str], key: str | None, defaults: DefaultNames = ()) -> list[int]:
    """Find the columns named `key`, or else the one with that number; without `key`, `defaults`."""
    if key and header.count(key) == 1:
        return [header.index(key)]
    for names in [(normalize_name(key),)] if key else defaults:
        if matches := [i for i, name in enumerate(header) if normalize_name(name) in names]:
            return matches
    return [int(key)] if key and key.isdecimal() and int(key) < len(header) else []


def find_caption_columns(header: list[str], key: str | None) -> list[int]:
    if (matches := find_columns(header, key, CAPTION_NAMES)) or key:
        return matches
    return [i for stem in CAPTION_NAMES[0] for i in find_numbered_columns(header, stem)[:1]]


def find_numbered_columns(header: list[str], stem: str) -> list[int]:
    """Find columns such as caption_1 and caption_2, which give one image several captions."""
    pattern = re.compile(rf"{re.escape(stem)}_?\d+")
    return [index for index, name in enumerate(header) if pattern.fullmatch(normalize_name(name))]


def count_required_columns(header: list[str], config: SourceConfig) -> int:
    """Return how many of the two required columns, image and text, `header` has by name."""
    keys = config.csv_img_key, config.csv_caption_key, config.csv_label_key
    image, caption, label = (None if key and key.isdecimal() else key for key in keys)
    texts = find_caption_columns(header, caption) + find_columns(header, label, LABEL_NAMES)
    return bool(find_columns(header, image, IMAGE_NAMES)) + bool(texts)


def normalize_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def split_words(name: str) -> set[str]:
    """Return the words of a name such as ProductTitle or image_id, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
