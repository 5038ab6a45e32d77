"""Reads tables of any format: detects the format, then applies the rules that all share."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from clipld.config.schema import SourceConfig
from clipld.data import limits
from clipld.data.indexing import RecordBlock
from clipld.data.readers.arrow_ipc import FILE_MAGIC, STREAM_MAGIC, open_arrow
from clipld.data.readers.cells import expand_lists, fill_template
from clipld.data.readers.columns import (
    ONE_HOT_VALUES,
    Columns,
    describe_columns,
    list_template_fields,
    select_columns,
)
from clipld.data.readers.delimited import open_csv
from clipld.data.readers.encoding import detect_encoding
from clipld.data.readers.image_paths import locate_images, normalize_paths
from clipld.data.readers.image_search import ImageSearch, walk_images
from clipld.data.readers.json_rows import is_json_lines, open_json
from clipld.data.readers.parquet import measure_parquet, open_parquet
from clipld.data.readers.path_lists import open_path_list
from clipld.data.readers.raw_table import RawTable
from clipld.data.readers.spreadsheet import clear_error_values, reject_spreadsheet
from clipld.data.readers.table_files import TableFile
from clipld.data.readers.table_splits import assign_path_splits, convert_split_cells
from clipld.data.skipped import SkipLog
from clipld.data.split_names import find_split_name
from clipld.errors import InputError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".token", *_JSON_SUFFIXES)
_TABLE_SUFFIXES = (
    *(suffix + compression for suffix in _TEXT_SUFFIXES for compression in ("", ".gz")),
    *(".parquet", ".arrow", ".feather"),
)
_PARQUET_MAGIC = b"PAR1"
_MAX_DOCUMENT_BYTES = 32 * limits.MB  # a JSON document has to be parsed in full


def is_table_name(name: str) -> bool:
    """Return whether `name` has a table's suffix. A .txt or .json file may also be a sidecar."""
    return name.lower().endswith(_TABLE_SUFFIXES)


def read_tables(
    files: Sequence[Path | str], config: SourceConfig, skips: SkipLog, directory: str = ""
) -> tuple[Iterator[RecordBlock], bool, Path]:
    """Return (blocks, is_labelled, base directory of relative image paths).

    Each of `files` is a local path or an fsspec URL. `directory` is that of their source.
    """
    table_files, get_search = list(map(TableFile, files)), cache(ImageSearch)
    sizes = (measure_parquet(f) for f in table_files if f.magic.startswith(_PARQUET_MAGIC))
    in_memory = sum(sizes) <= limits.MAX_IN_MEMORY_BYTES
    tables, kinds, names_by_layout = [], set(), defaultdict(list)
    for file in table_files:
        search = get_search(select_search_root(file, config, directory))
        search.preferred_split = find_split_name(file.name)
        table = open_table(file, config, search, in_memory)
        columns = select_columns(table, config, search.has_stem)
        is_searched = config.infer_layout and bool(file.path or config.image_root)
        blocks = list(_read_blocks(table, columns, config))
        roots = list_image_roots(file, table, config)
        root, has_moved = locate_images(blocks, roots, search if is_searched else None, skips)
        tables.append((blocks, root))
        kinds |= {(columns.is_labelled, block.images.schema) for block in blocks}
        if len(kinds) > 1:
            raise InputError(
                f"{file.name} differs from the preceding tables, which cannot mix captions with "
                "labels, or image paths with embedded images."
            )
        layout = f"{table.layout}; {describe_columns(table.header, columns, config)}"
        layout += f"; images found by name under {search.root.absolute().name}/" * has_moved
        # A table named train.csv is one split, even if it uses images of val2014/.
        if config.infer_layout and columns.split is None and not search.preferred_split:
            layout += "; splits from the images' directories" * assign_path_splits(blocks)
        names_by_layout[layout].append(file.name)
    for layout, (name, *others) in names_by_layout.items():
        skips.layouts.append(f"{name}{f' and {len(others):,} more' * bool(others)}: {layout}")
    first_root = tables[0][1]
    parts = (_drain_blocks(blocks, None if root == first_root else root) for blocks, root in tables)
    return chain.from_iterable(parts), columns.is_labelled, first_root


def select_search_root(file: TableFile, config: SourceConfig, directory: str) -> Path:
    """A table in a subdirectory without images, such as meta/, describes those of `directory`."""
    if config.image_root:
        return config.image_root
    is_nested = config.infer_layout and directory and Path(directory) in file.directory.parents
    return Path(directory) if is_nested and not any(walk_images(file.directory)) else file.directory


