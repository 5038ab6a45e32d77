"""Streaming: sequential reading of shards, without an index."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from clipld.config.schema import DEFAULT_PROMPTS, SourceConfig
from clipld.data import limits
from clipld.data.discovery import Source
from clipld.data.image_records import EMBEDDED_SCHEMA, hash_content, make_embedded_record
from clipld.data.index import DatasetIndex, Sample, apply_prompts, compute_class_id
from clipld.data.indexing import Entry, index_blocks, make_blocks
from clipld.data.readers.shard_samples import ShardSample
from clipld.data.readers.shards import ShardList
from clipld.data.skipped import BadSample, SkipLog
from clipld.data.sources import check_distinct_samples, report_source
from clipld.data.stream_texts import make_sample_converters
from clipld.errors import InputError

PREVIEW_SAMPLE_COUNT, PREVIEW_BYTES = 20_000, 1 * limits.GB
SHUFFLE_BUFFER_SAMPLES, SHUFFLE_BUFFER_BYTES = 2_000, 128 * limits.MB
MAX_MEAN_REPEATS = 100  # of a shard in one pass; shards with lower weights skip some passes


@dataclass(frozen=True)
class Stream:
    shards: ShardList
    preview: DatasetIndex  # the training samples read by `open_stream`, without image bytes
    validation_keys: frozenset[int]  # content hashes of the validation images
    length: int  # samples per epoch
    is_fully_previewed: bool  # `open_stream` reached the end of the shards
    previewed_count: int  # including unusable and lost samples
    shard_weights: np.ndarray | None = None  # relative frequencies, if they are unequal

    def __len__(self) -> int:
        return self.length

    @property
    def total_count(self) -> int | None:
        """The number of samples that the shards should hold, if it is known."""
        return self.previewed_count if self.is_fully_previewed else None

    def draw_shard_order(self, rng: np.random.Generator) -> np.ndarray:
        """Return the shard indices of one pass, each repeated in proportion to its weight."""
        if (weights := self.shard_weights) is None:
            return rng.permutation(len(self.shards))
        repeats = weights / max(weights.min(), weights.mean() / MAX_MEAN_REPEATS)
        counts = (repeats + rng.random(len(weights))).astype(int)  # rounded at random
        return rng.permutation(np.arange(len(weights)).repeat(counts))


def open_stream(
    sources: Sequence[Source],
    config: SourceConfig,
    length: int | None,
    val_fraction: float,
    skips: SkipLog,
    find_copy_keys: Callable[[list[Entry], list[Entry]], Collection[int]] = lambda val, train: (),
) -> tuple[Stream, DatasetIndex | None]:
    """Check the first samples. Return the stream, and `val_fraction` of them for validation."""
    files = [file for source in sources for file in source.files]
    for source in sources:
        report_source(source, skips)
    # Shuffle with a fixed seed, because shards are often sorted by class or date.
    order, shards = np.random.default_rng(0).permutation(len(files)), ShardList(files, config)
    samples, is_labelled = shards.open_shards(order.tolist())
    if is_labelled or len(sources) > 1:
        shards = ShardList(files, config, make_sample_converters(sources, config, skips))
        samples, is_labelled = shards.open_shards(order.tolist())
    max_count = PREVIEW_SAMPLE_COUNT if val_fraction or not length else 200
    train, val, bad_samples = [], [], []
    read_count, byte_count, is_complete = 0, 0, True
    for sample in samples:
        read_count += 1
        if isinstance(sample := _require_text(sample, is_labelled), BadSample):
            bad_samples.append(sample)
        else:
            texts = sample.get_texts(is_labelled)
            record = make_embedded_record(sample.name, sample.image)
            if record["key"] < val_fraction * 2**63:  # by content, so duplicates share a split
                val.append((record, texts))
            else:
                train.append((record, texts))
            byte_count += len(sample.image) + sum(map(len, texts))
        if read_count >= max_count or byte_count > PREVIEW_BYTES:
            is_complete = False
            break
    skips.record_failures(bad_samples, len(bad_samples), read_count, read_count)
    read_count += sum(sample.sample_count - 1 for sample in bad_samples)
    skips.check_truncations(bad_samples, read_count if is_complete else None)

    copy_keys = set(find_copy_keys(val, train))  # resized and re-encoded copies are held out too
    val += [entry for entry in train if entry[0]["key"] in copy_keys]
    train = [(r | {"data": None}, texts) for r, texts in train if r["key"] not in copy_keys]
    prompts = (config.prompt or DEFAULT_PROMPTS) if is_labelled else ()
    validation = index_blocks(make_blocks(val, EMBEDDED_SCHEMA), Path(), prompts, skips)
    if min(len(validation.images), len(validation.texts)) < 2:
        train, val = train + val, []
    preview = index_blocks(make_blocks(train, EMBEDDED_SCHEMA), Path(), prompts, skips)
    if is_complete:
        check_distinct_samples(preview)
    validation_keys = frozenset(record["key"] for record, _ in val)
    weights = np.array([source.weight for source in sources for _ in source.files])
    fields = preview, validation_keys, length or len(train), is_complete, read_count
    stream = Stream(shards, *fields, weights if np.ptp(weights) else None)
    return stream, validation if val else None


def _require_text(sample: ShardSample | BadSample, is_labelled: bool) -> ShardSample | BadSample:
    is_valid = isinstance(sample, BadSample) or sample.get_texts(is_labelled)
    return sample if is_valid else BadSample(sample.name, "no caption")


class StreamReader:
    """One thread's endless, shuffled partition of a stream. `reader_count` spans all ranks."""

    def __init__(
        self,
        stream: Stream,
        reader_index: int,
        reader_count: int,
        seed: list[int],
        stop_event: threading.Event | None = None,
    ):
        self._stream, self._stop_event = stream, stop_event or threading.Event()
        self._rng = np.random.default_rng([*seed, reader_index, 2])
        self._samples = self._cycle_shards(reader_index, reader_count, seed)
        self._buffer: list[tuple[Sample, int]] = []  # each sample with its size in bytes
        self._bad_samples: list[BadSample] = []
        self._buffer_bytes, self._scanned_count, self._is_draining = 0, 0, False

    def pop_skip_counts(self) -> tuple[list[BadSample], int]:
        """Return the bad samples, and the number of samples scanned, since the previous call."""
        result = self._bad_samples, self._scanned_count
        self._bad_samples, self._scanned_count = [], 0
        return result

    def read_sample(self) -> Sample:
        # Drain the buffer after each pass, so that no sample repeats before all have been read.
        self._is_draining = self._is_draining and bool(self._buffer)
        while not self._is_draining and (
            len(self._buffer) < SHUFFLE_BUFFER_SAMPLES and self._buffer_bytes < SHUFFLE_BUFFER_BYTES
        ):
            if (item := next(self._samples)) is None:
                self._is_draining = bool(self._buffer)
            else:
                self._buffer.append(item)
                self._buffer_bytes += item[1]
        sample, size = self._buffer.pop(self._rng.integers(len(self._buffer)))
        self._buffer_bytes -= size
        return sample

    def _cycle_shards(
        self, reader_index: int, reader_count: int, seed: list[int]
    ) -> Iterator[tuple[Sample, int] | None]:
        """Yield the samples of successive passes over the shards, and None after each pass."""
        shards, sample_count = self._stream.shards, 0
        split_by_sample = len(shards) < reader_count  # then every reader reads every shard
        for pass_index in count():
            order = self._stream.draw_shard_order(np.random.default_rng([*seed, pass_index]))
            previous_count = sample_count
            for index in order if split_by_sample else order[reader_index::reader_count]:
                for item in self._read_training_samples(int(index)):
                    if not split_by_sample or sample_count % reader_count == reader_index:
                        yield item
                    sample_count += 1
            if sample_count == previous_count:
                if split_by_sample:
                    raise InputError(
                        f"--train-data has no usable training sample. Check {shards.names[0]}."
                    )
                split_by_sample = True  # this reader's own shards were empty
            yield None

    def _read_training_samples(self, shard_index: int) -> Iterator[tuple[Sample, int]]:
        prompts = self._stream.preview.prompts
        for sample in self._stream.shards.read_shard(shard_index, self._stop_event):
            self._scanned_count += 1
            if isinstance(sample := _require_text(sample, bool(prompts)), BadSample):
                if sample.source_count and self._stream.total_count:
                    sample = sample._replace(source_count=self._stream.total_count)
                self._bad_samples.append(sample)
            elif (key := hash_content(sample.image)) not in self._stream.validation_keys:
                texts = sample.get_texts(bool(prompts))
                captions = [caption for text in texts for caption in apply_prompts(text, prompts)]
                class_id = compute_class_id(texts[0]) if prompts else None
                size = len(sample.image) + sum(map(len, captions))
                yield Sample(sample.name, sample.image, captions, key, class_id), size
