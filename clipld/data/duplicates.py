"""Finds copies of images: identical files, and resized or re-encoded versions."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from clipld.data.image_files import get_image_paths, map_chunks, read_file_samples, stat_images
from clipld.data.image_records import hash_content
from clipld.data.images import decode_image
from clipld.data.index import DatasetIndex

MAX_DECODED_IMAGES = 100_000  # of the searched dataset; identical files are found in all of it
THUMBNAIL_SIDE, MIN_DECODE_SIZE = 16, 128
# Bounds for two thumbnails, in 8-bit levels. The correlation separates flat images, such as tiles
# of open water, and the errors separate images with a common layout, such as handwritten digits.
MIN_LUMA_CORRELATION, MAX_LUMA_RMS_ERROR, MAX_LUMA_ERROR, MAX_COLOR_ERROR = 0.9, 4.0, 20.0, 4.0
MAX_VERSIONS = 32  # an image that resembles more has their template, as a screenshot or form does
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_PROBE_BYTES, _BLOCK_ELEMENTS = 4096, 1 << 22


class _Signatures:
    """Reads the properties of a dataset's images in threads, at most once for each file."""

    def __init__(self, index: DatasetIndex):
        self.index, images = index, index.images
        self._values: dict[Callable, dict[int, Any]] = defaultdict(dict)
        if index.has_embedded_images:
            self.sizes, self.keys = (
                images.table[name].fill_null(0).to_numpy()[images.rows] for name in ("size", "key")
            )
        else:
            self.sizes, self.keys = stat_images(index, np.arange(len(images)))

    def read_values(self, read: Callable[[Any], Any], ids: np.ndarray) -> list[Any]:
        """Return `read(path or bytes)` for each of `ids`, or None for an unreadable image."""
        index, values = self.index, self._values[read]

        def read_chunk(chunk: np.ndarray) -> None:
            paths = None if index.has_embedded_images else get_image_paths(index, chunk)
            for position, key in enumerate(self.keys[chunk].tolist()):
                with suppress(OSError, ValueError, pa.ArrowException):
                    values[key] = read(
                        paths[position] if paths else index.get_image(chunk[position])[1]
                    )

        keys, positions = np.unique(self.keys[ids], return_index=True)
        pending = ids[positions[~np.isin(keys, np.fromiter(values, np.int64))]]
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            # In order, since a thread caches one Parquet row group.
            map_chunks(read_chunk, np.sort(pending[self.sizes[pending] > 0]), 100)
        return list(map(values.get, self.keys[ids].tolist()))

    def read_hashes(self, read: Callable[[str], int], ids: np.ndarray) -> np.ndarray:
        """Return -1 for an unreadable image. An embedded image's key is its content hash."""
        if self.index.has_embedded_images:
            return self.keys[ids]
        _, positions, inverse = np.unique(self.keys[ids], return_index=True, return_inverse=True)
        hashes = self.read_values(read, ids[positions])
        return np.array([-1 if value is None else value for value in hashes], np.int64)[inverse]


def _hash_middle(path: str) -> int:
    return zlib.crc32(read_file_samples(path, _PROBE_BYTES, 1))


def _hash_file(path: str) -> int:
    return hash_content(Path(path).read_bytes())


def _make_thumbnail(source: str | bytes) -> bytes | None:
    if isinstance(image := decode_image(source, MIN_DECODE_SIZE), str):
        return None
    return image.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BICUBIC).tobytes()


