"""Resolution of the image paths in a table."""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from clipld.data.images import is_image_name
from clipld.data.indexing import RecordBlock, reuse_if_equal
from clipld.data.readers.cells import IMAGE_SUFFIX_PATTERN, is_url
from clipld.data.readers.image_search import ImageSearch
from clipld.data.skipped import BadSample, SkipLog
from clipld.errors import InputError

PROBE_COUNT = 100  # image paths that are checked for existence before the model loads


def normalize_paths(cells: pa.Array) -> pa.Array:
    """Give each file one path, so that it cannot be in both the training and validation splits."""
    paths = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\\", "/")
    if pc.any(pc.match_substring(paths, "./")).as_py():
        paths = pc.replace_substring_regex(paths, r"^(\./)+", "")
    if pc.any(pc.match_substring(paths, "#")).as_py():  # Flickr8k numbers an image's captions
        paths = pc.replace_substring_regex(paths, rf"(?i)({IMAGE_SUFFIX_PATTERN})#\d+$", r"\1")
    return reuse_if_equal(cells, paths)


def select_probes(paths: pa.Array | pa.ChunkedArray) -> list[str]:
    rows = range(0, len(paths), max(1, len(paths) // PROBE_COUNT))
    return list(dict.fromkeys(filter(None, (paths[row].as_py() for row in rows))))


def select_root(probes: list[str], roots: Sequence[Path]) -> tuple[Path, list[str]]:
    """Return the first of `roots` that contains the most of `probes`, and the missing ones."""
    missing = {root: [path for path in probes if not _is_file(root, path)] for root in roots}
    root = min(missing, key=lambda root: len(missing[root]))
    return root, missing[root]


def _is_file(root: Path, path: str) -> bool:
    # Python 3.12's Path.is_file raises if a caption, mistaken for a path, is too long a file name.
    return os.path.isfile(os.path.join(root, path))  # noqa: PTH113, PTH118


def locate_images(
    blocks: list[RecordBlock], roots: Sequence[Path], search: ImageSearch | None, skips: SkipLog
) -> tuple[Path, bool]:
    """Return (base directory, whether `search` found images), and put those paths in `blocks`.

    Paths are taken as written unless a probed one is missing, so most tables need no listing.
    """
    indices = [i for i, block in enumerate(blocks) if "key" not in block.images.column_names]
    chunks = [chunk for index in indices for chunk in blocks[index].images["name"].chunks]
    probes = select_probes(pa.chunked_array(chunks, pa.string()))
    root, missing = select_root(probes, roots)
    checked_count, has_moved = len(probes), False
    if missing and search and any(map(search.find_stem, missing)):
        search.set_table_paths(_iterate_paths(chunks))
        resolver = _PathResolver(search, root, literal_fraction=1 - len(missing) / len(probes))
        for index in indices:
            paths = map(resolver.resolve_path, _iterate_paths(blocks[index].images["name"].chunks))
            images = pa.table({"name": pa.array(list(paths), pa.string())})
            blocks[index] = blocks[index]._replace(images=images)
        missing, checked_count, has_moved = (
            resolver.missing,
            resolver.path_count,
            resolver.has_moved,
        )
    if missing and len(missing) == checked_count:
        searched = "the table's directory or the working directory" if roots[1:] else root
        raise InputError(
            f"the images, such as {missing[0][:200]!r}, are not in {searched}. Pass their "
            "directory as --image-root, or their column as --csv-img-key."
        )
    bad_samples = [BadSample(str(root / path), os.strerror(errno.ENOENT)) for path in missing]
    skips.record_failures(bad_samples, len(bad_samples), checked_count, checked_count)
    return root, has_moved


def _iterate_paths(chunks: Iterable[pa.Array]) -> Iterator[str]:
    return (path for chunk in chunks for path in chunk.fill_null("").to_numpy(False).tolist())


class _PathResolver:
    def __init__(self, search: ImageSearch, root: Path, literal_fraction: float):
        self.missing: list[str] = []
        self.path_count, self.has_moved = 0, False
        self._search, self._root, self._literal_fraction = search, root, literal_fraction
        self._prefix = "" if root == search.root else f"{search.root.absolute()}/"

    def resolve_path(self, path: str) -> str:
        """Return the path of the image relative to the root, or `path` if it is missing."""
        self.path_count += bool(path)
        if not path or (self._literal_fraction and _is_file(self._root, path)):
            return path
        # Among paths that mostly exist as written, another file of that name is another image.
        is_missing = self._literal_fraction > 0.5 and is_image_name(path) and path[0] != "/"
        if not (is_url(path) or is_missing) and (found := self._search.find_image(path)):
            self.has_moved = True
            return self._prefix + found
        if not _is_file(self._root, path):
            self.missing.append(path)
        return path
