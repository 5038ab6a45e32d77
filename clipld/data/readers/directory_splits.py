"""Tells split directories from class directories."""

import re
from collections.abc import Collection

from clipld.data.split_names import SCORED_SPLITS, find_split_name, parse_split_name
from clipld.errors import InputError

type ImagePaths = dict[str, list[str]]  # each image's directories, outermost first

# Matches "Training" and "seg_test", but not a class such as "test tube".
_SPLIT_SUFFIX = re.compile(
    r"(^|[\W_])(train|test|val|valid|validation|dev|eval|pred)(ing)?[\W_]?(set|data|images)?\d*$",
    re.I,
)
_CONTAINER_NAME = re.compile(r"(jpe?g_?)?(images?|imgs?)|jpe?g|png|data(set)?", re.I)
_MAX_SPLIT_DEPTH = 3


def separate_splits(paths: ImagePaths) -> dict[str, ImagePaths]:
    """Group images by split, and remove the split's directory from their paths.

    The key is "" if there are no splits. Images outside of the split directories are omitted.
    """
    for depth in range(_MAX_SPLIT_DEPTH):
        names = {parts[depth] for parts in paths.values() if len(parts) > depth}
        # A directory that holds everything, as after extracting an archive, is not a class.
        has_one_parent = len({tuple(p[:depth]) for p in paths.values() if len(p) >= depth}) == 1
        if split_by_name := _match_split_directories(names, is_top_level=has_one_parent):
            is_wrapped = has_one_parent and any(parts[depth + 1 :] for parts in paths.values())
            splits: dict[str, ImagePaths] = {}
            for image, parts in paths.items():
                if len(parts) > depth and (split := split_by_name.get(parts[depth])):
                    outer = [] if is_wrapped else parts[:depth]
                    splits.setdefault(split, {})[image] = outer + parts[depth + 1 :]
            return splits
    return {"": paths}


def _match_split_directories(names: Collection[str], is_top_level: bool) -> dict[str, str | None]:
    exact = {name: split for name in names if (split := parse_split_name(name))}
    if all(name in exact or _SPLIT_SUFFIX.search(name) for name in names):
        splits = {name: exact.get(name) or find_split_name(name) for name in names}
        if len(set(splits.values()) - {None}) > 1:
            return splits
    return dict(exact) if is_top_level and len(set(exact.values())) > 1 else {}


def select_training_directory(paths: ImagePaths) -> ImagePaths:
    """Return only train/, if it alone has class directories. Otherwise "train" may be a class."""
    nested = {parts[0] for parts in paths.values() if len(parts) > 1}
    if len(nested) != 1 or parse_split_name(name := nested.pop()) != "train":
        return paths
    return {image: parts for image, parts in paths.items() if parts[:1] == [name]}


def find_labels(paths: ImagePaths) -> dict[str, str]:
    """Return each image's outermost directory, below any such as images/ that holds them all."""
    paths = {image: parts for image, parts in paths.items() if parts}
    while len(names := {parts[0] for parts in paths.values()}) == 1:
        if not (_CONTAINER_NAME.fullmatch(name := names.pop()) or _SPLIT_SUFFIX.search(name)):
            break
        if not (nested := {image: parts[1:] for image, parts in paths.items() if parts[1:]}):
            is_class = not (_CONTAINER_NAME.fullmatch(name) or parse_split_name(name))
            return dict.fromkeys(paths, name) if is_class else {}
        paths = nested
    return {image: parts[0] for image, parts in paths.items()}


def check_class_names(classes: Collection[str]) -> None:
    for name in sorted(classes):
        if parse_split_name(name) in SCORED_SPLITS:
            raise InputError(
                f"{name}/ is named like a split, but is among class directories. Move it, or pass "
                "--dataset-type classes if it is a class."
            )
