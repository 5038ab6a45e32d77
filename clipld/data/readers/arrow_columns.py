"""Conversion of typed Arrow columns, from Parquet and Arrow files, to texts and image records."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from clipld.data import limits
from clipld.data.image_records import EMBEDDED_SCHEMA, ImageRecord, make_embedded_record
from clipld.data.readers.column_names import CAPTION_FIELDS
from clipld.data.spill import SPILL_FILE
from clipld.errors import InputError

# Takes the record of each distinct image by row, the binary column, and the rows whose records
# other rows share. It may replace a record's `data` with a location.
type ImageStore = Callable[[dict[int, ImageRecord], pa.Array, set[int]], None]

NO_DISK_SPACE = "The temporary directory has too little space for a copy of the images"
NO_DISK_SPACE_REMEDY = "Set TMPDIR to a larger disk."


def find_embedded_columns(schema: pa.Schema) -> list[int]:
    return [index for index, field in enumerate(schema) if _is_image_type(field.type)]


def _is_image_type(data_type: pa.DataType) -> bool:
    """Accept binary types, and the {bytes, path} struct of Hugging Face datasets."""
    if pa.types.is_struct(data_type):
        return {"bytes", "path"} <= set(data_type.names)
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_text_type(data_type: pa.DataType) -> bool:
    """Return whether a column may hold paths, captions or labels, unlike embeddings or images."""
    if pa.types.is_struct(data_type):
        return any(field in data_type.names for field in CAPTION_FIELDS)
    if value_type := getattr(data_type, "value_type", None):
        return is_text_type(value_type)
    is_string = data_type in (pa.string(), pa.large_string(), pa.string_view())
    return is_string or pa.types.is_integer(data_type)


def sample_columns(schema: pa.Schema, batch: pa.RecordBatch | None) -> list[list[str]]:
    """Return the first text of each cell in `batch`, for each column of `schema`."""
    samples: list[list[str]] = [[] for _ in schema]
    for index, field in enumerate(schema):
        with suppress(InputError, KeyError, pa.ArrowException):  # raised again if it is selected
            if batch and is_text_type(field.type):
                cells = convert_texts(batch[field.name], schema, field.name).to_pylist()
                firsts = (cell[0] if cell and isinstance(cell, list) else cell for cell in cells)
                samples[index] = [cell if isinstance(cell, str) else "" for cell in firsts]
    return samples


def convert_texts(column: pa.Array, schema: pa.Schema, name: str) -> pa.Array:
    """Return the column `name` of `schema` as strings, or lists of strings."""
    if pa.types.is_fixed_size_list(column.type):
        column = column.cast(pa.list_(column.type.value_type))
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        offsets = pc.subtract(column.offsets, column.offsets[0]).cast(pa.int32())
        return pa.ListArray.from_arrays(offsets, convert_texts(column.flatten(), schema, name))
    if pa.types.is_struct(column.type) and is_text_type(column.type):
        field = next(field for field in CAPTION_FIELDS if field in column.type.names)
        return convert_texts(pc.struct_field(column, field), schema, name)
    if pa.types.is_integer(column.type) and (class_names := _read_class_names(schema, name)):
        labels = pc.if_else(pc.less(column, 0), None, column)  # -1 marks an unlabelled row
        return pa.array(class_names).take(labels)
    if pa.types.is_floating(column.type):  # pandas stores missing values as NaN
        column = pc.if_else(pc.is_nan(column), None, column)
    return _cast_to_string(column)


def _cast_to_string(column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type):
        raise InputError(f"expected paths or text, found {column.type}. Select another column.")
    if pa.types.is_dictionary(column.type):
        values = column.dictionary.take(column.indices.unique()).cast(pa.string())
        max_size = pc.max(pc.binary_length(values)).as_py() or 0
        limits.check_size("a caption or path", max_size, limits.MAX_CAPTION_BYTES)
        column = column.dictionary_decode()
    return column.cast(pa.string())


def _read_class_names(schema: pa.Schema, name: str) -> list[str]:
    """Return the names of a ClassLabel or List(ClassLabel), from Hugging Face's metadata."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]
        return (feature[0] if isinstance(feature, list) else feature.get("feature", feature))[
            "names"
        ]
    return []


def make_image_records(
    column: pa.Array, name_prefix: str, start: int, store_images: ImageStore
) -> pa.Table:
    """Return the records of `column`, whose first row has the index `start`."""
    if pa.types.is_struct(column.type) and _is_image_type(column.type):
        images, paths = (pc.struct_field(column, field) for field in ("bytes", "path"))
        column = paths if images.null_count == len(column) > paths.null_count else images
    is_dictionary = pa.types.is_dictionary(column.type)
    if not _is_image_type(column.type.value_type if is_dictionary else column.type):
        return pa.table({"name": _cast_to_string(column)})

    first_rows: dict[int | None, int] = {}  # by dictionary index, so a repeat is never copied
    keys = column.indices.to_pylist() if is_dictionary else range(len(column))
    rows = [first_rows.setdefault(key, row) for row, key in enumerate(keys)]
    records = {
        row: make_embedded_record(f"{name_prefix}, row {start + row + 1}", data)
        for row in first_rows.values()
        if (data := column[row].as_py()) is not None
    }
    repeated_rows = {first for row, first in enumerate(rows) if first != row}
    store_images(records, column, repeated_rows)
    return pa.Table.from_pylist([records.get(row, {}) for row in rows], EMBEDDED_SCHEMA)


def spill_images(records: dict[int, ImageRecord]) -> bool:
    """Move the records' images to the spill file. Return False without enough disk space."""
    images = [record["data"] for record in records.values()]
    start = SPILL_FILE.append_images(hash(tuple(r["key"] for r in records.values())), images)
    if start is None:
        return False
    offsets = accumulate(map(len, images), initial=start)
    for record, offset in zip(records.values(), offsets, strict=False):
        record.update(data=None, offset=offset)
    return True
