"""Removes absolute paths and secrets from the files that people share: reports and cards."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from clipld.redaction import redact_urls, split_sources

# The preceding character distinguishes a path from a URL or a Hub id.
_START = r"""(?:local-dir:|file://|(?<=::)|(?<![^\s`"'(\[{<=|,;]))"""
_ROOT = r"(?:~|[A-Za-z]:)?[/\\]+"
_QUOTED_DIRECTORIES = re.compile(rf"""(?<=[`"']){_ROOT}(?:[^\n`"'/\\]+[/\\]+)+(?=[^\n]*[`"'])""")
_DIRECTORIES = re.compile(rf"""{_START}{_ROOT}(?:[^\s`"'|:/\\]+[/\\]+)+""")


def remove_directories(text: str) -> str:
    """Reduce each absolute path in `text` to its last component."""
    return _DIRECTORIES.sub("", _QUOTED_DIRECTORIES.sub("", text))


class Anonymizer:
    """Knows a run's own paths, since those may contain spaces, which no pattern can delimit."""

    def __init__(self, settings: Iterable[Any]):
        paths: list[PurePath] = []
        with suppress(OSError, RuntimeError):
            paths += [Path.home(), Path.cwd()]
        for setting in settings:
            parts = split_sources(str(setting).removeprefix("local-dir:"))
            paths += filter(PurePath.is_absolute, map(PurePath, parts))
        known = {str(p) for path in paths for p in (path, *path.parents) if p.name}
        alternatives = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
        self._pattern = re.compile(rf"{_START}({alternatives or '(?!)'})(?:([/\\])|(?!\w))")

    def anonymize_value(self, value: Any) -> Any:
        """Return a copy of a string, or of nested lists and dicts of them."""
        if isinstance(value, dict):
            return {key: self.anonymize_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.anonymize_value, value))
        if not isinstance(value, str):
            return value
        return remove_directories(self._pattern.sub(_shorten_known_path, redact_urls(value)))


def _shorten_known_path(match: re.Match[str]) -> str:
    """Return a path's name, or for the start of a longer path, a prefix without spaces."""
    return "/directory/" if match[2] else PurePath(match[1]).name
