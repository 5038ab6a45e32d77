"""Lists and reads files, in a local directory or through fsspec."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec

from clipld.config.value_parsers import is_remote
from clipld.data import limits
from clipld.errors import InputError, summarize_error


def is_hidden(path: str) -> bool:
    """Return whether `path` has a hidden component, such as .DS_Store, ._x.jpg or __MACOSX."""
    return any(part == "__MACOSX" or (part[:1] == "." and part != ".") for part in path.split("/"))


def is_listable_url(location: str) -> bool:
    """HTTP and `pipe:` have no directories, and their `?` and `*` are not wildcards."""
    return is_remote(location) and not location.startswith(("pipe:", "http://", "https://"))


def join_location(directory: str, name: str) -> str:
    return f"{directory.removesuffix('/')}/{name}"


@contextmanager
def _translate_backend_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, InputError):
        raise
    except Exception as error:  # an unknown scheme, a missing backend, or the backend's own types
        raise InputError(f"{summarize_error(error)}. Check the URL and its backend.") from None


def is_directory(location: str) -> bool:
    if not is_listable_url(location):
        return not is_remote(location) and Path(location).is_dir()
    with _translate_backend_errors():
        file_system, path = fsspec.url_to_fs(location)
        return file_system.isdir(path)


def list_directory(location: str, ignored_counts: Counter[str]) -> list[str]:
    """Return the sorted relative paths of the files that are not hidden, recursively."""
    if not is_remote(location):
        return list_files(Path(location), ignored_counts)
    return _list_remote_files(location, "**")


def list_files(
    directory: Path, ignored_counts: Counter[str] | None = None, ancestors: tuple[Path, ...] = ()
) -> list[str]:
    """Return sorted relative paths, recursively. Follow symbolic links, except in cycles."""
    if (resolved := directory.resolve()) in ancestors:
        return []
    files = []
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_hidden(entry.name):
            if ignored_counts is not None:
                ignored_counts["hidden files or directories"] += 1
        elif entry.is_dir():
            names = list_files(Path(entry), ignored_counts, (*ancestors, resolved))
            files += [f"{entry.name}/{name}" for name in names]
        else:
            files.append(entry.name)
    return files


def expand_remote_glob(url: str) -> list[str]:
    """Return the URLs that match `url`, with its host and credentials, which fsspec would drop."""
    if not (is_listable_url(url) and glob.has_magic(url.split("/", 3)[-1].partition("?")[0])):
        return [url]
    match = re.fullmatch(r"(\w+://(?:[^/]*/)?(?:[^*?[]*/)?)(.*)", url)
    if not (match and (names := _list_remote_files(match[1], match[2]))):
        raise InputError("No file matches. Check the pattern.")
    return [match[1] + name for name in names]


def _list_remote_files(directory: str, pattern: str) -> list[str]:
    with _translate_backend_errors():
        file_system, path = fsspec.url_to_fs(directory)
        entries = file_system.glob(prefix := join_location(path, pattern), detail=True)
    start = len(prefix) - len(pattern)
    names = [name[start:] for name, info in entries.items() if info["type"] != "directory"]
    return sorted((name for name in names if not is_hidden(name)), key=lambda name: name.split("/"))


def read_file(location: str, max_bytes: int, is_truncated: bool = False) -> bytes:
    """Return the file's bytes. Raise if it has over `max_bytes`, unless `is_truncated`."""
    with _translate_backend_errors():
        if is_remote(location):
            file_system, path = fsspec.url_to_fs(location)
            size = file_system.size(path)
        else:
            size = Path(location).stat().st_size
        if not is_truncated:
            limits.check_size(location, size, max_bytes)
        with file_system.open(path) if is_remote(location) else Path(location).open("rb") as file:
            return file.read(min(size, max_bytes))
