"""Finds the split of each table row: in a column, or in the directories of its image."""

import re
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from clipld.data.indexing import RecordBlock
from clipld.data.readers.column_names import (
    LABEL_NAMES,
    SPLIT_NAMES,
    find_columns,
    normalize_name,
    split_words,
)
from clipld.data.readers.directory_splits import separate_splits
from clipld.data.readers.raw_table import RawTable
from clipld.data.split_names import parse_split_name

_SPLIT_WORDS = {"set", "dataset", "split", "stage", "phase", "usage", "mode", "fold", "group"}
_TRUE_VALUES = ("true", "1", "1.0", "yes")
_FALSE_VALUES = ("false", "0", "0.0", "no")


def find_split_columns(table: RawTable, infer_layout: bool) -> list[int]:
    """Return the columns with a conventional name, or else those whose cells assign splits."""
    if (named := find_columns(table.header, None, SPLIT_NAMES)) or not infer_layout:
        return named
    labels = find_columns(table.header, None, LABEL_NAMES)
    columns = enumerate(zip(table.header, table.samples, strict=True))
    return [i for i, column in columns if i not in labels and _is_split_column(*column)]


def _is_split_column(name: str, cells: list[str]) -> bool:
    values = {cell.strip().lower() for cell in cells} - {""}
    if split := _parse_indicator_name(name):
        # An is_valid column that is true in every row marks usable rows, and not a split.
        is_constant = split != "train" and bool(values) and values.isdisjoint(_FALSE_VALUES)
        return values <= {*_TRUE_VALUES, *_FALSE_VALUES} and not is_constant
    splits = set(map(parse_split_name, values))
    # The first rows of a sorted table are in one split, but "train" may also be a class.
    return None not in splits and len(splits) > (0 if split_words(name) & _SPLIT_WORDS else 1)


def _parse_indicator_name(name: str) -> str | None:
    """Return the split that a Boolean column such as is_valid or is_training_image marks."""
    match = re.fullmatch(r"is_?([a-z]+)(_(image|img|set))?", normalize_name(name))
    return parse_split_name(match[1]) if match else None


def convert_split_cells(name: str, cells: pa.Array) -> pa.Array | None:
    """Return the split names for the `cells` of the split column `name`."""
    if not (split := _parse_indicator_name(name)):
        return cells if cells.type == pa.string() else None
    cells = pc.binary_join(cells, "") if pa.types.is_list(cells.type) else cells
    values = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    if split == "train":
        return pc.if_else(pc.is_in(values, pa.array(_FALSE_VALUES)), "test", "train")
    return pc.if_else(pc.is_in(values, pa.array(_TRUE_VALUES)), split, "train")


def assign_path_splits(blocks: list[RecordBlock]) -> bool:
    """Set each block's split names, if the images are in train/ and in another split directory."""
    if any("key" in block.images.column_names for block in blocks):
        return False
    directories = {d for b in blocks for d in _get_directories(b).unique().to_pylist() if d}
    components = {directory: directory.split("/")[:-1] for directory in directories}
    levels = zip(*components.values(), strict=False)
    start = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))  # the common prefix
    splits = separate_splits({directory: parts[start:] for directory, parts in components.items()})
    if "train" not in splits:
        return False
    known = pa.array([directory for group in splits.values() for directory in group])
    names = pa.array([split for split, group in splits.items() for _ in group])
    for index, block in enumerate(blocks):
        positions = pc.index_in(_get_directories(block), known)
        blocks[index] = block._replace(split_names=names.take(positions))
    return True


def _get_directories(block: RecordBlock) -> pa.Array:
    return pc.replace_substring_regex(block.images["name"].combine_chunks(), "[^/]+$", "")
