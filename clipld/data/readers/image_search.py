"""Finds image files under a directory by name, by id, or by the tail of a path."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from pathlib import Path

from clipld.data.images import IMAGE_SUFFIXES
from clipld.data.split_names import find_split_name
from clipld.errors import InputError

type _Location = tuple[str, str]  # (directory with a trailing slash, or ""; suffix)

_SUFFIXES = frozenset(IMAGE_SUFFIXES)


def split_path(path: str) -> tuple[str, str, str]:
    """Return (directory with a trailing slash, stem, image suffix or "")."""
    start, dot = path.rfind("/") + 1, path.rfind(".")
    if dot > start and path[dot:].lower() in _SUFFIXES:
        return path[:start], path[start:dot], path[dot:]
    return path[:start], path[start:], ""


def walk_images(root: Path) -> Iterator[tuple[str, str, str]]:
    """Yield `split_path` of each visible image's relative path. A directory is visited once."""
    pending, visited = [""], set()
    for directory in pending:
        try:
            if (resolved := (root / directory).resolve()) in visited:
                continue
            visited.add(resolved)
            with os.scandir(resolved) as entries:
                names = []
                for entry in entries:
                    if entry.name[0] == "." or entry.name == "__MACOSX":
                        continue
                    _, stem, suffix = split_path(entry.name)
                    if entry.is_dir():
                        names.append(entry.name)
                    elif suffix:
                        yield directory, stem, suffix
            pending += [f"{directory}{name}/" for name in sorted(names)]
        except OSError:  # an unreadable directory holds no usable image
            continue


class ImageSearch:
    """Lists `root` once, on the first lookup."""

    def __init__(self, root: Path):
        self.root = root
        self.preferred_split: str | None = None  # of equal matches, the one in its directory wins
        self._table_directories, self._local_directories = set[str](), set[str]()
        self._score_directory = lru_cache(1 << 16)(self._compute_directory_score)

    @cached_property
    def _locations(self) -> dict[str, _Location | list[_Location]]:
        """By stem. The files of a directory share one tuple, so each costs only its stem."""
        locations: dict[str, _Location | list[_Location]] = {}
        shared: dict[_Location, _Location] = {}
        for directory, stem, suffix in walk_images(self.root):
            location = shared.setdefault((directory, suffix), (directory, suffix))
            if (previous := locations.setdefault(stem, location)) is location:
                continue
            if isinstance(previous, list):
                previous.append(location)
            else:
                locations[stem] = [previous, location]
        self._local_directories = {name for d, _ in shared for name in self._split_local(d)}
        return locations

    def has_stem(self, path: str) -> bool:
        stem = split_path(path)[1]
        return stem in self._locations or _normalize_id(stem) in self._locations

    @cached_property
    def _padded_stems(self) -> dict[str, str]:
        """By id without its leading zeros, as a spreadsheet saves it. "" if several stems fit."""
        stems: dict[str, str] = {}
        for stem in self._locations:
            if stem[0:1] == "0" and stem.isdecimal():
                number = stem.lstrip("0") or "0"
                stems[number] = "" if number in stems else stem
        return stems

    def find_stem(self, path: str) -> str:
        """Return the stem of the files that `path` may name, or "". An id may lack its zeros."""
        _, stem, suffix = split_path(path)
        if stem in self._locations or (stem := _normalize_id(stem)) in self._locations:
            return stem
        return "" if suffix else self._padded_stems.get(stem, "")

    def set_table_paths(self, paths: Iterable[str]) -> None:
        """Give all of a table's paths, before `find_image` is called for them."""
        directories = {path.rpartition("/")[0] for path in paths}
        self._table_directories = {name for path in directories for name in path.split("/")}
        self._score_directory.cache_clear()

    def find_image(self, path: str) -> str | None:
        """Return the file, relative to `root`, whose path shares the longest tail with `path`."""
        directory, stem, suffix = split_path(path)
        if stem not in self._locations:
            stem = self.find_stem(path)
        found = self._locations.get(stem, [])
        best_score, best = 0, []
        for location in found if isinstance(found, list) else [found]:
            if suffix and suffix.lower() != location[1].lower():
                continue
            if (score := self._score_directory(directory, location[0])) > best_score:
                best_score, best = score, [location]
            elif score == best_score > 0:
                best.append(location)
        if len(best) > 1 and (split := self.preferred_split):
            best = [location for location in best if find_split_name(location[0]) == split] or best
        files = [f"{parent}{stem}{extension}" for parent, extension in best]
        if len(files) > 1 and len({(self.root / file).resolve() for file in files}) > 1:
            first, second = sorted(files)[:2]
            raise InputError(
                f"{path[:200]!r} matches {len(files)} images, such as {first!r} and {second!r}. "
                "Pass the right directory as --image-root, or put full paths in the table."
            )
        return min(files, default=None)

    def _split_local(self, directory: str) -> list[str]:
        return [self.root.absolute().name, *directory.split("/")[:-1]]

    def _compute_directory_score(self, directory: str, local: str) -> int:
        """Return a higher score for a longer common tail, and 0 if the directories contradict."""
        if directory == local:
            return 1 << 30
        score = 1
        names = filter(None, reversed(directory.split("/")))
        for name, local_name in zip(names, reversed(self._split_local(local)), strict=False):
            if name != local_name:
                # A missing cat/1.jpg is not dog/1.jpg, but a renamed directory is still found.
                is_sibling = (
                    name in self._local_directories or local_name in self._table_directories
                )
                splits = {find_split_name(name), find_split_name(local_name)} - {None}
                return 0 if is_sibling or len(splits) > 1 else score
            score += 1
        return score


def _normalize_id(stem: str) -> str:
    """Return 1500 for the id 1500#2, which numbers a caption, and for pandas' 1500.0."""
    return re.sub(r"#\d+$|(?<=\d)\.0+$", "", stem) if "#" in stem or "." in stem else stem
