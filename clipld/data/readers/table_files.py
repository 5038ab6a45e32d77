"""Access to a table's bytes, whether the file is local, remote or compressed."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from clipld.config.value_parsers import is_remote
from clipld.errors import InputError, summarize_error
from clipld.redaction import get_public_name


class TableFile:
    """A local path or an fsspec URL."""

    def __init__(self, location: Path | str):
        self.path = None if is_remote(str(location)) else Path(location)
        self.public_name = str(self.path or get_public_name(str(location)))
        self.name = Path(self.public_name).name
        self.suffix = Path(self.name.lower().removesuffix(".gz")).suffix
        self.directory = self.path.parent if self.path else Path.cwd()
        self._location = str(location)
        with self.open_raw() as stream:
            self.magic, self.size = stream.read(8), stream.seek(0, io.SEEK_END)
        self.is_compressed = self.magic.startswith(b"\x1f\x8b")

    def open_raw(self) -> BinaryIO:
        if self.path:
            return self.path.open("rb")
        if self._location.startswith("pipe:"):
            raise InputError("a pipe: command can only provide shards. Save the table to a file.")
        import fsspec  # slow to import, and local tables are checked at startup

        try:
            file_system, path = fsspec.url_to_fs(self._location)
        except (ImportError, ValueError) as error:
            problem = summarize_error(error)
            raise InputError(f"{problem}. Install the fsspec backend, or download it.") from None
        return file_system.open(path, "rb")

    @contextmanager
    def open_bytes(self) -> Iterator[Any]:
        """Yield the decompressed content."""
        with self.open_raw() as stream:
            try:
                yield gzip.GzipFile(fileobj=stream) if self.is_compressed else stream
            except (EOFError, zlib.error) as error:
                raise InputError(f"{self.name} is a corrupt gzip file ({error}).") from None

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[TextIO]:
        with self.open_bytes() as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
            yield text
