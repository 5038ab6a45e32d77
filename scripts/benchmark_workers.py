"""Compare clipld's decoding threads with DataLoader processes that run the same collation."""

import argparse
import tempfile
import time
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from benchmark_gpu import write_pair

from clipld.data.collation import Collator, LoadResult
from clipld.data.image_source import FileDecoder
from clipld.data.index import Sample
from clipld.data.skipped import SkipLog
from clipld.data.transforms import build_transform
from clipld.data.worker_pool import start_worker_pool
from clipld.runtime.device import Hardware
from clipld.runtime.distributed import Ranks

BATCH_SIZE, IMAGE_COUNT, BATCHES_PER_WORKER = 32, 256, 20


@cache
def get_collator() -> Collator:
    transform = build_transform({"size": 224}, augment=True)
    return Collator(FileDecoder(transform, transform), open_clip.get_tokenizer("ViT-B-32"))


def load_batch(samples: list[Sample]) -> LoadResult:
    pairs = [(sample, np.random.default_rng(sample.image_id)) for sample in samples]
    return get_collator().collate_samples(0, pairs, lambda _: samples[0])


def time_batches(batches: Iterable[Any], worker_count: int) -> tuple[float, float]:
    """Return the seconds until the first batch, and the images per second after start-up."""
    start_time, skipped_count = time.perf_counter(), 2 * worker_count
    times = [time.perf_counter() for _ in batches]
    rate = BATCH_SIZE * (len(times) - skipped_count) / (times[-1] - times[skipped_count - 1])
    return times[0] - start_time, rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    print("| Workers | Kind | First batch | Images/s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        pairs = [write_pair(Path(scratch), number) for number in range(IMAGE_COUNT)]
        samples = [Sample("", file, [text], n, None) for n, (file, text) in enumerate(pairs)]
        get_collator()
        for count in parser.parse_args().workers:
            starts = np.arange(count * BATCHES_PER_WORKER) * BATCH_SIZE % IMAGE_COUNT
            batches: Any = [samples[start : start + BATCH_SIZE] for start in starts]
            hardware = Hardware(torch.device("cpu"), "fp32", count)
            with start_worker_pool(hardware, Ranks(), SkipLog(0)) as pool:
                tasks = (partial(load_batch, batch) for batch in batches)
                results = {"threads": time_batches(pool.load_batches(tasks, 0, True), count)}
            options: Any = {"collate_fn": load_batch, "multiprocessing_context": "forkserver"}
            loader = torch.utils.data.DataLoader(batches, None, num_workers=count, **options)
            results["processes"] = time_batches(loader, count)
            for kind, (seconds, rate) in results.items():
                print(f"| {count} | {kind} | {seconds:.1f} s | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
