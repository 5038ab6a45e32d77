"""The base class of the transports, which tracks what has been received across attempts."""

import zlib
from collections.abc import Generator, Iterable, Iterator

CHUNK_BYTES = 1 << 18
_TAR_END_MARKER = bytes(1024)


class Transport:
    def __init__(self, location: str):
        self.location = location
        self.position = 0  # bytes yielded
        self.size: int | None = None  # of the whole file, if it is known
        self.failure = ""  # explains an early end of the stream
        self._crc, self._tail = 0, b""

    def read_chunks(self) -> Generator[bytes]:
        """Yield each byte of the file once, in non-empty chunks. Runs in a background thread."""
        raise NotImplementedError

    def abort(self) -> None:
        """Release whatever `read_chunks` may be blocked on. Called from another thread."""

    @property
    def has_end_marker(self) -> bool:
        return self._tail == _TAR_END_MARKER

    def _skip_received(self, chunks: Iterable[bytes], start: int = 0) -> Iterator[bytes]:
        """Yield the new bytes of an attempt whose `chunks` begin at the offset `start`."""
        remaining, crc = self.position - start, 0
        for chunk in chunks:
            if remaining:
                repeated, chunk = chunk[:remaining], chunk[remaining:]
                remaining, crc = remaining - len(repeated), zlib.crc32(repeated, crc)
                if not (start or remaining) and crc != self._crc:
                    raise OSError("its content changed while it was being read")
            if chunk:
                self.position, self._crc = self.position + len(chunk), zlib.crc32(chunk, self._crc)
                self._tail = (self._tail + chunk[-1024:])[-1024:]
                yield chunk
