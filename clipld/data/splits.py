"""Divides a dataset into splits: by its split column, or by holding out images."""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipld.data.duplicates import CopyFinder
from clipld.data.index import DatasetIndex, TableView
from clipld.data.readers.image_search import split_path
from clipld.data.skipped import SkipLog
from clipld.data.split_names import SCORED_SPLITS, find_split_name, parse_split_name, sort_by_split
from clipld.errors import InputError


def split_by_column(index: DatasetIndex) -> dict[str, DatasetIndex]:
    """Return the splits that have rows, or {} without a split column. An empty cell is "train"."""
    if index.split_names is None:
        return {}
    values = pc.unique(index.split_names)
    splits = {value: parse_split_name(value) for value in values.to_pylist()}
    unknown = [value for value, split in splits.items() if value and not split]
    if not any(splits.values()):
        if unknown:
            message = (
                "The split column has values such as %r, not train or test: all rows are used."
            )
            logging.getLogger(__name__).warning(message, unknown[0][:100])
        return {}
    if unknown:
        raise InputError(
            f"the split column has the value {unknown[0][:100]!r}. Replace it with train, "
            "validation or test, or remove those rows."
        )
    names = np.array([split or "train" for split in splits.values()])
    positions = pc.index_in(index.split_names, values).to_numpy()
    return {str(name): _filter_rows(index, (names == name)[positions]) for name in np.unique(names)}


def assign_listed_splits(index: DatasetIndex, stems_by_file: dict[str, set[str]]) -> DatasetIndex:
    """Give each row the split of the file that lists its image. A scored split has priority."""
    splits: dict[str, str | None] = {}
    for file in sort_by_split(list(stems_by_file)):
        splits |= dict.fromkeys(stems_by_file[file], find_split_name(file))
    names = index.images.table["name"].take(index.images.rows).to_pylist()
    by_image = pa.array([splits.get(split_path(name)[1], "") for name in names], pa.string())
    return replace(index, split_names=pa.chunked_array([by_image.take(index.image_ids)]))


def omit_placeholder_labels(index: DatasetIndex, skips: SkipLog) -> DatasetIndex:
    """Omit the rows with the label -1, which hides a test label, unless training uses it."""
    if index.split_names is None or "-1" not in index.class_names:
        return index
    is_hidden = index.text_ids == index.class_names.index("-1")
    splits = set(map(parse_split_name, index.split_names.filter(is_hidden).unique().to_pylist()))
    if not splits.issubset(SCORED_SPLITS):
        return index
    skips.ignored_counts["validation or test rows with the label -1"] += int(is_hidden.sum())
    return replace(
        _filter_rows(index, ~is_hidden), split_names=index.split_names.filter(~is_hidden)
    )


def _filter_rows(index: DatasetIndex, mask: np.ndarray) -> DatasetIndex:
    """Unlike `filter_images`, drop the classes without rows: training must not see their names."""
    images, image_ids = np.unique(index.image_ids[mask], return_inverse=True)
    texts, text_ids = np.unique(index.text_ids[mask], return_inverse=True)
    return replace(
        index,
        images=TableView(index.images.table, index.images.rows[images]),
        texts=TableView(index.texts.table, index.texts.rows[texts]),
        image_ids=image_ids.astype(np.int32),
        text_ids=text_ids.astype(np.int32),
        split_names=None,
        row_weights=None if index.row_weights is None else index.row_weights[mask],
    )


def omit_unscorable_splits(
    splits: dict[str, DatasetIndex], skips: SkipLog
) -> dict[str, DatasetIndex]:
    """Omit and count each validation or test split that is too small for a retrieval score."""
    kept = {}
    for name, rows in splits.items():
        min_count = 1 if rows.is_labelled else 2
        if name == "train" or min(len(rows.images), len(rows.texts)) >= min_count:
            kept[name] = rows
        elif len(rows):
            reason = f"{name} images: a score needs 2 images and 2 distinct captions"
            skips.ignored_counts[reason] += len(rows.images)
    return kept


def split_validation(
    index: DatasetIndex, fraction: float, moved_ids: Collection[int] = ()
) -> tuple[DatasetIndex, DatasetIndex | None]:
    """Return (train, validation), with `fraction` of the images of each class in validation.

    The images in `moved_ids` change sides. The split ignores the run's seed, so that runs on the
    same data are comparable.
    """
    order, count = _order_images(index, fraction)
    is_validation = np.isin(np.arange(len(order)), np.setxor1d(order[:count], list(moved_ids)))
    if is_validation.sum() < 2:
        return index, None
    return index.filter_images(~is_validation), index.filter_images(is_validation)


def find_moved_images(index: DatasetIndex, fraction: float) -> list[int]:
    """Return the `moved_ids` that put all copies of an image on one side, at the same sizes."""
    order, count = _order_images(index, fraction)
    finder, held_out, seen, max_size = CopyFinder(index), set[int](), set[int](), 0.0
    for start in range(0, len(order), count) if count else ():
        groups = finder.find_groups(order[start : start + count])
        # A placeholder with very many copies would dominate the score, so it stays in training.
        max_size = max_size or max(4, count / 4, min(count, np.median(list(map(len, groups)))))
        for group in groups:
            fits = len(group) <= min(max_size, len(order) - len(held_out) - 2)
            if fits and len(held_out) < count and seen.isdisjoint(group):
                held_out |= group
            seen |= group
        if len(held_out) >= count or len(seen) == len(order):
            break
    return sorted(held_out.symmetric_difference(order[:count].tolist()))


def _order_images(index: DatasetIndex, fraction: float) -> tuple[np.ndarray, int]:
    """Return the image ids in the order in which they are held out, and how many to hold out."""
    image_count = len(index.images)
    if (validation_count := min(round(fraction * image_count), image_count - 2)) < 2:
        return np.arange(0), 0
    order = np.random.default_rng(0).permutation(image_count)
    if index.is_labelled:
        labels = np.empty(image_count, dtype=np.int64)
        labels[index.image_ids] = index.text_ids
        order = order[np.argsort(labels[order], kind="stable")]
        sizes, labels = np.bincount(labels), labels[order]
        # Sort by quantile within the class, so that a class's last image is selected last.
        rank_in_class = np.arange(1, image_count + 1) - (np.cumsum(sizes) - sizes)[labels]
        order = order[np.argsort(rank_in_class / sizes[labels], kind="stable")]
    return order, validation_count
