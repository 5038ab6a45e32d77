"""Time clipld beside open_clip and transformers on real data, and print a Markdown table.

The variants alternate, each in its own process, with the same data, batch size and precision. Data
loading is included. Requires Linux, the `dev` extra and an idle machine. With --gpu as the first
argument, it runs benchmark_gpu.py, which needs no data.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import benchmark_common as common
import benchmark_gpu
import numpy as np
from benchmark_common import PROGRAMS, ProcessResult, run_process
from PIL import Image

from clipld.config.schema import SourceConfig
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset
from clipld.runtime.device import select_hardware

VARIANTS = ("clipld", "open_clip", "open_clip-compiled", "transformers")
OPEN_CLIP_VARIANTS = VARIANTS[:3]
SCORE_TOLERANCE = 0.5  # points below a peer's score that still count as reaching it


@dataclass(frozen=True)
class Row:
    kind: str  # Benchmark.time_<kind> measures it
    data: str = "captions"
    model: str = "ViT-B-32"
    batch_size: int = 64
    accum_freq: int = 1
    epochs: int = 1
    lock_flag: str = ""
    peer_steps: int = 0
    quick_steps: int | None = None  # None: the default of --quick
    variants: tuple[str, ...] = VARIANTS


ROWS = {
    "captions": Row("step"),
    "classes": Row("step", "classes"),
    "lock-text": Row("epochs", lock_flag="--lock-text", epochs=5),
    "lock-image": Row("epochs", lock_flag="--lock-image", epochs=5),
    "accumulation": Row("step", accum_freq=4, variants=OPEN_CLIP_VARIANTS),
    "ViT-B-16": Row("step", model="ViT-B-16", batch_size=16, variants=OPEN_CLIP_VARIANTS),
    "SigLIP": Row("step", model="SigLIP", batch_size=16, variants=OPEN_CLIP_VARIANTS),
    "timm-hf": Row("step", model="timm-hf", variants=OPEN_CLIP_VARIANTS),
    "loader": Row("loader", variants=VARIANTS[:2]),
    "evaluation": Row("evaluation", variants=VARIANTS[:2]),
    "score-150-captions": Row("run", batch_size=32, peer_steps=150),
    "score-150-classes": Row("run", "classes", batch_size=32, peer_steps=150),
    "score-50-captions": Row("run", batch_size=32, peer_steps=50, quick_steps=60),
    "score-50-classes": Row("run", "classes", batch_size=32, peer_steps=50, quick_steps=60),
}


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)
    peak_gb: float = 0
    scores: list[float] = field(default_factory=list)

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


def parse_last_json(result: ProcessResult) -> Any:
    return json.loads(re.findall(r"^\{.*\}$", result.output, re.MULTILINE)[-1])


class Benchmark:
    def __init__(self, args: argparse.Namespace, scratch: Path):
        self.args, self.scratch, self.run_directory = args, scratch, scratch / "run"
        self.hardware = hardware = select_hardware("auto", args.precision)
        self.hardware_flags = ["--device", hardware.device, "--precision", hardware.precision]
        self.hardware_flags += ["--workers", hardware.workers]
        self.seed = args.seed  # of the current round

    def time_step(self, row: Row, variant: str) -> Measurement:
        """Exclude the first steps, which compile, allocate, and consume prefetched batches."""
        warmup_steps = 2 + 2 * self.hardware.workers
        steps = warmup_steps + self.args.steps
        data = self._write_table(self._sample_pairs(row, steps * row.batch_size * row.accum_freq))
        if variant == "clipld" and row.data == "classes":  # the peers cannot read directories
            data = self.args.classes[0]
        result, seconds = self._train_model(row, variant, data, "--max-steps", steps)
        return Measurement(seconds[warmup_steps:], result.peak_gb)

    def time_epochs(self, row: Row, variant: str) -> Measurement:
        """Sum clipld's steps. A peer's steps are uniform, so its median excludes the slow first."""
        pairs = dict(self._sample_pairs(row, 8 * row.batch_size))
        table = self._write_table(list(pairs.items())[: 4 * row.batch_size])
        result, seconds = self._train_model(
            row, variant, table, "--no-augment", "--epochs", row.epochs
        )
        total = sum(seconds) if variant == "clipld" else statistics.median(seconds) * len(seconds)
        return Measurement([total], result.peak_gb)

    def time_run(self, row: Row, variant: str) -> Measurement:
        """Time from the command to the saved model, and score every variant in the same way."""
        data, validation = getattr(self.args, row.data)
        if variant != "clipld":
            data = self._write_table(self._sample_pairs(row, row.peer_steps * row.batch_size))
        length = ["--max-steps", row.quick_steps] if row.quick_steps else []
        result, _ = self._train_model(row, variant, data, "--quick", *length)
        model: list[Any] = [self.run_directory / "model"]
        if variant.startswith("open_clip"):
            checkpoint = self.run_directory / "checkpoints/epoch_1.pt"
            model = ["ViT-B-32-quickgelu", "--pretrained", checkpoint]
        score = parse_last_json(self._evaluate_model(validation, *model))["score"]
        return Measurement([result.seconds], result.peak_gb, [score])

    def time_loader(self, row: Row, variant: str) -> Measurement:
        table = self._write_table((photo, photo.stem) for photo in self._write_photos(row))
        result = run_process(*PROGRAMS, "load", variant, self._get_model(row), table)
        return Measurement(parse_last_json(result)["seconds"], result.peak_gb)

    def time_evaluation(self, row: Row, variant: str) -> Measurement:
        """Time the process. All images and captions are distinct, so none can be deduplicated."""
        pairs, directory = self._sample_pairs(row, 10_000), self.scratch / "copies"
        directory.mkdir(exist_ok=True)
        images = [
            shutil.copy(image, directory / f"{n}{Path(image).suffix}")
            for n, (image, _) in enumerate(pairs[:2000])
        ]
        words = sorted({word for _, caption in pairs for word in caption.lower().split()})
        prefixes = np.random.default_rng(0).choice(words, (len(pairs), 2))
        table = self._write_table(
            (images[n // 5], " ".join([*prefixes[n], text])) for n, (_, text) in enumerate(pairs)
        )
        if variant == "clipld":
            result = self._evaluate_model(table, self._get_model(row))
        else:
            result = self._run_program("evaluate", row, table)
        return Measurement([result.seconds], result.peak_gb)

    def compute_lower_bound(self, row: Row) -> tuple[float, float]:
        """Return the seconds of a step's matrix products at the peak FLOP/s, and that rate."""
        table = self._write_table(self._sample_pairs(row, row.batch_size))
        counts = parse_last_json(self._run_program("flops", row, table, *row.lock_flag.split()))
        flops = row.accum_freq * counts["total"] + (row.accum_freq - 1) * counts["forward"]
        return flops / counts["peak_rate"], counts["peak_rate"]

    def _train_model(
        self, row: Row, variant: str, data: Path, *clipld_flags: Any
    ) -> tuple[ProcessResult, list[float]]:
        """Also return the seconds of each step."""
        shutil.rmtree(output := self.run_directory, ignore_errors=True)
        flags = ["--batch-size", row.batch_size, "--seed", self.seed, *row.lock_flag.split()]
        flags += self.hardware_flags
        if variant != "clipld":
            flags += ["--epochs", row.epochs, "--warmup", max(1, row.peer_steps // 10)]
        if variant == "transformers":
            inputs = common.get_transformers_directory(self._get_model(row)), data
            result = run_process(
                *PROGRAMS, "transformers", *inputs, "--out", output / "model", *flags
            )
            return result, parse_last_json(result)["seconds"]
        flags += ["--model", f"local-dir:{self._get_model(row)}", "--train-data", data]
        flags += ["--accum-freq", row.accum_freq, "--logs", output.parent, "--name", output.name]
        flags += ["--torchcompile"] * variant.endswith("compiled")
        flags += ["--siglip"] * (row.model == "SigLIP")
        if variant == "clipld":
            result = run_process(*common.CLIPLD_TRAIN, "--val-fraction", 0, *flags, *clipld_flags)
            events = map(json.loads, (output / "events.jsonl").read_text().splitlines())
            return result, [event["seconds"] for event in events if event["event"] == "step"]
        result = run_process(*common.OPEN_CLIP_TRAIN, "--log-every-n-steps", 1, *flags)
        return result, list(map(float, re.findall(r"Batch \(t\): ([\d.]+)", result.output)))

    def _run_program(self, name: str, row: Row, *args: Any) -> ProcessResult:
        return run_process(*PROGRAMS, name, self._get_model(row), *args, *self.hardware_flags)

    def _evaluate_model(self, data: Path, *model: Any) -> ProcessResult:
        command = [sys.executable, "-m", "clipld.evaluate", "--json", "--val-data", data]
        return run_process(*command, "--model", *model, *self.hardware_flags)

    def _get_model(self, row: Row) -> Path:
        return common.get_model_directory(self.scratch, row.model, self.args.random_weights)

    def _sample_pairs(self, row: Row, count: int) -> list[tuple[str, str]]:
        """Return `count` (image, caption) pairs, from shuffled passes over the training set."""
        source = str(getattr(self.args, row.data)[0].absolute())
        index = read_dataset(source, f"--{row.data}", SourceConfig(), SkipLog(0))
        rng, pass_count = np.random.default_rng(self.seed), -(-count // len(index))
        rows = np.concatenate([rng.permutation(len(index)) for _ in range(pass_count)])[:count]
        return [(index[row].name, index[row].captions[0]) for row in rows.tolist()]

    def _write_photos(self, row: Row) -> Iterator[Path]:
        """Yield 12-megapixel JPEGs: an enlarged image, blended with a tiled one for detail."""
        images = [Image.open(name).convert("RGB") for name, _ in self._sample_pairs(row, 32)]
        for number, image in enumerate(images):
            if not (file := self.scratch / f"photo-{number}.jpg").exists():
                tile = np.asarray(images[number - 1].resize((250, 250)))
                detail = Image.fromarray(np.tile(tile, (12, 16, 1)))
                Image.blend(image.resize(detail.size), detail, 0.25).save(file, quality=92)
            yield file

    def _write_table(self, pairs: Iterable[tuple[Any, str]]) -> Path:
        return common.write_table(self.scratch / "rows.tsv", pairs)


def measure_row(
    benchmark: Benchmark, name: str, variants: list[str], seeds: range
) -> dict[str, Measurement]:
    row, totals = ROWS[name], defaultdict[str, Measurement](Measurement)
    for seed, variant in product(seeds, [v for v in row.variants if v in variants]):
        benchmark.seed = seed
        measurement, total = getattr(benchmark, f"time_{row.kind}")(row, variant), totals[variant]
        print(name, variant, measurement, file=sys.stderr, flush=True)
        total.seconds += measurement.seconds
        total.scores += measurement.scores
        total.peak_gb = max(total.peak_gb, measurement.peak_gb)
    return totals


def format_cell(measurements: dict[str, Measurement], library: str) -> str:
    """Describe the fastest variant of `library`."""
    if not (variants := [variant for variant in measurements if variant.startswith(library)]):
        return ""
    variant = min(variants, key=lambda variant: measurements[variant].median_seconds)
    fastest, baseline = measurements[variant], measurements["clipld"]
    cell = f"{fastest.median_seconds:.3g} s"
    if len(fastest.seconds) > 1:
        cell += f" ±{np.ptp(fastest.seconds) / 2 / fastest.median_seconds:.0%}"
    cell += f", {fastest.peak_gb:.1f} GB" + ", compiled" * variant.endswith("compiled")
    if fastest.scores:
        score = statistics.mean(fastest.scores)
        is_reached = round(score - statistics.mean(baseline.scores), 6) <= SCORE_TOLERANCE
        cell += f", score {score:.1f}" + ("" if is_reached else " (not reached)")
    ratio = fastest.median_seconds / baseline.median_seconds
    return cell if fastest is baseline else f"**{ratio:.2f}x**: {cell}"


def main() -> None:
    if sys.argv[1:2] == ["--gpu"]:
        return benchmark_gpu.main(sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("captions", "two tables"), ("classes", "two class directory trees")):
        parser.add_argument(f"--{name}", nargs=2, type=Path, metavar=("TRAIN", "VAL"), help=kind)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--peers", nargs="*", choices=VARIANTS[1:], default=VARIANTS[1:])
    parser.add_argument("--steps", type=int, default=4, help="timed steps per round")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each variant")
    parser.add_argument("--seed", type=int, default=0, help="of the first round; each adds 1")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "amp_bf16"])
    parser.add_argument("--random-weights", action="store_true", help="do not download ViT-B/32")
    args = parser.parse_args()
    for name in args.rows:
        if not getattr(args, ROWS[name].data):
            parser.error(f"the row {name} requires --{ROWS[name].data}")

    with tempfile.TemporaryDirectory() as scratch:
        benchmark, seeds = Benchmark(args, Path(scratch)), range(args.seed, args.seed + args.rounds)
        print(f"{benchmark.hardware.device}, {benchmark.hardware.precision}\n")
        print("| Row | clipld | open_clip | transformers | Lower bound |\n|---|---|---|---|---|")
        for name in args.rows:
            results = measure_row(benchmark, name, ["clipld", *args.peers], seeds)
            cells = [format_cell(results, lib) for lib in ("clipld", "open_clip", "transformers")]
            bound = ""
            if ROWS[name].kind == "step":
                seconds, rate = benchmark.compute_lower_bound(ROWS[name])
                bound = f"{seconds:.3g} s at {rate / 1e9:,.0f} GFLOP/s"
            print("|", " | ".join([name, *cells, bound]), "|", flush=True)


if __name__ == "__main__":
    main()
