"""The reader for JSON Lines and JSON documents."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import batched, islice
from typing import Any

import pyarrow as pa

from clipld.config.schema import SourceConfig
from clipld.data.indexing import TEXT_LIST_TYPE, RecordBlock
from clipld.data.limits import MAX_JSON_BYTES, MAX_ROW_BYTES, MB, check_size
from clipld.data.readers.column_names import CAPTION_FIELDS
from clipld.data.readers.json_documents import convert_to_rows
from clipld.data.readers.raw_table import SAMPLE_ROW_COUNT, RawTable
from clipld.data.readers.table_files import TableFile
from clipld.errors import InputError, summarize_error

# Numbers remain strings, as in CSV. NaN becomes None, because pandas writes it for missing values.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def extract_texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in values):
        raise InputError(f"expected a string or a list of strings, found {str(value)[:100]}.")
    return [str(item) for item in values if item is not None]


def open_json(file: TableFile, encoding: str, config: SourceConfig) -> RawTable:
    layout, document_rows, image_roots = "JSON Lines", None, []
    if not is_json_lines(file, encoding):
        layout, document_rows = convert_to_rows(_read_document(file, encoding), config)
    if layout in ("COCO captions", "Karpathy JSON"):
        # The images of annotations/captions_val2017.json are in val2017/ or images/val2017/.
        split = file.name.partition(".json")[0].rpartition("_")[2]
        names, bases = (
            (split, f"images/{split}", "images", ""),
            (file.directory, file.directory.parent),
        )
        image_roots = [base / name for name in names for base in bases]

    def read_rows() -> Iterator[Any]:
        for row in _read_lines(file, encoding) if document_rows is None else document_rows:
            yield {str(i): cell for i, cell in enumerate(row)} if isinstance(row, list) else row

    def read_blocks(image: int, others: list[int]) -> Iterator[RecordBlock]:
        keys = [header[index] for index in (image, *others)]
        for batch in batched(read_rows(), 1000):
            try:
                paths, *columns = ([row.get(key) for row in batch] for key in keys)
                images = pa.table({"name": pa.array(paths, pa.string())})
            except (AttributeError, pa.ArrowTypeError):
                raise InputError(
                    f"each row must be an object whose {keys[0]!r} is a path."
                ) from None
            yield RecordBlock(images, list(map(_make_text_column, columns)), file.name)

    rows = [row for row in islice(read_rows(), SAMPLE_ROW_COUNT) if isinstance(row, dict)]
    header = list(dict.fromkeys(key for row in rows for key in row))
    samples = [[_get_first_text(row.get(key)) for row in rows] for key in header]
    return RawTable(layout, header, samples, read_blocks, image_roots=image_roots)


def _unwrap_captions(value: Any) -> Any:
    """Replace each object that has a caption field with that field."""
    if isinstance(value, list):
        return [_unwrap_captions(item) if isinstance(item, dict) else item for item in value]
    fields = CAPTION_FIELDS if isinstance(value, dict) else ()
    return next((value[field] for field in fields if field in value), value)


def _get_first_text(value: Any) -> str:
    with suppress(InputError, IndexError):
        return extract_texts(_unwrap_captions(value[:1] if isinstance(value, list) else value))[0]
    return ""


def _make_text_column(values: list[Any]) -> pa.Array:
    if set(map(type, values)) <= {str, type(None)}:
        return pa.array(values, pa.string())
    return pa.array([extract_texts(_unwrap_captions(value)) for value in values], TEXT_LIST_TYPE)


def is_json_lines(file: TableFile, encoding: str) -> bool:
    with file.open_text(encoding) as stream:
        prefix = stream.read(MAX_ROW_BYTES).lstrip()
    has_suffix = file.suffix in (".jsonl", ".ndjson")
    first_line, _, rest = prefix.partition("\n")
    try:
        first_row = parse_json(first_line)
    except ValueError:
        return has_suffix and not prefix.startswith("[")
    is_row = isinstance(first_row, dict) and not first_row.keys() >= {"images", "annotations"}
    return bool(rest.strip()) or (has_suffix and is_row)


def _read_lines(file: TableFile, encoding: str) -> Iterator[Any]:
    with file.open_text(encoding) as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                check_size(f"line {number}", len(line), MAX_ROW_BYTES)
            try:
                if not line.isspace():
                    yield parse_json(line)
            except ValueError as error:
                problem = getattr(error, "msg", str(error)).removesuffix(" starting at")
                raise InputError(f"line {number} is invalid JSON ({problem}). Repair it.") from None


def _read_document(file: TableFile, encoding: str) -> Any:
    check_document_size = partial(
        check_size, file.name, limit=MAX_JSON_BYTES, remedy="Convert it to JSON Lines."
    )
    check_document_size(file.size)
    data = bytearray()
    with file.open_bytes() as stream:
        while chunk := stream.read(MB):  # a compressed file's size is unknown
            data += chunk
            check_document_size(len(data))
    try:
        return parse_json(data.decode(encoding))
    except ValueError as error:
        raise InputError(f"invalid JSON ({summarize_error(error)}). Repair the file.") from None
