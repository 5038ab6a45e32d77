"""The reader for Arrow IPC files: `datasets`' save_to_disk, and Feather."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from clipld.data.image_records import ImageRecord
from clipld.data.indexing import RecordBlock
from clipld.data.readers.arrow_columns import (
    NO_DISK_SPACE,
    NO_DISK_SPACE_REMEDY,
    convert_texts,
    find_embedded_columns,
    make_image_records,
    sample_columns,
    spill_images,
)
from clipld.data.readers.raw_table import SAMPLE_ROW_COUNT, RawTable
from clipld.data.readers.table_files import TableFile
from clipld.errors import InputError

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"


def open_arrow(file: TableFile) -> RawTable:
    with _open_batches(file) as (schema, batches, _):
        batch = next(batches, None)
        samples = sample_columns(schema, batch and batch[:SAMPLE_ROW_COUNT])

    def read_blocks(image: int, others: list[int]) -> Iterator[RecordBlock]:
        start = 0
        with _open_batches(file) as (_, batches, mapping):
            store = partial(_store_images, file, mapping)
            for whole in batches:
                for batch in (whole[i : i + 1000] for i in range(0, len(whole), 1000)):
                    texts = [convert_texts(batch[i], schema, schema.names[i]) for i in others]
                    images = make_image_records(batch[image], file.public_name, start, store)
                    yield RecordBlock(images, texts, file.name)
                    start += len(batch)

    return RawTable("Arrow", schema.names, samples, read_blocks, find_embedded_columns(schema))


@contextmanager
def _open_batches(file: TableFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch], range]]:
    """Also yield the addresses at which a local file is mapped into memory."""
    stream: Any = pa.memory_map(str(file.path)) if file.path else file.open_raw()
    with stream:
        mapping = range(0)
        if file.path:
            content = stream.read_buffer()
            mapping = range(content.address, content.address + content.size)
            stream.seek(0)
        if file.magic.startswith(FILE_MAGIC):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(stream)
        yield reader.schema, map(_validate_batch, batches), mapping


def _validate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # Arrow trusts a file's offsets, so a corrupt one would crash it
    return batch


def _store_images(
    file: TableFile,
    mapping: range,
    records: dict[int, ImageRecord],
    column: pa.Array,
    repeated_rows: set[int],
) -> None:
    """Locate the images in the file itself. Spill those of a compressed or remote file."""
    data = None if pa.types.is_dictionary(column.type) else column.buffers()[-1]
    if data is not None and data.address in mapping and column.type != pa.binary_view():
        offset_type = pa.int64() if column.type == pa.large_binary() else pa.int32()
        buffers = [None, column.buffers()[1]]
        offsets = pa.Array.from_buffers(offset_type, len(column), buffers, offset=column.offset)
        for row, record in records.items():
            offset = data.address - mapping.start + offsets[row].as_py()
            record.update(file=str(file.path), offset=offset, data=None)
    elif not spill_images(records):
        raise InputError(f"{NO_DISK_SPACE}. {NO_DISK_SPACE_REMEDY}")
