"""The decoding threads. They start once per run, and share the dataset index.

Pillow releases the GIL while it decodes and resizes. Unlike worker processes, threads need no
`__main__` guard, copy no data, and cannot be killed by a signal to the process group.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from PIL import Image

from clipld.data.collation import LoadResult
from clipld.data.skipped import BadSample, SkipLog
from clipld.data.stream import PREVIEW_SAMPLE_COUNT
from clipld.errors import InputError
from clipld.runtime.device import Hardware, set_current_device
from clipld.runtime.distributed import Ranks

type LoadTask = Callable[[], LoadResult]

PREFETCH_PER_WORKER = 2


@dataclass(frozen=True)
class WorkerPool:
    workers: list[ThreadPoolExecutor]  # of one thread each; with none, the caller decodes
    pin_memory: bool
    ranks: Ranks
    skip_log: SkipLog
    stop_event: threading.Event = field(default_factory=threading.Event)  # cancels remote reads

    def load_batches(
        self, tasks: Iterable[LoadTask], image_count: int, is_shuffled: bool
    ) -> Generator[Any]:
        """Yield the tasks' batches in order, and record every rank's bad samples."""
        failure_count = read_count = stream_failure_count = stream_read_count = 0
        record_failures, world_size = self.skip_log.record_failures, self.ranks.world_size
        truncations: set[BadSample] = set()
        with closing(self._run_tasks(tasks)) as results:
            for result in results:
                read_count += len(result.batch.images) * world_size if result.batch else 0
                stream_read_count += result.stream_read_count
                has_failures = result.bad_samples or result.error or result.stream_bad_samples
                reports = []
                if self.ranks.all_reduce_max(bool(has_failures)):
                    report = result._replace(batch=None, stream_read_count=stream_read_count)
                    reports = self.ranks.all_gather_object(report)
                # A stream's first samples come from few shards, so they are not representative.
                min_read_count = min(image_count, PREVIEW_SAMPLE_COUNT)
                streamed = max(sum(r.stream_read_count for r in reports), min_read_count)
                for _, bad_samples, error, stream_bad_samples, _ in reports:
                    stream_failure_count += len(stream_bad_samples)
                    record_failures(stream_bad_samples, stream_failure_count, streamed, image_count)
                    truncations.update(s for s in stream_bad_samples if s.source_count)
                    self.skip_log.check_truncations(truncations)
                    failure_count += len(bad_samples)
                    read_count += len(bad_samples)
                    # Only in shuffled order does the failure rate so far estimate the total.
                    denominator = read_count if is_shuffled else image_count
                    record_failures(bad_samples, failure_count, denominator, image_count)
                    if error:
                        raise InputError(error)
                yield result.batch

    def _run_tasks(self, tasks: Iterable[LoadTask]) -> Generator[LoadResult]:
        """Run task i on worker i % len(workers), so that a stream reader stays in one thread."""
        if not self.workers:
            yield from (task() for task in tasks)
        pending: deque[Future[LoadResult]] = deque()
        try:
            for worker, task in zip(cycle(self.workers), tasks):
                pending.append(worker.submit(task))
                if len(pending) > PREFETCH_PER_WORKER * len(self.workers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


@contextmanager
def start_worker_pool(hardware: Hardware, ranks: Ranks, skip_log: SkipLog) -> Iterator[WorkerPool]:
    workers = [
        ThreadPoolExecutor(1, "clipld-decode", set_current_device, (hardware.device,))
        for _ in range(hardware.workers)
    ]
    pool = WorkerPool(workers, hardware.device.type == "cuda", ranks, skip_log)
    try:
        # decode_image enforces its own pixel limit. catch_warnings is unsafe in the workers.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield pool
    finally:
        pool.stop_event.set()
        for worker in workers:
            worker.shutdown(wait=False, cancel_futures=True)
