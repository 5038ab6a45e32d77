"""Finds copies of scored images among a stream's first samples."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from clipld.data import stream
from clipld.data.duplicates import CopyFinder
from clipld.data.image_records import EMBEDDED_SCHEMA, make_embedded_record
from clipld.data.index import DatasetIndex
from clipld.data.indexing import Entry, index_blocks, make_blocks
from clipld.data.readers.shard_samples import ShardSample
from clipld.data.skipped import SkipLog
from clipld.errors import InputError


def find_copy_keys(validation: list[Entry], train: list[Entry]) -> list[int]:
    """Return the content hashes of the images in `train` that are copies of `validation`'s."""
    if not (validation and train):
        return []
    index = _index_entries(validation + train)
    count = len({record["key"] for record, _ in validation})  # ids follow the order of entries
    groups = CopyFinder(index).find_groups(np.arange(count))
    return sorted(index.images.get_value(i, "key") for g in groups for i in g if i >= count)


def read_first_images(source: stream.Stream) -> DatasetIndex:
    """Read the first training images into memory: the stream's preview has only their hashes."""
    entries, byte_count = list[Entry](), 0
    with suppress(InputError):  # training reports an unreadable shard, if it reaches that one
        samples, _ = source.shards.open_shards(range(len(source.shards)))
        for sample in islice(samples, stream.PREVIEW_SAMPLE_COUNT):
            if isinstance(sample, ShardSample):
                record = make_embedded_record(sample.name, sample.image)
                if record["key"] not in source.validation_keys:
                    entries.append((record, sample.captions or sample.labels))
                if (byte_count := byte_count + len(sample.image)) > stream.PREVIEW_BYTES:
                    break
    return _index_entries([entry for entry in entries if entry[1]])


def _index_entries(entries: list[Entry]) -> DatasetIndex:
    return index_blocks(make_blocks(entries, EMBEDDED_SCHEMA), Path(), (), SkipLog(1))
