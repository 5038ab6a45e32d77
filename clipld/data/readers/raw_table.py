"""The interface between the reader of a table format and the rules that all formats share."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clipld.data.indexing import RecordBlock
from clipld.errors import InputError

SAMPLE_ROW_COUNT = 1000


class MissingTextError(InputError):
    """The table has no column of captions or labels, or not the one that a flag names."""


class RawTable(NamedTuple):
    """An opened table, of which only the first rows have been read."""

    layout: str  # the format, as the plan names it
    header: list[str]  # column numbers, if the file has no header
    samples: list[list[str]]  # the first cells of each column; "" is a missing or non-text cell
    # Takes the indices of the image column and of the columns for `RecordBlock.texts`.
    read_blocks: Callable[[int, list[int]], Iterator[RecordBlock]]
    embedded_columns: Sequence[int] = ()  # of a type that holds encoded images
    image_roots: Sequence[Path] = ()  # conventional image directories of the layout
