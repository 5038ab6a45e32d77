"""Construction of a `DatasetIndex` from the blocks of records that readers produce."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipld.data import limits
from clipld.data.image_records import ImageRecord
from clipld.data.index import DatasetIndex, TableView
from clipld.data.skipped import BadSample, SkipLog
from clipld.data.split_names import SCORED_SPLITS, parse_split_name

TEXT_LIST_TYPE = pa.list_(pa.string())

type Entry = tuple[ImageRecord, list[str]]


class RecordBlock(NamedTuple):
    """Consecutive entries of a source. A null or empty value is a missing image or text."""

    images: pa.Table  # one image record per entry
    texts: list[pa.Array]  # columns with one text, or one list of texts, per entry
    file: str = ""  # for messages that name a row
    split_names: pa.Array | None = None  # the split column, if the table has one
    bad_samples: Sequence[BadSample] = ()  # one per entry, in a block of malformed rows
    blank_reason: str = ""  # under which entries with neither an image nor a text are counted


def make_blocks(entries: Iterable[Entry], schema: pa.Schema | None = None) -> Iterator[RecordBlock]:
    for batch in batched(entries, 10_000):
        records, texts = zip(*batch, strict=True)
        yield RecordBlock(pa.Table.from_pylist(records, schema), [pa.array(texts, TEXT_LIST_TYPE)])


def index_blocks(
    blocks: Iterable[RecordBlock],
    root: Path,
    prompts: tuple[str, ...],
    skips: SkipLog,
    split: str | None = None,
) -> DatasetIndex:
    """Return an index with one row per (image, text) pair. Log incomplete entries in `skips`.

    `split` is that of the blocks' files, or "". Unless it is None, the entries of a validation or
    test split without any text are counted, and are not unusable samples.
    """
    image_tables, text_tables, entry_arrays = [], [], []
    bad_by_split = defaultdict[str | None, list[BadSample]](list)
    entry_count, file, file_start = 0, "", 0
    split_columns: list[tuple[pa.Array | None, int]] = []  # each with its length
    for block in blocks:
        if block.file != file:
            file, file_start = block.file, entry_count
        texts, entries, incomplete = _extract_pairs(block, entry_count - file_start)
        image_tables.append(block.images)
        text_tables.append(pa.table({"text": texts}))
        entry_arrays.append((entries + entry_count).astype(np.int32))
        split_columns.append((block.split_names and block.split_names.take(entries), len(entries)))
        if block.bad_samples:
            bad_by_split[None] += block.bad_samples
        for entry, sample in () if block.bad_samples else incomplete.items():
            cell = (
                block.split_names[entry].as_py() if block.split_names and split is not None else ""
            )
            bad_by_split[split if split in SCORED_SPLITS else parse_split_name(cell or "")].append(
                sample
            )
        if block.blank_reason and not block.bad_samples:
            used_count = np.count_nonzero(np.diff(entries, prepend=-1))
            if blank_count := len(block.images) - int(used_count) - len(incomplete):
                skips.ignored_counts[block.blank_reason] += blank_count
        entry_count += len(block.images)
    usable_splits = {split} if any(map(len, entry_arrays)) else set()
    for column, _ in split_columns if bad_by_split else ():
        usable_splits.update(
            map(parse_split_name, column.drop_null().unique().to_pylist() if column else ())
        )
    for name in sorted(bad_by_split.keys() & set(SCORED_SPLITS) - usable_splits, key=str):
        skips.ignored_counts[f"{name} rows without a caption or label"] += len(
            bad_by_split.pop(name)
        )
    bad_samples = [sample for samples in bad_by_split.values() for sample in samples]
    skips.record_failures(bad_samples, len(bad_samples), entry_count, entry_count)
    if not image_tables:
        empty = TableView(pa.table({}), np.arange(0))
        return DatasetIndex(root, empty, empty, empty.rows, empty.rows, prompts)

    image_table, text_table = pa.concat_tables(image_tables), pa.concat_tables(text_tables)
    entries = np.concatenate(entry_arrays)  # (rows,) the entry index of each row
    del entry_arrays
    key_column = "key" if "key" in image_table.column_names else "name"
    first_rows, image_ids = _assign_ids(_hash_values(image_table[key_column])[entries])
    images = TableView(image_table, entries[first_rows])
    first_rows, text_ids = _assign_ids(_hash_values(text_table["text"]))
    texts = TableView(text_table, first_rows)
    split_names = None
    if any(column for column, _ in split_columns):
        chunks = [column or pa.nulls(length, pa.string()) for column, length in split_columns]
        split_names = pc.utf8_trim_whitespace(pa.chunked_array(chunks).fill_null(""))
    return DatasetIndex(root, images, texts, image_ids, text_ids, prompts, (), split_names)


def _extract_pairs(
    block: RecordBlock, start: int
) -> tuple[pa.Array, np.ndarray, dict[int, BadSample]]:
    """Return the usable texts, the entry index of each, and the incomplete entries."""
    names = block.images["name"].fill_null("")
    has_image = pc.not_equal(names, "").to_numpy()
    texts, entries = _flatten_texts(block.texts)

    def format_location(entry: int) -> str:
        name = names[entry].as_py()
        return f"{block.file}, row {start + entry + 1} {name}".strip() if block.file else name

    sizes = pc.binary_length(texts).fill_null(0).to_numpy()
    if sizes.any():
        subject = f"the caption of {format_location(entries[sizes.argmax()])[:300]!r}"
        limits.check_size(subject, sizes.max(), limits.MAX_CAPTION_BYTES)
    has_text = np.zeros(len(names), dtype=bool)
    has_text[entries[sizes > 0]] = True
    incomplete = {
        entry: BadSample(format_location(entry), "no caption" if has_image[entry] else "no image")
        for entry in np.flatnonzero(has_image != has_text).tolist()
    }
    is_usable = (sizes > 0) & has_image[entries]
    return reuse_if_equal(block.texts[0], texts.filter(is_usable)), entries[is_usable], incomplete


def reuse_if_equal(original: pa.Array, cleaned: pa.Array) -> pa.Array:
    """Return `original` if it equals `cleaned`: retaining copies fragments Arrow's memory pool."""
    return original if cleaned.equals(original) else cleaned


