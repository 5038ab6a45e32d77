"""Recognizes splits by name: in a column's cells, in directory names and in file names."""

import re

SCORED_SPLITS = ("validation", "test")
_SPLIT_PATTERNS = {
    "train": "train|training|trainval|restval",
    "validation": "val|valid|validate|validation|dev|eval|evaluation",
    "test": "(public|private)?test|testing|holdout",
}


def parse_split_name(value: str) -> str | None:
    """Also accept variants such as "Training", "val2017" and "test_set"."""
    word = re.sub(r"[\W\d_]|set$", "", value.lower())
    return next((s for s, pattern in _SPLIT_PATTERNS.items() if re.fullmatch(pattern, word)), None)


def find_split_name(path: str) -> str | None:
    """Return the split that a word of `path` names, as in "seg_test" or "data/train-0.tar".

    The last word counts, so "eval_data/train-0.tar" is for training.
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path)
    return next(filter(None, map(parse_split_name, reversed(words))), None)


def sort_by_split(names: list[str]) -> list[str]:
    """Put the training files first, since messages name the first ones."""
    return sorted(names, key=lambda name: find_split_name(name) != "train")
