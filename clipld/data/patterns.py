"""Expansion of a source pattern, such as the value of --train-data, into file names."""

import glob
import math
import os
import re
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from clipld.config.value_parsers import is_remote
from clipld.data.file_listing import expand_remote_glob
from clipld.data.limits import MAX_PATTERN_FILES
from clipld.errors import InputError
from clipld.redaction import is_redacted, split_sources


def expand_sources(pattern: str) -> list[list[str]]:
    """Expand the brace ranges and globs of each source. An existing path is taken literally."""
    if is_redacted(pattern):
        raise InputError(
            "a run's files hold no secrets. Give the source again on the command line."
        )
    sources, file_count = [], 0
    for part in split_sources(pattern):
        if is_remote(part):
            files = [file for url in _expand_braces(part) for file in expand_remote_glob(url)]
        else:
            files = _expand_local_path(Path(part))
        _check_file_count(file_count := file_count + len(files))
        sources.append(files)
    return sources


def _expand_local_path(path: Path) -> list[str]:
    # The longest existing prefix is literal, even if it contains brackets or braces.
    base = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if base == path:
        return [str(path)]
    files = []
    for name in _expand_braces(str(path.relative_to(base))):
        if not (matches := glob.glob(name, root_dir=base, recursive=True)):  # noqa: PTH207
            detail = "" if base / name == path else f": {base / name}. Check the brace range"
            raise InputError(f"No such file or directory{detail}.")
        files += [str(base / match) for match in sorted(matches)]
    return files


def _expand_braces(pattern: str) -> list[str]:
    # Count first, because braceexpand materializes each range before it yields a name.
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    _check_file_count(math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges))
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_PATTERN_FILES + 1))
    except ValueError:  # an unbalanced brace is literal
        return [pattern]
    _check_file_count(len(names))
    return names


def _check_file_count(count: int) -> None:
    if count > MAX_PATTERN_FILES:
        raise InputError(f"the pattern expands to over {MAX_PATTERN_FILES:,} files. Narrow it.")
