"""Measure startup time and memory at scale, with one process per run. Requires Linux.

rows     CSV tables of up to 10 million rows
sources  200,000 samples in each other source format
batch    one step at batch size 57,344, with a tiny model
chunks   ViT-B/32 at batch size 32, and at 1,024 by gradient accumulation
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

TINY_ARCHITECTURE = {
    "embed_dim": 32,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "head_width": 32, "layers": 2},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
IMAGE_COUNT, DIRECTORY_COUNT = 1000, 100


def write_table(directory: Path, row_count: int) -> Path:
    """Write distinct paths and captions, about 105 bytes per row. Symlinks make the paths valid."""
    if not (directory / "images").exists():
        (directory / "images").mkdir()
        rng = np.random.default_rng(0)
        for index in range(IMAGE_COUNT):
            pixels = rng.integers(256, size=(40, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / f"images/photo_{index:04}.jpg")
        for index in range(DIRECTORY_COUNT):
            (directory / f"images/part{index:02}").symlink_to(".")
    table = directory / f"{row_count}.csv"
    with table.open("w") as file:
        file.write("filepath,title\n")
        for row in range(row_count):
            part, image = divmod(row, IMAGE_COUNT)
            outer, inner = divmod(part, DIRECTORY_COUNT)
            path = f"images/part{outer:02}/part{inner:02}/photo_{image:04}.jpg"
            file.write(
                f"{path},item {row} of a long catalogue seen from the front in plain light\n"
            )
    return table


def write_sources(directory: Path, count: int) -> Iterator[str]:
    """Write the same samples in each other format, and yield each name after writing it."""
    table = pyarrow.csv.read_csv(write_table(directory, count))
    rows = table.to_pylist()
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    yield "rows.jsonl"
    # Trailing bytes give each JPEG a distinct content hash.
    images = [(directory / row["filepath"]).read_bytes() + b"%d" % n for n, row in enumerate(rows)]
    pyarrow.parquet.write_table(
        table.set_column(0, "image", [images]), directory / "images.parquet"
    )
    yield "images.parquet"
    with tarfile.open(directory / "shard.tar", "w") as shard:
        for n, row in enumerate(rows):
            for suffix, content in (("jpg", images[n]), ("txt", row["title"].encode())):
                member = tarfile.TarInfo(f"{n}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    yield "shard.tar"
    files = [directory / f"tree/kind {n % DIRECTORY_COUNT}/{n}.jpg" for n in range(count)]
    for file, image in zip(files, images, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(image)
    yield (directory / "tree").rename(directory / "class-directories").name
    (directory / "class-directories").rename(directory / "tree")
    for file, row in zip(files, rows, strict=True):
        file.with_suffix(".txt").write_text(row["title"])
    yield (directory / "tree").rename(directory / "caption-files").name


def read_pss_gigabytes(pid: int) -> float:
    """Return the proportional set size of the process, or 0 if it has exited."""
    with suppress(OSError, IndexError):
        smaps = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(smaps.split("Pss:")[1].split()[0]) * 1024 / 1e9
    return 0.0


def measure_run(label: str, directory: Path, flags: str) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as logs:
        command = [sys.executable, "-m", "clipld.train", "--from-scratch", "--device", "cpu"]
        command += ["--logs", logs, "--name", "run", *flags.split()]
        events, start_time = Path(logs, "run/events.jsonl"), time.monotonic()
        pid = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=directory).pid
        first_step_seconds, pss = 0.0, 0.0
        while not (wait_result := os.wait4(pid, os.WNOHANG))[0]:
            if events.exists() and '"event": "step"' in events.read_text():
                first_step_seconds = first_step_seconds or time.monotonic() - start_time
                pss = max(pss, read_pss_gigabytes(pid))
            time.sleep(0.2)
    _, status, usage = wait_result
    if status:
        sys.exit(f"{label}: training exited with code {os.waitstatus_to_exitcode(status)}")
    peak = usage.ru_maxrss * 1024 / 1e9
    print(f"| {label} | {first_step_seconds:.1f} s | {peak:.2f} GB | {pss:.2f} GB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=["rows", "sources", "batch", "chunks"])
    case = parser.parse_args().case
    print("| Run | Time to first step | Peak RSS | PSS during training |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        (directory / "open_clip_config.json").write_text(
            json.dumps({"model_cfg": TINY_ARCHITECTURE})
        )
        if case == "rows":
            for rows, workers in ((1000, 0), (10**6, 0), (10**7, 0), (1000, 4), (10**7, 4)):
                flags = (
                    f"--model . --train-data {write_table(directory, rows).name} --max-steps 100"
                )
                measure_run(
                    f"{rows:,} rows, {workers} workers", directory, f"{flags} --workers {workers}"
                )
            return
        if case == "sources":
            for source in write_sources(directory, 200_000):
                measure_run(source, directory, f"--model . --train-data {source} --max-steps 100")
            return
        flags = f"--train-data {write_table(directory, 60_000).name} --val-fraction 0"
        if case == "batch":
            flags += " --model . --max-steps 1 --batch-size 512 --accum-freq 112"
            measure_run("batch size 57,344", directory, flags)
            return
        for accum_freq in (1, 32):  # two steps, so that the second includes the optimizer state
            shape = f"--model ViT-B-32 --max-steps 2 --batch-size 32 --accum-freq {accum_freq}"
            measure_run(f"batch size {32 * accum_freq:,}", directory, f"{flags} {shape}")


if __name__ == "__main__":
    main()
