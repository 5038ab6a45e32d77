"""Dataset checks before training: caption truncation and the fingerprint."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipld.data.image_files import stat_images
from clipld.data.index import DatasetIndex
from clipld.data.stream import Stream
from clipld.data.tokenization import SynchronizedTokenizer

MAX_TOKENIZED_CAPTIONS = 5_000
MAX_STAT_CALLS = 20_000  # more would be too slow on a network file system


def count_truncated_captions(
    index: DatasetIndex, tokenizer: Any, max_count: int | None = None
) -> tuple[int, int]:
    """Return how many distinct captions `tokenizer` truncates, and how many were checked."""
    text_ids = sample_evenly(len(index.texts), max_count or len(index.texts))
    captions = [max(index.get_captions(text_id), key=len) for text_id in text_ids]
    context, tokenizer = tokenizer.context_length, SynchronizedTokenizer(tokenizer)
    pad_id = tokenizer([""])[0, -2]
    lengths = (tokenizer(captions) != pad_id).sum(dim=1)
    long_captions = [text for text, n in zip(captions, lengths, strict=True) if n > context // 2]
    if not long_captions:
        return 0, len(captions)
    full_lengths = (tokenizer(long_captions, context_length=2 * context) != pad_id).sum(dim=1)
    return int((full_lengths > lengths[lengths > context // 2]).sum()), len(captions)


def _get_integers(index: DatasetIndex, column: str) -> np.ndarray:
    return index.images.table[column].fill_null(-1).to_numpy()[index.images.rows]


def sample_evenly(length: int, max_count: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)


def compute_fingerprint(source: DatasetIndex | Stream) -> str:
    """Return a checksum of the rows, their order and the image sizes, but not of their location.

    Run directories store it for resuming, so its inputs must never change.
    """
    index = source.preview if isinstance(source, Stream) else source
    crc = zlib.crc32(str(len(source.shards)).encode()) if isinstance(source, Stream) else 0
    for buffer in _iterate_index_buffers(index):
        crc = zlib.crc32(buffer, crc)
    return f"{len(source)} rows, {crc:08x}"


def _iterate_index_buffers(index: DatasetIndex) -> Iterator[Any]:
    yield from (index.image_ids, index.text_ids, index.images.rows, index.texts.rows)
    yield from _iterate_string_buffers(index.texts.table["text"])
    if index.has_embedded_images:
        yield _get_integers(index, "key")
    else:
        yield from _iterate_string_buffers(index.images.table["name"])
        yield stat_images(index, sample_evenly(len(index.images), MAX_STAT_CALLS))[0].copy()


def _iterate_string_buffers(column: pa.ChunkedArray) -> Iterator[Any]:
    """Yield buffers whose concatenation does not depend on how `column` is chunked."""
    yield pc.binary_length(column).fill_null(0).to_numpy()
    for chunk in column.chunks:
        single_list = pa.ListArray.from_arrays([0, len(chunk)], chunk.fill_null(""))
        yield pc.binary_join(single_list, "")[0].as_buffer()
