"""Commands, models and tables that the CPU and GPU benchmarks share."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

PROGRAMS = [sys.executable, str(Path(__file__).with_name("benchmark_programs.py"))]
CLIPLD_TRAIN = [sys.executable, "-m", "clipld.train"]
OPEN_CLIP_TRAIN = [sys.executable, "-m", "open_clip_train.main", "--save-frequency", "0"]
OPEN_CLIP_TRAIN += ["--lr", "3e-5", "--wd", "0.1", "--opt-kwargs", "fused=True"]
OPEN_CLIP_TRAIN += ["--image-layer-decay", "0.8", "--text-layer-decay", "0.8"]


class ProcessResult(NamedTuple):
    output: str
    seconds: float
    peak_gb: float  # of host memory


def run_process(*command: Any) -> ProcessResult:
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{output.read()[-3000:]}")
        return ProcessResult(output.read(), seconds, usage.ru_maxrss * 1024 / 1e9)


def get_model_directory(scratch: Path, name: str, random_weights: bool) -> Path:
    if not (directory := scratch / name).exists():
        run_process(*PROGRAMS, "model", name, directory, *["--random-weights"] * random_weights)
    return directory


def get_transformers_directory(model_directory: Path) -> Path:
    if not (exported := model_directory.with_name(f"{model_directory.name}-hf")).exists():
        run_process(sys.executable, "-m", "clipld.export", model_directory, "--out", exported)
    return exported


def write_table(file: Path, pairs: Iterable[tuple[Any, str]]) -> Path:
    """Write (image, caption) pairs as TSV, the only table format that open_clip reads."""
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter="\t").writerows([("filepath", "title"), *pairs])
    return file
