"""Detection of a delimited file's separator, header and row width."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from clipld.config.schema import SourceConfig
from clipld.data.readers.cells import is_identifier, is_image_path, is_url
from clipld.data.readers.column_names import count_required_columns

MAX_HEADER_LINE = 50
_SEPARATORS = "\t,;|"

type _Rows = list[list[str]]  # the cells of each line


class Dialect(NamedTuple):
    separator: str
    header: list[str]  # one name for each cell of a regular row
    has_header: bool
    skipped_line_count: int  # before the first row
    min_width: int  # cells from this index on are unnamed, and may be absent
    max_width: int  # cells from this index on are trailing separators, and must be empty
    skips_spaces: bool  # before a cell, so that a quote after them opens it


def detect_dialect(
    lines: list[str], config: SourceConfig, is_image_id: Callable[[str], bool]
) -> Dialect:
    """`lines` start the file. A title or Excel's `sep=;` may precede the header."""
    tables = {
        separator: [_split_line(line, separator) for line in lines]
        for separator in config.csv_separator or f"{_SEPARATORS} "
    }
    if not config.csv_separator and _get_common_width(tables[" "]) != 2:  # as in "0.jpg 7"
        del tables[" "]
    named_headers = (
        (separator, number)
        for number in range(min(MAX_HEADER_LINE, len(lines)))
        for separator, rows in tables.items()
        if count_required_columns(rows[number], config) == 2 and not _has_image(rows[number])
    )
    if found := next(named_headers, None):
        (separator, start), has_header = found, True
    else:
        separator = max(tables, key=lambda separator: _score_rows(tables[separator]))
        start, has_header = _find_first_line(tables[separator], config)
        first_rows = tables[separator][start : start + 2]
        if has_header and first_rows[1:] and not _has_image(first_rows[1]):  # an id may be a word
            has_header = not any(all(map(is_image_id, c)) for c in zip(*first_rows, strict=False))

    body = list(zip(lines, tables[separator], strict=True))[start + has_header :]
    # A line with an odd number of quotes may be only a part of a row.
    rows = [row for line, row in body if line.count('"') % 2 == 0 or not has_header]
    names = (
        tables[separator][start] if has_header else list(map(str, range(_get_common_width(rows))))
    )
    min_width = _count_cells(names)
    width = _get_common_width([names, *(row for row in rows if len(row) >= min_width)])
    # A trailing separator, in the header or in the rows, adds an unnamed column.
    if not width or (width > len(names) and any(r[-1] for r in rows if len(r) == width)):
        width = len(names)
    header = (names + [""] * width)[:width]
    filled_count = sum(any(row[min_width:]) for row in rows)
    is_padded = config.infer_layout and filled_count < 0.9 * sum(map(any, rows))
    max_width = min_width if is_padded else width
    return Dialect(
        separator, header, has_header, start + has_header, min_width, max_width, config.infer_layout
    )


def _split_line(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return []


def _count_cells(row: list[str]) -> int:
    """Return the width of `row` without its trailing empty cells."""
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def _get_common_width(rows: _Rows) -> int:
    """Return the most frequent number of cells, among rows with several. The first wins a tie."""
    widths = Counter(len(row) for row in rows if _count_cells(row) > 1)
    return max(widths, key=widths.__getitem__, default=0)


def _has_image(row: list[str]) -> bool:
    return any(is_image_path(cell) or is_url(cell) for cell in row)


def _score_rows(rows: _Rows) -> tuple[bool, int]:
    """A separator is likelier if it isolates image paths, and if it gives rows of equal width."""
    width = _get_common_width(rows)
    regular = [row for row in rows if len(row) == width > 0]
    isolated = (
        [cell for cell in row if not re.search(f"[{_SEPARATORS}]", cell)] for row in regular
    )
    return 2 * sum(map(_has_image, isolated)) >= len(regular) > 0, len(regular)


def _find_id_columns(rows: _Rows, width: int) -> list[int]:
    counts = (sum(is_identifier(row[index]) for row in rows) for index in range(width))
    return [index for index, count in enumerate(counts) if 2 * count > len(rows)]


def _find_first_line(rows: _Rows, config: SourceConfig) -> tuple[int, bool]:
    """Return the index of the header, or else of the first row, and whether it is a header."""
    width = _get_common_width(rows)
    numbers = [number for number, row in enumerate(rows) if sum(map(bool, row)) > 1]
    if not numbers:
        return 0, bool(rows)
    first_row = next((number for number in numbers if _has_image(rows[number])), None)
    if first_row is None:
        regular = [number for number in numbers if len(rows[number]) == width]
        ids = _find_id_columns([rows[number] for number in regular[1:]], width)
        is_row = (n for n in regular if ids and all(is_identifier(rows[n][i]) for i in ids))
        first_row = next(is_row, None)

    def score_header(number: int) -> tuple[int, bool]:
        row = rows[number]
        return count_required_columns(row, config), _count_cells(row) <= width <= len(row)

    if first_row is None:
        return max(numbers[:MAX_HEADER_LINE], key=score_header), True
    if preceding := [number for number in numbers if number < first_row]:
        return max(reversed(preceding), key=score_header), True
    return first_row, False
