"""Interpretation of table cells: kinds of values, lists in a cell, and caption templates."""

import ast
import json
import re
import warnings
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from clipld.data.images import IMAGE_SUFFIXES
from clipld.data.indexing import TEXT_LIST_TYPE

TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")
IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))

_IMAGE_PATH = re.compile(rf"(?i)({IMAGE_SUFFIX_PATTERN})(#\d+)?$")
_URL = re.compile(r"(?i)(?!file:)[a-z][a-z0-9+]+://\S*$")
_IDENTIFIER = re.compile(r"(?i)((img|dsc[nf]?|image|photo|scan) )?(?=\S*\d)[!-~]+( \(\d+\))?$")
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_LIST_ITEM = re.compile(rf"{_STRING}|-?\d++(?:\.\d+)?|null|None|[nN]a[nN]")
# The commas are optional, because NumPy prints an array without them.
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_LIST_ITEM.pattern})\s*+,?\s*+)*+\]\s*")


def is_url(cell: str) -> bool:
    return bool(_URL.match(cell))


def is_image_path(cell: str) -> bool:
    return bool(_IMAGE_PATH.search(cell)) and not is_url(cell)


def is_identifier(cell: str) -> bool:
    """Return whether `cell` is a number, a code such as IMG_0, a file name or a URL."""
    return bool(_IDENTIFIER.match(cell) or _IMAGE_PATH.search(cell)) or is_url(cell)


def parse_list(cell: str, allows_numbers: bool = True) -> list[str]:
    """Return the items of a flat JSON or Python list, or `[cell]` if it is not one."""
    if not _LIST.fullmatch(cell):
        return [cell]
    items = [item for item in _LIST_ITEM.findall(cell) if not item.isalpha()]
    with suppress(SyntaxError, ValueError):
        if allows_numbers or all(item[0] in "\"'" for item in items):
            return [_parse_string(item) if item[0] in "\"'" else item for item in items]
    return [cell]


def _parse_string(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    with suppress(ValueError):
        return json.loads(literal)  # first, because only JSON joins surrogate pairs
    with warnings.catch_warnings(action="ignore"):  # for invalid escape sequences
        return ast.literal_eval(literal)


def expand_lists(column: pa.Array, allows_numbers: bool) -> pa.Array:
    """Return a list column if any cell of the string column `column` may hold a list."""
    if column.type != pa.string() or not pc.any(pc.match_substring(column, "[")).as_py():
        return column
    cells = column.fill_null("").to_pylist()
    return pa.array([parse_list(cell, allows_numbers) for cell in cells], TEXT_LIST_TYPE)


def fill_template(template: str, columns: dict[str, pa.Array]) -> pa.Array:
    """Return a caption for each row, which is empty if all of the template's cells are."""
    parts = TEMPLATE_FIELD.split(template)  # literals and column names alternate
    cells = [expand_lists(columns[name], allows_numbers=True) for name in parts[1::2]]
    cells = [pc.binary_join(c, ", ") if pa.types.is_list(c.type) else c for c in cells]
    parts[1::2] = cells = [pc.utf8_trim_whitespace(cell.fill_null("")) for cell in cells]
    captions = pc.replace_substring_regex(pc.binary_join_element_wise(*parts, ""), " {2,}", " ")
    return pc.if_else(pc.equal(pc.binary_join_element_wise(*cells, ""), ""), "", captions)
