"""Exchange with spreadsheets: CSV cells that are not evaluated as formulas, and workbook files."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import pyarrow as pa
import pyarrow.compute as pc

from clipld.errors import InputError

# Only a table with this empty column is unescaped, so other tables keep their apostrophes.
MARKER_COLUMN = "clipld_escaped"
_FORMULA = "'*(?:[\t\r]|[ \n]*[-=+@\uff0d\uff1d\uff0b\uff20])"  # with the full-width forms
_ERROR_VALUE = r"^\s*#(NAME\?|N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC|ERROR)!)\s*$"


def format_csv(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows`, the first of which is the header, with an apostrophe before each formula."""
    original = [list(row) for row in rows]
    escaped = [["'" * bool(re.match(_FORMULA, cell)) + cell for cell in row] for row in original]
    if escaped != original:
        escaped = [[*row, "" if index else MARKER_COLUMN] for index, row in enumerate(escaped)]
    csv.writer(text := io.StringIO()).writerows(escaped)
    return text.getvalue()


def unescape_cells(cells: pa.Array, header: Sequence[str]) -> pa.Array:
    """Undo `format_csv` for a column of the table with `header`, if it wrote that table."""
    if MARKER_COLUMN not in (name.lower().replace(" ", "_") for name in header):
        return cells
    return pc.replace_substring_regex(cells, f"^'({_FORMULA})", r"\1", max_replacements=1)


def clear_error_values(cells: pa.Array) -> pa.Array:
    """Empty each cell that holds the result of a failed formula, such as #NAME?."""
    if cells.type != pa.string() or not pc.match_substring(cells, "#").true_count:
        return cells
    return pc.replace_substring_regex(cells, _ERROR_VALUE, "")


def reject_spreadsheet(name: str, magic: bytes) -> None:
    """Raise if the file `name`, which starts with `magic`, is a workbook or another zip file."""
    is_zip = magic.startswith(b"PK\x03\x04")
    if is_zip and name.lower().endswith(".zip"):
        raise InputError(f"{name} is a zip archive. Extract it.")
    if is_zip or magic.startswith(b"\xd0\xcf\x11\xe0"):
        kinds = {".ods": "an OpenDocument", ".numbers": "a Numbers"}
        kind = kinds.get(PurePath(name.lower()).suffix, "an Excel")
        raise InputError(f"{name} is {kind} spreadsheet (a workbook). Save the sheet as CSV UTF-8.")
