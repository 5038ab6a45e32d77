"""Measure, on a CPU, how fast the host can feed a GPU: its loader, and its other work in a step.

The images are generated JPEGs of 640 x 480. The model has ViT-B/32's depth and input size at a
small width, so it has as many tensors, and almost no arithmetic.
"""

import json
import logging
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import benchmark_common as common
import open_clip
import torch
from benchmark_gpu import write_pair
from open_clip_train.data import CsvDataset

from clipld.config.parsing import build_config
from clipld.config.schema import TrainConfig
from clipld.data.batch_crop import BatchCrop
from clipld.data.worker_pool import start_worker_pool
from clipld.losses.base import LossOutput
from clipld.reporting.event_log import EventLog
from clipld.run.builder import TrainerBuilder
from clipld.run.directory import RunDirectory
from clipld.run.plan import plan_run
from clipld.runtime.device import select_hardware
from clipld.runtime.distributed import Ranks
from clipld.training.executors.static_step import StaticStep

IMAGE_COUNT, ROUND_COUNT = 1024, 5
NARROW_ARCHITECTURE = {
    "embed_dim": 8,
    "vision_cfg": {"patch_size": 32, "width": 8, "head_width": 8, "layers": 12},
    "text_cfg": {"width": 4, "heads": 1, "layers": 12},
}


class _DeferredCrop(BatchCrop):
    def crop_images(self, images: torch.Tensor, *_: Any) -> torch.Tensor:
        return images  # the GPU crops them


@contextmanager
def open_trainer(model: Any, table: Any, workers: int = 0, **flags: Any) -> Iterator[Any]:
    flags |= {"model": model, "from_scratch": True, "train_data": table, "val_fraction": 0}
    config = build_config(TrainConfig, flags | {"max_steps": 10**6})
    plan = plan_run(config, hardware := select_hardware("cpu", "fp32", workers), Ranks())
    with (
        tempfile.TemporaryDirectory() as directory,
        start_worker_pool(hardware, Ranks(), plan.data.skip_log) as pool,
        hardware.enable_optimizations(),  # reuses freed batches, as CUDA does with pinned memory
    ):
        builder = TrainerBuilder(plan)
        builder.callbacks.append(EventLog(Path(directory, "events.jsonl")))
        yield builder.build_trainer(RunDirectory(Path(directory)), pool)


def measure_rate(load_epoch: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    load_epoch()
    return IMAGE_COUNT / (time.perf_counter() - start_time)


def iter_packed_batches(trainer: Any, crops_on_host: bool) -> Iterator[Any]:
    loader, text = trainer.loader, trainer.train_step.executor.model.towers["text"].encode
    if not crops_on_host:
        crop = loader.crop
        loader = replace(
            loader, crop=_DeferredCrop(crop.transform, crop.size, crop.scale, crop.ratio)
        )
    for batch in loader.iter_batches(range(10**6)):
        yield text.prepare_inputs(batch.buffered[0].tokens)


def compare_loaders(model: Path, table: Path) -> None:
    """Alternate the two libraries, on one core."""
    transform, tokenizer = open_clip.image_transform(224, True), open_clip.get_tokenizer("ViT-B-32")
    dataset = CsvDataset(table, transform, "filepath", "title", "\t", tokenizer)
    with open_trainer(model, table, batch_size=32, image_cache="off") as trainer:
        batches = iter_packed_batches(trainer, crops_on_host=True)
        loaders: dict[str, Callable[[], Any]] = {
            "open_clip": lambda: deque(torch.utils.data.DataLoader(dataset, 32), 0),
            "clipld": lambda: deque(islice(batches, IMAGE_COUNT // 32), 0),
        }
        rounds = [list(map(measure_rate, loaders.values())) for _ in range(ROUND_COUNT)]
    for name, rates in zip(loaders, zip(*rounds, strict=True), strict=True):
        print(f"| {name}, uncached, 1 core | {statistics.median(rates):,.0f} samples/s |")


def measure_cached_loader(model: Path, table: Path, batch_size: int, crops_on_host: bool) -> None:
    with open_trainer(model, table, workers=1, batch_size=batch_size) as trainer:
        batches = iter_packed_batches(trainer, crops_on_host)
        rates = [
            measure_rate(lambda: deque(islice(batches, IMAGE_COUNT // batch_size), 0))
            for _ in range(20)
        ]
    label = f"cached, batch size {batch_size}, cropping left to the GPU"
    label = f"cached, batch size {batch_size}, cropped on the CPU" if crops_on_host else label
    print(f"| {label} | {statistics.median(rates[3:]):,.0f} samples/s |")


def measure_host_work(model: Path, table: Path) -> None:
    """Run the training loop without the parts that CUDA graphs replay, and without images."""
    with open_trainer(model, table, batch_size=32) as trainer:
        batches = list(islice(trainer.loader.iter_batches(range(32)), 32))
        step, times = trainer.train_step, []
        static = StaticStep(step.executor)
        output = step.executor.run_forward_backward(batches[0], 32, 1.0)
        gradients = [(p, p.grad) for p in step.executor.model.parameters()]
        for batch in batches:
            batch.buffered[0] = batch.buffered[0]._replace(images=torch.empty(32, 0))

        def replay_passes(batch: Any, max_size: int, loss_scale: float) -> LossOutput:
            times.append(time.perf_counter())
            static.load_inputs(batch, loss_scale)
            for parameter, gradient in gradients:
                parameter.grad = gradient
            return output

        squared_norms = step.guard._compute_squared_norms(torch.device("cpu"), 1)

        def replay_norms(*_: Any) -> Any:  # with CudaGraphGuard's check that they are unchanged
            assert [id(g) for _, g in gradients] == [id(p.grad) for p, _ in gradients]
            return squared_norms

        step.executor.run_forward_backward = replay_passes
        step.guard._compute_squared_norms, step.guard._step_optimizer = replay_norms, lambda _: None
        for number, batch in enumerate(10 * batches):
            lr_factor = trainer.schedule.apply(number)
            report = step.run_step(batch)
            trainer._emit_step_event(report, lr_factor, 0.0)
            trainer.monitor.observe_step(report)
    milliseconds = 1000 * statistics.median(map(float.__sub__, times[1:], times))
    print(f"| a step's host work outside the graphs, batch size 32 | {milliseconds:.2f} ms |")


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns about the random weights
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "open_clip_config.json").write_text(
            json.dumps({"model_cfg": NARROW_ARCHITECTURE})
        )
        table = common.write_table(
            scratch / "images.tsv", map(partial(write_pair, scratch), range(IMAGE_COUNT))
        )
        print("| Case | Result |\n|---|---|")
        compare_loaders(scratch, table)
        for batch_size, crops_on_host in ((32, False), (256, False), (256, True)):
            measure_cached_loader(scratch, table, batch_size, crops_on_host)
        measure_host_work(scratch, table)


if __name__ == "__main__":
    main()
