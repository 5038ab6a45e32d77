"""The Parquet reader, for image paths and for embedded images."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from clipld.data import limits
from clipld.data.image_records import ImageRecord
from clipld.data.indexing import RecordBlock
from clipld.data.readers.arrow_columns import (
    NO_DISK_SPACE,
    NO_DISK_SPACE_REMEDY,
    convert_texts,
    find_embedded_columns,
    is_text_type,
    make_image_records,
    sample_columns,
    spill_images,
)
from clipld.data.readers.raw_table import SAMPLE_ROW_COUNT, RawTable
from clipld.data.readers.table_files import TableFile
from clipld.errors import InputError

_STREAMED_ROW_COUNT = 64  # per batch, of an image column that is too large to read at once
_REMEDY = "Write smaller row groups, such as with row_group_size=100."


def measure_parquet(file: TableFile) -> int:
    """Return the uncompressed size of the file's content."""
    with file.open_raw() as stream:
        metadata = pq.read_metadata(stream)
    return sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))


def open_parquet(file: TableFile, in_memory: bool, restores_index: bool = False) -> RawTable:
    """With `in_memory`, the records store the image bytes.

    With `restores_index`, a named RangeIndex of pandas is an additional column.
    """
    with file.open_raw() as stream:
        plain = pq.ParquetFile(stream)
        schema, metadata = plain.schema_arrow, plain.metadata
        # Read dictionary-encoded, so that a huge value is measured before it is repeated.
        leaves = [leaf.path for leaf in metadata.schema]
        open_reader = partial(
            pq.ParquetFile, metadata=metadata, buffer_size=limits.MB, pre_buffer=False
        )
        names = [field.name for field in schema if is_text_type(field.type)]
        batches = open_reader(stream, read_dictionary=leaves).iter_batches(
            SAMPLE_ROW_COUNT, range(min(1, metadata.num_row_groups)), names, use_threads=False
        )
        samples = sample_columns(schema, next(batches, None))
    embedded = find_embedded_columns(schema)
    ranges = _read_range_indices(schema, metadata.num_rows) if restores_index else {}
    header = [*schema.names, *ranges]
    samples += [list(map(str, values[:SAMPLE_ROW_COUNT])) for values in ranges.values()]

    def read_blocks(image: int, others: list[int]) -> Iterator[RecordBlock]:
        image_name, *names = (header[index] for index in (image, *others))
        group_start = 0
        with file.open_raw() as stream:
            reader, plain = open_reader(stream, read_dictionary=leaves), open_reader(stream)
            for group in range(metadata.num_row_groups):
                sizes = _measure_columns(metadata.row_group(group))
                is_streamed = image in embedded and sizes[image_name] > limits.MAX_MEMBER_BYTES
                loaded = list(dict.fromkeys([image_name] * (not is_streamed) + names))
                _check_sizes(
                    {name: sizes[name] for name in loaded}, names, metadata.row_group(group)
                )
                stored = [name for name in loaded if name not in ranges]
                table, start = reader.read_row_group(group, stored, use_threads=False), 0
                for name in ranges.keys() & loaded:
                    values = ranges[name][group_start : group_start + len(table)]
                    table = table.append_column(name, pa.array(values, pa.int64()))
                group_start += len(table)
                batches = table.to_batches(max_chunksize=10_000)
                if is_streamed:
                    batches = plain.iter_batches(_STREAMED_ROW_COUNT, [group], [image_name], False)
                for batch in batches:
                    rows, column = table.slice(start, len(batch)), batch[image_name]
                    texts = [convert_texts(rows[n].combine_chunks(), schema, n) for n in names]
                    leaf = image_name + ".bytes" * pa.types.is_struct(column.type)
                    location = {"column": leaf, "group": group, "index": start}
                    store = partial(_store_images, file, location, sizes[image_name], in_memory)
                    prefix = f"{file.public_name}, row group {group}"
                    yield RecordBlock(
                        make_image_records(column, prefix, start, store), texts, file.name
                    )
                    start += len(batch)

    return RawTable("Parquet", header, samples, read_blocks, embedded)


def _read_range_indices(schema: pa.Schema, row_count: int) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers in the metadata, and not as a column."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        (index,) = schema.pandas_metadata["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        if isinstance(name, str) and name not in schema.names and len(values) == row_count:
            return {name: values}
    return {}


def _measure_columns(group: pq.RowGroupMetaData) -> Counter[str]:
    """Return the uncompressed size of each top-level column."""
    sizes = Counter[str]()
    for column in map(group.column, range(group.num_columns)):
        sizes[column.path_in_schema.partition(".")[0]] += column.total_uncompressed_size
    return sizes


def _check_sizes(sizes: dict[str, int], text_names: list[str], group: pq.RowGroupMetaData) -> None:
    for name, size in sizes.items():
        limits.check_size(f"a row group of {name}", size, limits.MAX_ROW_GROUP_BYTES, _REMEDY)
        if name in text_names:
            limits.check_size(
                f"a row of {name}", size // max(1, group.num_rows), limits.MAX_ROW_BYTES
            )


def _store_images(
    file: TableFile,
    location: ImageRecord,
    group_size: int,
    in_memory: bool,
    records: dict[int, ImageRecord],
    column: pa.Array,
    repeated_rows: set[int],
) -> None:
    """Spill the images that do not stay in memory, or else locate them in their row group."""
    if in_memory:  # memory would hold a repeated image once for each row
        records = {row: record for row, record in records.items() if row in repeated_rows}
    if not records or spill_images(records):
        return
    if not file.path:
        raise InputError(f"{NO_DISK_SPACE}. {NO_DISK_SPACE_REMEDY}")
    if not in_memory:
        subject, remedy = f"{NO_DISK_SPACE}, and a row group", f"{NO_DISK_SPACE_REMEDY} {_REMEDY}"
        limits.check_size(subject, group_size, limits.MAX_MEMBER_BYTES, remedy)
        if location["index"] == 0:
            logging.getLogger(__name__).warning(
                f"{NO_DISK_SPACE}, so an image read decodes its entire row group. "
                f"{NO_DISK_SPACE_REMEDY}"
            )
    for row, record in records.items():
        record.update(location, file=str(file.path), index=location["index"] + row, data=None)