def _to_features(thumbnails: list[bytes | None]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the centred luma (N, pixels), its norm and the mean color. None matches nothing."""
    blank = bytes(3 * THUMBNAIL_SIDE**2)
    data = b"".join(thumbnail or blank for thumbnail in thumbnails)
    pixels: Any = np.frombuffer(data, np.uint8).reshape(-1, THUMBNAIL_SIDE**2, 3)
    luma = np.einsum("npc,c->np", pixels, _LUMA, dtype=np.float32)
    luma -= luma.mean(axis=1, keepdims=True)
    return luma, np.linalg.norm(luma, axis=1), pixels.mean(axis=1, dtype=np.float32)


class CopyFinder:
    """Searches `index` for copies of a few images, reading as little of it as possible."""

    def __init__(self, index: DatasetIndex):
        self.index, self._signatures = index, _Signatures(index)
        self._decoded: tuple[np.ndarray, ...] = ()  # ids and features, from the first search

    def find_copies(self, queries: DatasetIndex, ids: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """Return, for each of `ids` in `queries`, the ids of (identical files, other versions)."""
        signatures = self._signatures if queries is self.index else _Signatures(queries)
        identical = self._find_identical(signatures, ids)
        return list(zip(identical, self._find_versions(signatures, ids, identical), strict=True))

    def _find_identical(self, queries: _Signatures, ids: np.ndarray) -> list[np.ndarray]:
        """Narrow the candidates by size, then by 4 KB of each file, then by the whole file."""
        own = self._signatures
        candidates = np.flatnonzero(np.isin(own.sizes, queries.sizes[ids]) & (own.sizes > 0))
        are_files = not (self.index.has_embedded_images or queries.index.has_embedded_images)
        for read in [_hash_middle] * are_files + [_hash_file]:
            expected, hashes = queries.read_hashes(read, ids), own.read_hashes(read, candidates)
            is_match = np.isin(hashes, expected) & (hashes >= 0)
            candidates, hashes = candidates[is_match], hashes[is_match]
        order = hashes.argsort(kind="stable")
        candidates, hashes = candidates[order], hashes[order]
        bounds = (hashes.searchsorted(expected, side) for side in ("left", "right"))
        return [candidates[start:stop] for start, stop in zip(*bounds, strict=True)]

    def _find_versions(
        self, queries: _Signatures, ids: np.ndarray, identical: list[np.ndarray]
    ) -> list[np.ndarray]:
        if not self._decoded:
            selected = self._select_images_to_decode(queries.index, ids)
            thumbnails = self._signatures.read_values(_make_thumbnail, selected)
            self._decoded = selected, *_to_features(thumbnails)
        (selected, luma, norms, colors), versions = self._decoded, list[np.ndarray]()
        features = _to_features(queries.read_values(_make_thumbnail, ids))
        size = max(1, _BLOCK_ELEMENTS // len(selected))
        for start in range(0, len(ids), size):
            block = [feature[start : start + size] for feature in features]
            for products, query, norm, color in zip(block[0] @ luma.T, *block, strict=True):
                near = np.flatnonzero(products > MIN_LUMA_CORRELATION * norm * norms + 1)
                squared_errors = (norm**2 + norms[near] ** 2 - 2 * products[near]) / len(query)
                near = near[squared_errors <= MAX_LUMA_RMS_ERROR**2]
                near = near[abs(colors[near] - color).max(axis=1) <= MAX_COLOR_ERROR]
                near = near[~np.isin(selected[near], identical[len(versions)])]
                near = near if len(near) <= MAX_VERSIONS**2 else near[:0]  # bounds the time
                near = near[abs(luma[near] - query).max(axis=1) <= MAX_LUMA_ERROR]
                versions.append(selected[near if len(near) <= MAX_VERSIONS else near[:0]])
        return versions

    def _select_images_to_decode(self, queries: DatasetIndex, ids: np.ndarray) -> np.ndarray:
        """In a large dataset, prefer the images that share a text with a query, rarest first."""
        index = self.index
        if len(index.images) <= MAX_DECODED_IMAGES:
            return np.arange(len(index.images))
        query_rows = queries.texts.rows[queries.text_ids[np.isin(queries.image_ids, ids)]]
        texts = queries.texts.table["text"].take(query_rows).combine_chunks()
        is_shared = pc.is_in(index.texts.table["text"], texts).to_numpy()[index.texts.rows]
        rows = np.flatnonzero(is_shared[index.text_ids])
        rows = rows[np.bincount(index.text_ids)[index.text_ids[rows]].argsort(kind="stable")]
        # Arbitrary other images are worth their decoding time only if they are half of the set.
        other_count = MAX_DECODED_IMAGES if len(index.images) <= 2 * MAX_DECODED_IMAGES else 1
        preferred = np.r_[index.image_ids[rows], :other_count]
        first_positions = np.sort(np.unique(preferred, return_index=True)[1])
        return np.sort(preferred[first_positions[:MAX_DECODED_IMAGES]])

    def find_groups(self, ids: np.ndarray) -> list[set[int]]:
        """Return the disjoint groups that contain `ids`, in order: copies, and their copies."""
        copies: dict[int, tuple[np.ndarray, ...]] = {}
        pending = ids
        while len(pending):
            found = self.find_copies(self.index, pending)
            for image_id, (identical, versions) in zip(pending.tolist(), found, strict=True):
                if image_id not in copies:  # identical files link to one of them, not to each
                    copies |= dict.fromkeys(identical.tolist(), (np.array([image_id]),))
                    copies[image_id] = identical, versions
            linked = {i for _, versions in found for i in versions.tolist()}
            pending = np.array(sorted(linked - copies.keys()), int)
        group_by_id = {image_id: {image_id} for image_id in copies}
        for image_id, links in copies.items():
            for other in np.concatenate(links).tolist():
                small, large = sorted((group_by_id[image_id], group_by_id[other]), key=len)
                if small is not large:
                    large |= small
                    group_by_id |= dict.fromkeys(small, large)
        return list({id(group_by_id[i]): group_by_id[i] for i in ids.tolist()}.values())

    def count_shared_images(self, other: DatasetIndex) -> int:
        """Count the images of `other` that have a copy in the searched dataset."""
        if not len(self.index.images):
            return 0
        copies = self.find_copies(other, np.arange(len(other.images)))
        return sum(any(map(len, pair)) for pair in copies)