def open_table(
    file: TableFile, config: SourceConfig, search: ImageSearch, in_memory: bool = True
) -> RawTable:
    """Detect the format of `file` from its content. `in_memory` applies to Parquet's images."""
    if file.magic.startswith(_PARQUET_MAGIC):
        return open_parquet(file, in_memory, restores_index=config.infer_layout)
    if is_columnar(file):
        return open_arrow(file)
    encoding, is_json = detect_text_format(file, config)
    if is_json:
        return open_json(file, encoding, config)
    if config.infer_layout and (table := open_path_list(file, encoding, search.has_stem)):
        return table
    return open_csv(file, encoding, config, search.has_stem)


def is_columnar(file: TableFile) -> bool:
    return file.magic.startswith((_PARQUET_MAGIC, FILE_MAGIC, STREAM_MAGIC))


def is_large_document(file: TableFile, config: SourceConfig) -> bool:
    """Return whether `file` is a JSON document that takes seconds to open."""
    if file.size * (10 if file.is_compressed else 1) <= _MAX_DOCUMENT_BYTES or is_columnar(file):
        return False
    encoding, is_json = detect_text_format(file, config)
    return is_json and not is_json_lines(file, encoding)


def detect_text_format(file: TableFile, config: SourceConfig) -> tuple[str, bool]:
    """Return (encoding, is_json)."""
    reject_spreadsheet(file.name, file.magic)
    with file.open_bytes() as stream:
        # Only a fallback encoding makes the result depend on the end of the file.
        encoding = detect_encoding(stream, config.encoding, None if config.encoding else 8)
    with file.open_text(encoding) as text:
        has_json_prefix = re.match(r'\s*(\[\s*)?\{\s*"', text.read(4096))
    return encoding, bool(has_json_prefix) or file.suffix in _JSON_SUFFIXES


def list_image_roots(file: TableFile, table: RawTable, config: SourceConfig) -> list[Path]:
    if config.image_root:
        return [config.image_root]
    return [file.directory, Path.cwd(), *table.image_roots]


def _read_blocks(table: RawTable, columns: Columns, config: SourceConfig) -> Iterator[RecordBlock]:
    indices = columns.texts + [i for i in (columns.split, columns.status) if i is not None]
    for block in table.read_blocks(columns.image, indices):
        cells: dict[int | None, pa.Array] = dict(zip(indices, block.texts, strict=True))
        if columns.is_one_hot:
            texts = [_convert_one_hot(cells[i], table.header[i]) for i in columns.texts]
        else:
            texts = _make_texts([cells[i] for i in columns.texts], columns.is_labelled, config)
        if "key" not in (images := block.images).column_names:
            images = pa.table({"name": normalize_paths(images["name"].chunk(0))})
        split_names = None
        if columns.split is not None:
            split_names = convert_split_cells(table.header[columns.split], cells[columns.split])
        block = RecordBlock(images, texts, block.file, split_names, block.bad_samples, "blank rows")
        statuses = cells.get(columns.status)
        has_statuses = config.infer_layout and statuses and statuses.type == pa.string()
        yield _clear_failed_downloads(block, statuses) if has_statuses else block


def _convert_one_hot(cells: pa.Array, class_name: str) -> pa.Array:
    is_set = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(ONE_HOT_VALUES))
    return pc.if_else(is_set, class_name, "")


def _make_texts(columns: list[pa.Array], is_labelled: bool, config: SourceConfig) -> list[pa.Array]:
    columns = list(map(clear_error_values, columns)) if config.infer_layout else columns
    if config.caption_template:
        fields = dict(zip(list_template_fields(config), columns, strict=True))
        return [fill_template(template, fields) for template in config.caption_template]
    if not config.infer_layout:
        return columns
    if is_labelled and columns[0].type == pa.string():  # pandas writes 3.0 if a label is missing
        columns = [pc.replace_substring_regex(columns[0], r"^\s*(\d+)\.0\s*$", r"\1")]
    return [expand_lists(column, allows_numbers=is_labelled) for column in columns]


def _clear_failed_downloads(block: RecordBlock, statuses: pa.Array) -> RecordBlock:
    """Blank img2dataset's rows without an image. Removing them would change the fingerprint."""
    has_failed = pc.starts_with(statuses.fill_null(""), "failed_to_")
    if not has_failed.true_count:
        return block
    names, *texts = (
        pc.if_else(has_failed, pa.scalar(None, column.type), column)
        for column in (block.images["name"], *block.texts)
    )
    images = block.images.set_column(0, "name", names)
    return block._replace(images=images, texts=texts, blank_reason="failed downloads")


def _drain_blocks(blocks: list[RecordBlock], root: Path | None) -> Iterator[RecordBlock]:
    """Pop and yield each block, to release its memory. Prefix its paths with `root`, if given."""
    while blocks:
        block = blocks.pop(0)
        if root and "key" not in block.images.column_names:
            paths = [name and str(root / name) for name in block.images["name"].to_pylist()]
            block = block._replace(images=pa.table({"name": pa.array(paths, pa.string())}))
        yield block
