"""Turns labels, such as 3, n01440764 or 001.Green_Wren, into class names."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data.file_listing import is_listable_url, join_location
from clipld.data.readers.caption_files import read_text_file
from clipld.errors import InputError, summarize_error

logger = logging.getLogger(__name__)

CLASS_NAMES_FILE = "classnames.txt"  # clip_benchmark writes it above the directory of each split
WORDNET_ID = re.compile(r"n\d{8}")
_NUMBER = re.compile(r"\d+(\.0)?")
_PREFIXED_NAME = re.compile(r"(\d+|n\d{8})([._ -]+)([^\W\d_].*)")
# Two cells, as in `0,"a, b"`, or a label and the rest of the line, as in `0: a, b`.
_KEYED_LINE = re.compile(r'"?(\d+|n\d{8})"?(?:([,;\t]) *("[^"]+"|(?:(?!\2)[^"])+)|[.:]? +(.+))')
_NUMERIC_CELL = re.compile(r'(^|[,;\t])"?\d[\d.E+]*"?[,;\t]|[,;\t]"?\d+"?$')


class ClassNamer(NamedTuple):
    get_name: Callable[[str], str] = str
    description: str = ""  # empty if the labels are the names


def find_class_namer(labels: Collection[str], directory: str, config: SourceConfig) -> ClassNamer:
    """Choose the rule that names `labels`, which for a stream are only the first ones."""
    if config.class_names == "none" or not labels:
        return ClassNamer()
    if config.class_names != "auto":
        if namer := _read_class_namer(config.class_names, labels, config):
            return namer
        logger.warning(
            f"--class-names is not used for {min(labels)!r} and the other named classes."
        )
    elif all(map(_NUMBER.fullmatch, labels)) and (
        not is_remote(directory) or is_listable_url(directory)
    ):
        for parent in (directory, directory.removesuffix("/").rpartition("/")[0]):
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                file = join_location(parent, CLASS_NAMES_FILE)
                return _read_class_namer(file, labels, config) or ClassNamer()
    if all(map(WORDNET_ID.fullmatch, labels)):
        names = _read_wordnet_names()
        if unknown := sorted(set(labels) - names.keys()):
            if len(labels) == 1000:  # named by position, in `translate_wordnet_ids`
                return ClassNamer()
            logger.warning(f"The WordNet id {unknown[0]} has no known name. Pass --class-names.")
        return ClassNamer(lambda label: names.get(label, label), "class names from WordNet")
    if _has_numeric_prefixes(labels):
        return ClassNamer(_remove_prefix, "class names without their leading numbers")
    return ClassNamer()


def _remove_prefix(label: str) -> str:
    return match[3] if (match := _PREFIXED_NAME.fullmatch(label)) else label


def _has_numeric_prefixes(labels: Collection[str]) -> bool:
    """The numbers must be mere indices: "20_mph" and "30_mph", or "1 bedroom", keep theirs."""
    matches = [match for label in labels if (match := _PREFIXED_NAME.fullmatch(label))]
    are_distinct = len({m[1] for m in matches}) == len({m[3] for m in matches}) == len(labels)
    return are_distinct and any(m[2] != " " or m[1].startswith(("0", "n")) for m in matches)


def read_imagenet_names() -> dict[str, str]:
    """Return open_clip's names of ImageNet-1k's classes, by WordNet id in sorted order."""
    from open_clip import IMAGENET_CLASSNAMES  # imported lazily, since they import torch
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


@cache
def _read_wordnet_names() -> dict[str, str]:
    """Add the first lemma of each other id of ImageNet-21k."""
    from timm.data import ImageNetInfo

    lemmas = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
    return {key: text.partition(",")[0] for key, text in lemmas.items()} | read_imagenet_names()


def _read_class_namer(
    file: str, labels: Collection[str], config: SourceConfig
) -> ClassNamer | None:
    """Return None if `labels` are already names."""
    file_name = file.rpartition("/")[2]
    try:
        names = _parse_class_names(read_text_file(file, config.encoding), file_name)
    except OSError as error:
        if config.class_names == "auto":
            raise
        raise InputError(f"--class-names {file}: {error.strerror}. Check the path.") from None
    keys = set(map(_normalize_label, labels))
    if isinstance(names, list):
        if not all(key.isdecimal() for key in keys):
            return None
        start = int("0" not in keys and max(map(int, keys)) == len(names))
        if "0" not in keys and not start:
            logger.warning(
                f"Label 0 does not occur, but is taken to be {names[0]!r}. If the labels start at "
                f"1, begin each line of {file_name} with its label."
            )
        names = {str(label): name for label, name in enumerate(names, start)}
    elif keys.isdisjoint(names) and not any(key.isdecimal() for key in keys):
        return None

    def get_name(label: str) -> str:
        if name := names.get(_normalize_label(label)):
            return " ".join(name.split())
        raise InputError(
            f"label {label!r} is not among the {len(names):,} labels of {file_name}. Pass a file "
            "that names every label as --class-names, or --class-names none to keep the labels."
        )

    first = min(labels, key=lambda label: (len(label), label))
    return ClassNamer(get_name, f"class names from {file_name} ({first} is {get_name(first)!r})")


def _normalize_label(label: str) -> str:
    """A directory may be named 007, and pandas writes 7.0 if its column has a missing value."""
    return str(int(label.partition(".")[0])) if _NUMBER.fullmatch(label) else label


def _parse_class_names(text: str, file_name: str) -> list[str] | dict[str, str]:
    """Return names in label order, or by label."""
    if text.lstrip().startswith(("{", "[")) or file_name.lower().endswith(".json"):
        return _parse_json_names(text, file_name)
    lines = [line.strip() for line in text.rstrip().splitlines()] or [""]
    rows = {number: line for number, line in enumerate(lines, 1) if line}
    matches = {number: _KEYED_LINE.fullmatch(line) for number, line in rows.items()}
    keyed = {_normalize_label(m[1]): (m[3] or m[4]).strip('" ') for m in matches.values() if m}
    unmatched = [
        number for number, match in list(matches.items())[1:] if not match
    ]  # after a header
    are_unique = len(keyed) == sum(map(bool, matches.values()))
    is_table = 2 * sum(bool(_NUMERIC_CELL.search(line)) for line in rows.values()) > len(rows)
    # Without a delimiter, the numbers are part of the names unless they count: "20 mph", "30 mph".
    numbers = [int(key) for key in keyed if key.isdecimal()]
    is_sequence = not numbers or (min(numbers) <= 1 and max(numbers) - min(numbers) < len(numbers))
    if keyed and are_unique and not unmatched and (is_table or is_sequence):
        return keyed
    if is_table or (2 * len(keyed) > len(rows) and is_sequence):
        problem = f"{file_name} repeats a label"
        if unmatched:
            problem = f"line {unmatched[0]} of {file_name} is not a label and a name"
        raise InputError(f"{problem}. Write each line as in 0,cat, or only the names in order.")
    if "" in lines:
        problem = f"line {lines.index('') + 1} of {file_name} is empty"
        raise InputError(f"{problem}. Write a class name on each line.")
    return lines


def _parse_json_names(text: str, file_name: str) -> list[str] | dict[str, str]:
    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]:
            raise ValueError(f"the key {repeated[0]!r} occurs twice")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=reject_duplicates)
    except (ValueError, RecursionError) as error:
        problem = f"{file_name} is invalid JSON ({summarize_error(error)})"
        raise InputError(f"{problem}. Repair it.") from None
    if isinstance(content, dict) and all(isinstance(value, int) for value in content.values()):
        content = {str(label): name for name, label in content.items()}  # torchvision's order
    values = content.values() if isinstance(content, dict) else content
    if not (isinstance(content, dict | list) and content) or not all(
        isinstance(name, str) and name.strip() for name in values
    ):
        raise InputError(f'{file_name} must map each label to a name, as in {{"0": "cat"}}.')
    if isinstance(content, list):
        return [name.strip() for name in content]
    return {_normalize_label(label.strip()): name.strip() for label, name in content.items()}
