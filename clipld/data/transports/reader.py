"""Reads a remote file in a daemon thread, so that a stalled read can always be abandoned."""

import io
import math
import threading
import time
import weakref
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from queue import Empty, Queue
from typing import Any

import fsspec

from clipld.data.transports.base import CHUNK_BYTES, Transport
from clipld.data.transports.command import CommandTransport
from clipld.data.transports.http import HttpTransport

COMMAND_TIMEOUT_SECONDS = 600  # without output; the other transports have their own timeouts
_POLL_SECONDS = 0.05
_READ_AHEAD_CHUNKS = 8


class _FsspecTransport(Transport):
    """Its backends, such as s3fs, retry by themselves."""

    def read_chunks(self) -> Generator[bytes]:
        with fsspec.open(self.location) as file:
            self.size = getattr(file, "size", None)
            yield from iter(partial(file.read, CHUNK_BYTES), b"")


class RemoteReader(io.RawIOBase):
    """Raises OSError if the transport fails, or once `stop_event` is set."""

    def __init__(self, location: str, stop_event: threading.Event):
        self.transport: Transport = _FsspecTransport(location)
        self._timeout = math.inf
        if location.startswith("pipe:"):
            self.transport, self._timeout = CommandTransport(location), COMMAND_TIMEOUT_SECONDS
        elif location.startswith(("http://", "https://")):
            self.transport = HttpTransport(location)
        self._stop_event, self._chunk, self._is_at_end = stop_event, memoryview(b""), False
        self._queue: Queue[bytes | Exception] = Queue(_READ_AHEAD_CHUNKS)
        self._abort = weakref.finalize(self, self.transport.abort)  # also runs at exit
        threading.Thread(target=self._fill_queue, name="clipld-read", daemon=True).start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (self._chunk or self._is_at_end):
            if isinstance(item := self._wait_for_item(), Exception):
                raise item
            self._chunk, self._is_at_end = memoryview(item), not item
        count = min(len(buffer), len(self._chunk))
        buffer[:count], self._chunk = self._chunk[:count], self._chunk[count:]
        return count

    def close(self) -> None:
        super().close()
        self._abort()
        with suppress(Empty):  # unblocks `_fill_queue`
            while True:
                self._queue.get_nowait()

    def _wait_for_item(self) -> bytes | Exception:
        deadline = time.monotonic() + self._timeout
        while not self._stop_event.is_set():
            with suppress(Empty):
                return self._queue.get(timeout=_POLL_SECONDS)
            if time.monotonic() > deadline:
                return TimeoutError(f"timed out after {self._timeout:g} seconds without output")
        return OSError("the run is stopping")

    def _fill_queue(self) -> None:
        try:
            with closing(self.transport.read_chunks()) as chunks:
                for chunk in chunks:
                    self._queue.put(chunk)
                    if self.closed:
                        return
            self._queue.put(b"")
        except Exception as error:  # each fsspec backend raises its own types
            self._queue.put(error if isinstance(error, OSError) else OSError(error))
