"""Keeps each local shard's index in the cache directory. A missing or invalid entry is rebuilt."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from clipld.config.schema import SourceConfig

FORMAT_VERSION = 1  # raise it when a shard's samples or the stored columns change
_DIGEST_BYTES = 32
_CLOCK_RESOLUTION_NS = 20_000_000  # a file written again within it may keep its modification time


def get_cache_directory(cache_dir: Path | None) -> Path:
    """Return the directory for clipld's own cached files, given the value of --cache-dir."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache_dir or os.environ.get("CLIPLD_CACHE_DIR") or user_cache, "clipld")


class ShardCacheEntry:
    """A digest and an Arrow stream. The digest covers the shard's size and time, and the stream."""

    def __init__(self, shard: str, name: str, config: SourceConfig, cache_dir: Path | None):
        keys = config.csv_caption_key, config.csv_label_key, config.image_key, config.text_key
        identity = ascii(
            (FORMAT_VERSION, shard, name, config.encoding, config.infer_layout, keys)
        ).encode()
        self._file = (
            get_cache_directory(cache_dir) / "shards" / hashlib.sha256(identity).hexdigest()
        )
        self._shard = Path(shard)
        self._version = self._read_version()  # before the shard is read

    def load_table(self) -> pa.Table | None:
        with suppress(OSError):
            content = memoryview(self._file.read_bytes())
            if content[:_DIGEST_BYTES] == self._compute_digest(content[_DIGEST_BYTES:]):
                return pa.ipc.open_stream(pa.py_buffer(content[_DIGEST_BYTES:])).read_all()
        return None

    def save_table(self, table: pa.Table) -> None:
        """The write is not atomic: ranks write the same bytes, and a partial file is invalid."""
        is_recent = abs(time.time_ns() - self._version[1]) < _CLOCK_RESOLUTION_NS
        if is_recent or self._read_version() != self._version:
            return
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        stream = sink.getvalue().to_pybytes()
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(self._compute_digest(stream) + stream)

    def _read_version(self) -> tuple[int, int]:
        with suppress(OSError):  # the reader reports it
            stat = self._shard.stat()
            return stat.st_size, stat.st_mtime_ns
        return -1, 0

    def _compute_digest(self, stream: bytes | memoryview) -> bytes:
        digest = hashlib.sha256(repr(self._version).encode())
        digest.update(stream)
        return digest.digest()
