"""Bulk access to a dataset's image files. Paths are strings, since pathlib triples the time."""

import os
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from clipld.data.index import DatasetIndex

# Faster calls, such as a stat of a cached file, only contend for the GIL in threads.
MIN_THREADED_SECONDS = 60e-6


def map_chunks(function: Callable[[Any], Any], items: np.ndarray, size: int) -> list[Any]:
    """Apply `function` to contiguous chunks of `items`; in threads, once the calls are slow."""
    chunks, results = (items[i : i + size] for i in range(0, len(items), size)), []
    slow_count = 0
    for chunk in chunks:
        start_time = time.perf_counter()
        results.append(function(chunk))
        is_slow = time.perf_counter() - start_time > MIN_THREADED_SECONDS * len(chunk)
        if (slow_count := slow_count + 1 if is_slow else 0) == 2:  # one may be an outlier
            break
    from clipld.runtime.device import get_default_worker_count  # lazily: it imports torch

    with ThreadPoolExecutor(1 + get_default_worker_count()) as pool:
        return [*results, *pool.map(function, chunks)]


def get_image_paths(index: DatasetIndex, image_ids: np.ndarray) -> list[str]:
    rows, root = index.images.rows[image_ids], os.path.join(index.root, "")  # noqa: PTH118
    # `take` concatenates the column's chunks, so it is applied to the smallest slice.
    names = index.images.table["name"][rows.min() : rows.max() + 1].take(rows - rows.min())
    return [name if os.path.isabs(name) else root + name for name in names.to_pylist()]  # noqa: PTH117


def stat_file(path: str) -> tuple[int, int]:
    """Return the size, and a key that links share and any write changes; (-1, 0) if missing."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return -1, 0
    inode = stat.st_ino or zlib.crc32(os.fsencode(path))  # some file systems have no inode numbers
    return stat.st_size, hash(
        (stat.st_dev, inode, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    )


def stat_images(index: DatasetIndex, image_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes and the keys of `stat_file`."""

    def stat_chunk(ids: np.ndarray) -> np.ndarray:
        return np.array(list(map(stat_file, get_image_paths(index, ids))), np.int64)

    parts = map_chunks(stat_chunk, image_ids, 2000)
    sizes, keys = np.concatenate([np.empty((0, 2), np.int64), *parts]).T
    return sizes, keys


def read_file_samples(path: str, chunk_bytes: int, chunk_count: int) -> bytes:
    """Return the whole file if it is small, or else evenly spaced chunks; b"" if unreadable."""
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        if (size := file.seek(0, os.SEEK_END)) <= chunk_bytes * chunk_count:
            file.seek(0)
            return file.read(size)
        parts = []
        for number in range(chunk_count):
            file.seek((2 * number + 1) * size // (2 * chunk_count) - chunk_bytes // 2)
            parts.append(file.read(chunk_bytes))
        return b"".join(parts)
    return b""
