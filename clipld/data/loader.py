"""Loads each step's microbatches on each rank. They depend only on the seed and the step."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from clipld.data.collation import Collator, LoadResult, Microbatch
from clipld.data.index import DatasetIndex, Sample
from clipld.data.sampler import ClassPrompts, ClassSampler, Sampler
from clipld.data.stream import Stream, StreamReader
from clipld.data.worker_pool import LoadTask, WorkerPool
from clipld.errors import InputError


class BatchShape(NamedTuple):
    microbatch_size: int  # --batch-size
    microbatch_count: int  # --accum-freq
    world_size: int

    @property
    def global_size(self) -> int:
        return self.microbatch_size * self.microbatch_count * self.world_size

    def count_microbatches(self, max_size: int) -> int:
        """Return the number of microbatches per rank if each is split to at most `max_size`."""
        return self.microbatch_count * -(-self.microbatch_size // max_size)


@dataclass(frozen=True)
class Batch:
    """One rank's samples for one step."""

    step: int
    shape: BatchShape
    classes: ClassPrompts
    buffered: list[Microbatch]
    load_unbuffered: Callable[[], Iterable[Microbatch]]

    def iter_microbatches(self, max_size: int) -> Iterator[tuple[Microbatch, ClassPrompts]]:
        """Yield at most `max_size` rows at a time, with a part of the classes, repeatably."""
        class_parts = iter(self.classes.split_evenly(self.shape.count_microbatches(max_size)))
        for microbatch in chain(self.buffered, self.load_unbuffered()):
            for start in range(0, len(microbatch.names), max_size):
                columns: list[Any] = [column[start : start + max_size] for column in microbatch]
                yield Microbatch(*columns), next(class_parts)


@dataclass(frozen=True)
class BatchLoader:
    """Groups the microbatches of a subclass's `_make_tasks` into batches."""

    class_sampler: ClassSampler
    pool: WorkerPool
    shape: BatchShape
    buffered_count: int  # microbatches kept for a step's second pass; the rest are decoded again
    image_count: int
    seed: int
    prepare_texts: Callable[[], object] = field(default=lambda: None, kw_only=True)  # idempotent

    def iter_batches(self, steps: range) -> Generator[Batch]:
        self.prepare_texts()
        unbuffered = range(self.buffered_count, self.shape.microbatch_count)
        with closing(self._load_microbatches(steps, range(self.buffered_count))) as microbatches:
            for step in steps:
                buffered = list(islice(microbatches, self.buffered_count))
                classes = self.class_sampler.sample_classes(step)
                load = partial(self._load_microbatches, range(step, step + 1), unbuffered)
                yield Batch(step, self.shape, classes, buffered, load)

    def release_memory(self) -> bool:
        """Free any optional device memory, and return whether there was some."""
        return False

    def _load_microbatches(self, steps: range, positions: range) -> Generator[Microbatch]:
        tasks = self._make_tasks(steps, positions) if steps and positions else ()
        return self.pool.load_batches(tasks, self.image_count, is_shuffled=True)

    def _make_tasks(self, steps: range, positions: range) -> Iterator[LoadTask]:
        """Yield a task for each of this rank's microbatches at `positions` in `steps`."""
        raise NotImplementedError


@dataclass(frozen=True)
class IndexedLoader(BatchLoader):
    """A row's crop and caption depend on the seed and epoch, but not on the worker or rank."""

    index: DatasetIndex
    sampler: Sampler

    def _get_pass_number(self, step: int) -> int:
        """Return what, with the row, seeds a sample. An upsampled row recurs within an epoch."""
        is_upsampled = self.index.row_weights is not None
        return step if is_upsampled else step // (len(self.index) // self.shape.global_size)

    def _iter_rows(self, steps: range, positions: range) -> Iterator[tuple[int, np.ndarray]]:
        for step in steps:
            rows = self.sampler.get_row_indices(step)
            rows = rows.reshape(self.shape.world_size, self.shape.microbatch_count, -1)
            yield from ((step, rows[self.pool.ranks.rank, position]) for position in positions)


@dataclass(frozen=True)
class SampleLoader(IndexedLoader):
    """Workers decode and transform each sample, so any augmentation is possible."""

    get_collator: Callable[[], Collator]  # called lazily, since it may encode every image

    def _make_tasks(self, steps: range, positions: range) -> Iterator[LoadTask]:
        index, collator = self.index, self.get_collator()

        def load_rows(step: int, rows: np.ndarray) -> LoadResult:
            epoch = self._get_pass_number(step)
            samples = ((index[r], np.random.default_rng([self.seed, epoch, r, 1])) for r in rows)
            return collator.collate_samples(step, samples, partial(_draw_sample, index))

        return (partial(load_rows, step, rows) for step, rows in self._iter_rows(steps, positions))


@dataclass(frozen=True)
class StreamLoader(BatchLoader):
    """Worker w of W reads the microbatches numbered w, w + W, ... with its own `StreamReader`."""

    stream: Stream
    collator: Collator

    def _make_tasks(self, steps: range, positions: range) -> Iterator[LoadTask]:
        numbers = range(steps.start * len(positions), steps.stop * len(positions))
        count = max(1, len(self.pool.workers))
        readers = [self._read_microbatches(numbers, i, count) for i in range(count)]
        return (partial(next, readers[number % count]) for number in numbers)

    def _read_microbatches(
        self, numbers: range, worker_index: int, worker_count: int
    ) -> Iterator[LoadResult]:
        (size, per_step, world_size), rank = self.shape, self.pool.ranks.rank
        per_epoch = per_step * (len(self.stream) // self.shape.global_size)
        position = rank * worker_count + worker_index, world_size * worker_count
        try:
            for epoch in range(numbers.start // per_epoch, -(-numbers.stop // per_epoch)):
                seed = [self.seed, epoch]
                reader = StreamReader(self.stream, *position, seed, self.pool.stop_event)
                recent: deque[Sample] = deque(maxlen=max(64, size))  # replacements for bad images
                for number in range(epoch * per_epoch, min((epoch + 1) * per_epoch, numbers.stop)):
                    if number % worker_count != worker_index:
                        continue
                    recent.extend(samples := [reader.read_sample() for _ in range(size)])
                    bad_samples, read_count = reader.pop_skip_counts()
                    if number in numbers:  # a resumed run rereads, but does not decode, the rest
                        rng = np.random.default_rng([self.seed, number, rank, 3])
                        pairs, draw = ((s, rng) for s in samples), partial(_draw_sample, recent)
                        result = self.collator.collate_samples(number // per_step, pairs, draw)
                        yield LoadResult(*result[:3], bad_samples, read_count)
        except InputError as error:
            yield LoadResult(None, [], str(error))


def _draw_sample(samples: DatasetIndex | deque[Sample], rng: np.random.Generator) -> Sample:
    return samples[int(rng.integers(len(samples)))]
