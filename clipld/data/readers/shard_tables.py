"""Indexes shards: a table for each, with a row of an image record and its texts per sample."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path

import pyarrow as pa

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data import limits
from clipld.data.image_records import EMBEDDED_SCHEMA, ImageRecord, make_embedded_record
from clipld.data.indexing import TEXT_LIST_TYPE, RecordBlock
from clipld.data.readers.shard_cache import ShardCacheEntry
from clipld.data.readers.shards import KIND_SAMPLE_COUNT, ShardList, uses_labels
from clipld.data.skipped import BadSample, SkipLog
from clipld.data.split_names import SCORED_SPLITS

_SCHEMA = pa.schema([*EMBEDDED_SCHEMA, ("captions", TEXT_LIST_TYPE), ("labels", TEXT_LIST_TYPE)])


def read_shard_tables(
    files: list[str],
    split_by_file: Mapping[str, str],
    config: SourceConfig,
    skips: SkipLog,
    limit: int | None = None,
    cache_dir: Path | None = None,
) -> list[pa.Table]:
    """Return a table for each shard. Stop once `limit` images have been loaded into memory.

    The samples of a validation or test split without any text are counted, and are not unusable.
    """
    shards, loaded_count, loaded_bytes = ShardList(files, config), 0, 0

    def read_rows(index: int, bad: list[BadSample], ignored: Counter[str]) -> Iterator[ImageRecord]:
        nonlocal loaded_count, loaded_bytes
        remedy = "Use local, uncompressed shards, or stream shards alone with --train-num-samples."
        for sample in shards.read_shard(index, threading.Event(), ignored):
            if isinstance(sample, BadSample):
                bad.append(sample)
                continue
            if not sample.location:
                loaded_count, loaded_bytes = loaded_count + 1, loaded_bytes + len(sample.image)
                limits.check_size(
                    "in-memory data", loaded_bytes, limits.MAX_IN_MEMORY_BYTES, remedy
                )
            record = make_embedded_record(sample.name, sample.image, **sample.location)
            yield record | {"captions": sample.captions, "labels": sample.labels}
            if loaded_count == limit:
                break

    def read_table(index: int) -> pa.Table:
        """The table's metadata holds the bad samples, and the counts of the ignored members."""
        file, name = files[index], shards.names[index]
        entry = None if is_remote(file) else ShardCacheEntry(file, name, config, cache_dir)
        table = entry.load_table() if entry else None
        if table is not None and table.schema == _SCHEMA:
            return table
        bad, ignored = list[BadSample](), Counter[str]()
        rows = batched(() if loaded_count == limit else read_rows(index, bad, ignored), 10_000)
        batches = [pa.RecordBatch.from_pylist(list(batch), _SCHEMA) for batch in rows]
        table = pa.Table.from_batches(batches, _SCHEMA)
        table = table.replace_schema_metadata({"omitted": json.dumps([bad, ignored])})
        is_truncated = any(sample.source_count for sample in bad)  # its loss depends on the others
        if entry and len(table) and table["data"].null_count == len(table) and not is_truncated:
            entry.save_table(table)
        return table

    tables, bad_samples = list(map(read_table, range(len(files)))), list[BadSample]()
    splits = [split_by_file[file] if config.infer_layout else "" for file in files]
    usable_splits = {split for split, table in zip(splits, tables, strict=True) if len(table)}
    for split, table in zip(splits, tables, strict=True):
        bad, ignored = json.loads(table.schema.metadata[b"omitted"])
        if bad and split in SCORED_SPLITS and split not in usable_splits:
            skips.ignored_counts[f"{split} samples without a caption or label"] += len(bad)
        else:
            bad_samples += map(BadSample._make, bad)
        skips.ignored_counts.update(ignored)
    failure_count = sum(sample.sample_count for sample in bad_samples)
    read_count = failure_count + sum(map(len, tables))
    skips.record_failures(bad_samples, failure_count, read_count, read_count)
    return [table.replace_schema_metadata() for table in tables]


def convert_to_blocks(
    tables: list[pa.Table], config: SourceConfig
) -> tuple[Iterator[RecordBlock], bool]:
    """Return (blocks, is_labelled) for the tables of one source's shards."""
    table = pa.concat_tables(tables)
    first_rows = table[:KIND_SAMPLE_COUNT]
    captions, labels = (first_rows[name].to_pylist() for name in ("captions", "labels"))
    is_labelled = uses_labels(captions, labels, config)
    column = "labels" if is_labelled else "captions"
    return (
        RecordBlock(pa.table(batch.select(EMBEDDED_SCHEMA.names)), [batch[column]])
        for batch in table.to_batches()
    ), is_labelled