def _flatten_texts(columns: list[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Return all texts in entry order, and the entry index of each."""
    texts, entries = [], []
    for column in columns:
        is_list = pa.types.is_list(column.type)
        texts.append(pc.utf8_trim_whitespace(column.flatten() if is_list else column))
        entries.append(column.value_parent_indices() if is_list else np.arange(len(column)))
    order = np.argsort(np.concatenate(entries), kind="stable")
    return pa.concat_arrays(texts).take(order), np.concatenate(entries)[order]


def _hash_values(column: pa.ChunkedArray) -> np.ndarray:
    """Return 64-bit hashes. Deduplicating them takes 1/3 of the memory of `dictionary_encode`."""
    values = (value for chunk in column.chunks for value in chunk.to_numpy(False).tolist())
    return np.fromiter(map(hash, values), np.int64, len(column))


def _assign_ids(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number distinct keys by first occurrence. Return (first index of each id, id of each key)."""
    order = keys.argsort().astype(np.int32)
    keys = keys[order]
    is_group_start = np.ones(len(keys), dtype=bool)
    is_group_start[1:] = keys[1:] != keys[:-1]
    del keys
    first_indices = np.minimum.reduceat(order, np.flatnonzero(is_group_start))  # in key order
    is_first = np.zeros(len(order), dtype=bool)
    is_first[first_indices] = True
    group_ids = np.cumsum(is_first, dtype=np.int32)[first_indices] - 1
    ids = np.empty_like(order)
    ids[order] = group_ids[np.cumsum(is_group_start, dtype=np.int32) - 1]
    return np.flatnonzero(is_first).astype(np.int32), ids
