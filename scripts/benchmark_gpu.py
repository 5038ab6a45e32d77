"""Compare clipld, open_clip and transformers on a GPU, with random weights and generated JPEGs.

For a throughput row, all variants start and compile at once. Each is suspended after its warmup,
and then runs alone for the measurement. Requires Linux, the `dev` extra and an idle machine.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import benchmark_common as common
import numpy as np
from PIL import Image

IMAGE_COUNT, RUN_EPOCHS = 10_000, 5
SETTLE_SECONDS, MEASURE_SECONDS = 3, 4  # the first interval drains the prefetched batches
ROWS = {
    "B32-32": ("ViT-B-32", 32),
    "B32-256": ("ViT-B-32", 256),
    "B16-128": ("ViT-B-16", 128),
    "SigLIP-128": ("SigLIP", 128),
    "L14-64": ("ViT-L-14", 64),
    "run": ("ViT-B-32", 32),
}
_COMPILE_STEP = "--torchcompile --torchcompile-strategy step"
VARIANTS = {
    "clipld": "",
    "clipld-graphs": "--cuda-graphs",
    "clipld-compiled": "--cuda-graphs --torchcompile",
    "open_clip": "",
    "open_clip-compiled": _COMPILE_STEP,
    "open_clip-graphs": f"{_COMPILE_STEP} --torchcompile-mode reduce-overhead",
    "transformers": "",
}
WORDS = (  # noqa: SIM905
    "a the two some red green white small large old dog cat man woman child car tree house road "
    "river field table is are with on in near under beside running sitting standing parked and"
).split()


def write_pair(directory: Path, number: int) -> tuple[Path, str]:
    """Write a 640 x 480 JPEG of about 100 KB, and return it with a caption of 6 to 18 words."""
    rng = np.random.default_rng(number)
    coarse, fine = (
        Image.fromarray(rng.integers(256, size=(3 * n, 4 * n, 3), dtype=np.uint8)).resize(
            (640, 480)
        )
        for n in (4, 64)
    )
    Image.blend(coarse, fine, 0.25).save(file := directory / f"{number}.jpg", quality=90)
    return file, " ".join(rng.choice(WORDS, rng.integers(6, 19)))


def build_command(scratch: Path, row: str, variant: str) -> list[str]:
    (model, batch_size), library = ROWS[row], variant.partition("-")[0]
    directory, name, is_run = scratch / model, f"{row}-{variant}", row == "run"
    # A peer's throughput is measured within one long epoch, so its workers never restart.
    table = scratch / ("images.tsv" if is_run or library == "clipld" else "repeated.tsv")
    flags: list[Any] = ["--batch-size", batch_size, "--epochs", RUN_EPOCHS if is_run else 1000]
    flags += VARIANTS[variant].split() + ["--siglip"] * (model == "SigLIP")
    if library != "clipld":
        flags += ["--device", "cuda", "--precision", "amp_bf16", "--warmup", 100]
        flags += ["--workers", len(os.sched_getaffinity(0)) - 1]
    inputs = ["--model", f"local-dir:{directory}", "--train-data", table]
    inputs += ["--logs", scratch / "logs", "--name", name]
    if library == "clipld":
        command = [*common.CLIPLD_TRAIN, *inputs, "--val-fraction", 0]
    elif library == "open_clip":
        command = [*common.OPEN_CLIP_TRAIN, *inputs, "--log-every-n-steps", 10]
    else:
        exported, output = common.get_transformers_directory(directory), scratch / "logs" / name
        command = [*common.PROGRAMS, "transformers", exported, table, "--out", output]
    return list(map(str, command + flags))


class TrainingProcess:
    def __init__(self, scratch: Path, row: str, variant: str):
        self.batch_size, self.log = ROWS[row][1], scratch / f"{row}-{variant}.log"
        self.events = scratch / "logs" / f"{row}-{variant}" / "events.jsonl"
        is_cached = variant.startswith("clipld")  # the warmup fills the cache
        self.warmup_samples = 2 * IMAGE_COUNT if is_cached else 20 * self.batch_size
        with self.log.open("w") as log:
            command = build_command(scratch, row, variant)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def count_samples(self) -> int:
        if self.events.exists():
            return self.batch_size * self.events.read_bytes().count(b'"event": "step"')
        return max(map(int, re.findall(r"\[ *(\d+)/\d+ ", self.log.read_text())), default=0)

    def wait_for_samples(self, minimum: int, interval: float) -> tuple[int, float]:
        while (count := self.count_samples()) < minimum:
            if self.process.poll() is not None:
                raise ChildProcessError(self.log.read_text()[-2000:])
            time.sleep(interval)
        return count, time.perf_counter()

    def warm_up(self) -> None:
        with suppress(ChildProcessError):  # measure_throughput reports it
            self.wait_for_samples(self.warmup_samples, interval=0.2)
        self.send_signal(signal.SIGSTOP)

    def measure_throughput(self) -> float:
        self.send_signal(signal.SIGCONT)
        points = []
        for seconds in (SETTLE_SECONDS, MEASURE_SECONDS):
            time.sleep(seconds)
            points.append(self.wait_for_samples(self.count_samples() + 1, interval=0.003))
        self.send_signal(signal.SIGKILL)
        return (points[1][0] - points[0][0]) / (points[1][1] - points[0][1])


def measure_row(scratch: Path, row: str, variants: list[str]) -> dict[str, float]:
    """Return samples per second by variant. For "run", that includes start-up and saving."""
    if row == "run":
        commands = {variant: build_command(scratch, row, variant) for variant in variants}
        sample_count = RUN_EPOCHS * IMAGE_COUNT
        return {v: sample_count / common.run_process(*c).seconds for v, c in commands.items()}
    rates = {}
    with ExitStack() as stack, ThreadPoolExecutor(len(variants)) as pool:
        processes = {variant: TrainingProcess(scratch, row, variant) for variant in variants}
        for process in processes.values():
            stack.callback(process.send_signal, signal.SIGKILL)
        list(pool.map(TrainingProcess.warm_up, processes.values()))
        for variant, process in processes.items():
            try:
                rates[variant] = process.measure_throughput()
            except ChildProcessError as error:
                print(f"{row}: {variant} failed:\n{error}", file=sys.stderr)
    return rates


def prepare_inputs(scratch: Path, rows: list[str], variants: list[str]) -> None:
    def write_model(name: str) -> None:
        directory = common.get_model_directory(scratch, name, random_weights=True)
        if "transformers" in variants and name != "SigLIP":
            common.get_transformers_directory(directory)

    with ThreadPoolExecutor() as pool:
        models = pool.map(write_model, {ROWS[row][0] for row in rows})
        pairs = list(pool.map(partial(write_pair, scratch), range(IMAGE_COUNT)))
        list(models)
    common.write_table(scratch / "images.tsv", pairs)
    common.write_table(scratch / "repeated.tsv", 20 * pairs)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        prepare_inputs(scratch := Path(name), args.rows, args.variants)
        print("| Samples/s |", " | ".join(args.variants), "| clipld / fastest peer |")
        print("|---" * (len(args.variants) + 2) + "|")
        for row in args.rows:
            is_siglip = ROWS[row][0] == "SigLIP"  # the transformers loop is for CLIPModel
            variants = [v for v in args.variants if not (is_siglip and v == "transformers")]
            rates = measure_row(scratch, row, variants)
            cells = [f"{rates[v]:,.0f}" if v in rates else "" for v in args.variants]
            peer = max((rate for v, rate in rates.items() if "clipld" not in v), default=np.nan)
            print(
                f"| {row} |",
                " | ".join(cells),
                f"| {rates.get('clipld', np.nan) / peer:.2f}x |",
                flush=True,
            )
            shutil.rmtree(scratch / "logs", ignore_errors=True)


if __name__ == "__main__":
    main()
