"""A temporary file that gives random access to images whose source has none."""

import os
import shutil
import tempfile
import threading
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import IO

from clipld.data.limits import GB
from clipld.runtime.memory import get_host_budget, is_in_memory

MAX_RESERVED_BYTES = 20 * GB  # a tenth of the disk stays free, up to this size


class SpillFile:
    """Thread-safe. The file has no name, so the system removes it however the process ends."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._offsets: dict[Hashable, int] = {}
        self._size, self._lock = 0, threading.Lock()

    @cached_property
    def _is_in_memory(self) -> bool:
        return is_in_memory(Path(tempfile.gettempdir()))

    def append_images(self, key: Hashable, images: list[bytes]) -> int | None:
        """Return the offset of the concatenated `images`, or None without enough free space.

        `key` identifies their content, so that reading a source again takes no more space.
        """
        with self._lock:
            if key in self._offsets:
                return self._offsets[key]
            size = sum(map(len, images))
            try:
                usage = shutil.disk_usage(tempfile.gettempdir())
                if usage.free - size < min(usage.total // 10, MAX_RESERVED_BYTES):
                    return None
                if self._is_in_memory and self._size + size > get_host_budget(0):
                    return None
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._file.seek(self._size)
                if sum(map(self._file.write, images)) != size:
                    return None
            except OSError:  # such as a quota
                return None
            self._offsets[key], self._size = self._size, self._size + size
            return self._offsets[key]

    def read_bytes(self, offset: int, size: int) -> bytes:
        assert self._file
        if hasattr(os, "pread"):  # threads then read concurrently; Windows lacks it
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


SPILL_FILE = SpillFile()
