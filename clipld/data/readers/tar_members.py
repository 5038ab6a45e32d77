"""Reads the members of one tar file, from a path, URL or command, in bounded memory."""

import gzip
import io
import tarfile
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data import limits
from clipld.data.file_listing import is_hidden
from clipld.data.images import is_image_name
from clipld.data.transports.reader import RemoteReader
from clipld.errors import InputError, summarize_error

UNUSED_MEMBERS = "shard members that are not a sample's image or text"
_TEXT_KINDS = {"txt": "txt", "text": "txt", "caption": "txt", "json": "json", "cls": "cls"}


class Member(NamedTuple):
    name: str
    kind: str  # "image", "txt", "json" or "cls"
    data: bytes
    offset: int | None  # None if the shard is not seekable


class TruncatedTarError(Exception):
    """The archive is cut or corrupt. Unlike an I/O error, this recurs at every read."""

    def __init__(self, cause: str, unread_ratio: float):
        super().__init__(cause)
        self.unread_ratio = unread_ratio  # bytes after the fault per byte before it; 0 if unknown


def read_members(
    location: str, stop_event: threading.Event, config: SourceConfig, ignored_counts: Counter[str]
) -> Iterator[Member]:
    """Yield the image and text members. Links, devices, pickles and the rest are never read."""
    remote = RemoteReader(location, stop_event) if is_remote(location) else None
    with io.BufferedReader(remote) if remote else Path(location).open("rb") as file:
        is_compressed = file.peek(1).startswith(b"\x1f")
        # tarfile's own decompression is unbounded.
        stream: Any = gzip.GzipFile(fileobj=file) if is_compressed else file
        is_seekable, offset = not (is_compressed or remote), 0
        size = remote.transport.size if remote else Path(location).stat().st_size
        size = 0 if is_compressed else size or 0
        try:
            mode: Any = "r:" if is_seekable else "r|"
            tar: Any = tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictTarInfo)  # noqa: SIM115
            while member := tar.next():
                tar.members.clear()  # otherwise this list grows with the shard
                offset = tar.offset
                if kind := _get_member_kind(member, config):
                    data = tar.extractfile(member).read()
                    position = member.offset_data if is_seekable else None
                    yield Member(member.name, kind, data, position)
                elif not member.isdir():
                    ignored_counts[UNUSED_MEMBERS] += 1
            # Padding is shorter than a record, whose size divides that of the file.
            if offset and size - offset > 1024 + max(tarfile.RECORDSIZE, size & -size):
                raise tarfile.ReadError(f"{size - offset:,} bytes follow an empty header")
        except InputError:
            raise
        except (tarfile.TarError, EOFError, ValueError, zlib.error, gzip.BadGzipFile) as error:
            cause = (remote and remote.transport.failure) or summarize_error(error)
            has_unread_bytes = offset and size - offset >= 4 * tarfile.BLOCKSIZE  # over a header
            raise TruncatedTarError(cause, size / offset - 1 if has_unread_bytes else 0) from None


def _get_member_kind(member: tarfile.TarInfo, config: SourceConfig) -> str | None:
    limits.check_size(member.name, member.size, limits.MAX_MEMBER_BYTES, "Remove it.")
    extension = member.name.rpartition(".")[2].lower()
    kind = "image" if is_image_name(member.name) else _TEXT_KINDS.get(extension)
    if config.text_key and kind in ("txt", None):
        kind = "txt" if _has_suffix(member.name, config.text_key) else None
    if config.image_key and kind in ("image", None):
        kind = "image" if _has_suffix(member.name, config.image_key) else None
    if not (kind and member.isreg()) or member.issparse() or is_hidden(member.name):
        return None
    if kind != "image":
        limits.check_size(member.name, member.size, limits.MAX_ROW_BYTES)
    return kind


def _has_suffix(name: str, key: str) -> bool:
    return name.lower().endswith(tuple(f".{suffix}" for suffix in key.lower().split(";")))


class _StrictTarInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """Raise on a missing or corrupt header, which tarfile treats as the end of the archive."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(error) from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """Check an extended header's size before tarfile reads it (tarfile's subclass hook)."""
        if not self.isfile():
            limits.check_size("a member header", self.size, 64 * limits.KB, "Repack the shard.")
        return super()._proc_member(tar)  # type: ignore[misc]
