"""Image records, which locate the encoded bytes of each image.

Every record has a `name`, which for an image file is its path. An embedded image (one stored inside
another file) also has a content hash `key`, a `size`, and one of: `data`, the bytes; `file` and
`offset`, in a tar shard or an Arrow file; `offset` alone, in the spill file; or `file`, `column`,
`group` and `index`, in a Parquet file.
"""

import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clipld.data.spill import SPILL_FILE

type ImageRecord = dict[str, Any]

EMBEDDED_SCHEMA = pa.schema(
    {"name": pa.string(), "key": pa.int64(), "size": pa.int64(), "data": pa.large_binary()}
    | {"file": pa.string(), "offset": pa.int64()}
    | {"column": pa.string(), "group": pa.int32(), "index": pa.int32()}
)


def hash_content(data: bytes) -> int:
    """Return a non-negative 63-bit hash of `data` that is stable across processes."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big") >> 1


def make_embedded_record(name: str, data: bytes, **location: Any) -> ImageRecord:
    """Return a record that stores `location` if it is given, and otherwise `data` itself."""
    record = {"name": name, "key": hash_content(data), "size": len(data)}
    return record | (location or {"data": data})


class EmbeddedImageReader(threading.local):
    """Reads embedded images. Caches one row group per thread, as validation reads sequentially."""

    _cache_key: tuple = ()

    def read_image(self, get_field: Callable[[str], Any]) -> bytes:
        """Return the image of the record whose fields `get_field` looks up by name."""
        if (data := get_field("data")) is not None:
            return data
        if (file := get_field("file")) is None:
            return SPILL_FILE.read_bytes(get_field("offset"), get_field("size"))
        path = Path(file)
        if (offset := get_field("offset")) is not None:
            with path.open("rb") as shard:
                shard.seek(offset)
                return shard.read(get_field("size"))
        column, group, stat = get_field("column"), get_field("group"), path.stat()
        if (key := (path, stat.st_mtime_ns, stat.st_size, column, group)) != self._cache_key:
            with pq.ParquetFile(path) as parquet:
                table = parquet.read_row_group(group, [column], use_threads=False)
            self._cache_key, self._cached_images = key, table.flatten().column(0)
        return self._cached_images[get_field("index")].as_py()
