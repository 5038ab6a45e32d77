"""Combines indices of any kinds into one, and replaces the texts of an index."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipld.data import limits
from clipld.data.file_listing import read_file
from clipld.data.image_files import get_image_paths, map_chunks
from clipld.data.image_records import EMBEDDED_SCHEMA, make_embedded_record
from clipld.data.index import DatasetIndex, TableView, apply_prompts
from clipld.data.skipped import BadSample, SkipLog
from clipld.errors import InputError, summarize_error


def concatenate_indices(indices: Sequence[DatasetIndex], skips: SkipLog) -> DatasetIndex:
    """Return the rows of all `indices`, numbered as if one reader had produced them.

    Beside captions, a class becomes its first prompt. Beside embedded images, a file gets a record.
    """
    if len(parts := [index for index in indices if len(index)] or [indices[0]]) == 1:
        return parts[0]
    if not all(index.is_labelled for index in parts):
        parts = list(map(_convert_to_captions, parts))
    if is_embedded := any(index.has_embedded_images for index in parts):
        parts = [part if part.has_embedded_images else _add_records(part, skips) for part in parts]
    else:
        parts = [_change_root(index, parts[0].root) for index in parts]
    key_column = "key" if is_embedded else "name"
    images, image_ids = _merge_views([(p.images, p.image_ids) for p in parts], key_column)
    texts, text_ids = _merge_views([(p.texts, p.text_ids) for p in parts], "text")
    index = DatasetIndex(parts[0].root, images, texts, image_ids, text_ids, parts[0].prompts)
    if any(part.split_names is not None for part in parts):
        columns = [part.split_names or repeat_text("", len(part)) for part in parts]
        index = replace(index, split_names=pa.chunked_array([c for s in columns for c in s.chunks]))
    if any(part.row_weights is not None for part in parts):
        weights = [np.ones(len(p)) if p.row_weights is None else p.row_weights for p in parts]
        index = replace(index, row_weights=np.concatenate(weights, dtype=np.float32))
    return index


def repeat_text(text: str, count: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.repeat(text, count)])


def rename_texts(index: DatasetIndex, get_name: Callable[[str], str]) -> DatasetIndex:
    """Replace each text, and merge those that become equal."""
    names = [get_name(index.get_text(text_id)) for text_id in range(len(index.texts))]
    view = TableView(pa.table({"text": names}), np.arange(len(names), dtype=np.int32))
    texts, text_ids = _merge_views([(view, index.text_ids)], "text")
    return replace(index, texts=texts, text_ids=text_ids)


def _convert_to_captions(index: DatasetIndex) -> DatasetIndex:
    if not index.is_labelled:
        return index
    captioned = rename_texts(index, lambda name: apply_prompts(name, index.prompts)[0])
    return replace(captioned, prompts=())


def _merge_views(
    parts: list[tuple[TableView, np.ndarray]], key_column: str
) -> tuple[TableView, np.ndarray]:
    """Return the distinct records of the views, by first occurrence, and their new ids."""
    rows, ids, table_length, row_count = [], [], 0, 0
    for view, view_ids in parts:
        rows.append(view.rows + table_length)
        ids.append(view_ids + row_count)
        table_length, row_count = table_length + len(view.table), row_count + len(view)
    table, all_rows = pa.concat_tables(view.table for view, _ in parts), np.concatenate(rows)
    keys = table[key_column]
    keys = keys.cast(pa.large_string()) if keys.type == pa.string() else keys  # it may exceed 2 GB
    new_ids = pc.dictionary_encode(keys.take(all_rows)).combine_chunks().indices.to_numpy()
    first_rows = all_rows[np.unique(new_ids, return_index=True)[1]]
    return TableView(table, first_rows.astype(np.int32)), new_ids[np.concatenate(ids)]


def _change_root(index: DatasetIndex, root: Path) -> DatasetIndex:
    """Make the paths absolute, unless they are already relative to `root`."""
    if index.root == root:
        return index
    old = str(index.root)
    chunks = [
        pa.array([n and os.path.join(old, n) for n in chunk.to_pylist()], pa.string())  # noqa: PTH118
        for chunk in index.images.table["name"].chunks
    ]
    table = pa.table({"name": pa.chunked_array(chunks)})
    return replace(index, root=root, images=TableView(table, index.images.rows))


def _add_records(index: DatasetIndex, skips: SkipLog) -> DatasetIndex:
    """Hash the image files, and locate each like the only member of a shard."""
    bad_samples = []

    def make_records(image_ids: np.ndarray) -> pa.Table:
        records = []
        for path in get_image_paths(index, image_ids):
            try:
                data = read_file(path, limits.MAX_MEMBER_BYTES)
                records.append(make_embedded_record(path, data, file=path, offset=0))
            except (OSError, InputError) as error:
                reason = getattr(error, "strerror", None) or summarize_error(error)
                bad_samples.append(BadSample(path, reason))
                records.append({})
        return pa.Table.from_pylist(records, EMBEDDED_SCHEMA)

    image_ids = np.arange(count := len(index.images), dtype=np.int32)
    table = pa.concat_tables(map_chunks(make_records, image_ids, 500))
    skips.record_failures(sorted(bad_samples), len(bad_samples), count, count)
    is_readable = table["key"].is_valid().to_numpy()
    filtered = replace(index, images=TableView(table, image_ids)).filter_images(is_readable)
    split_names = index.split_names and index.split_names.filter(is_readable[index.image_ids])
    return replace(filtered, split_names=split_names)
