"""Atomic writes: neither a reader nor a crash ever observes a partially written file."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from clipld.errors import TrainingError, summarize_error

_RESUME_REMEDY = "Earlier saves are intact. Free some disk space, then continue with --resume."


@contextmanager
def translate_write_errors(path: Path, remedy: str = _RESUME_REMEDY) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        message = f"{path} could not be written ({summarize_error(error)}). {remedy}"
        raise TrainingError(message) from None


def write_text_atomically(file: Path, text: str) -> None:
    staging = file.with_name(f".{file.name}.partial")
    with translate_write_errors(file):
        staging.write_text(text, encoding="utf-8", newline="")
        _flush_to_disk(staging)
        staging.replace(file)


@contextmanager
def write_directory_atomically(directory: Path, remedy: str = _RESUME_REMEDY) -> Iterator[Path]:
    """Yield a staging directory, and move its files to `directory` if the block succeeds.

    An existing `directory` is updated file by file. Missing parents are created only on success.
    """
    parent = next(path for path in directory.parents if path.exists())
    if directory.is_dir() and not any(directory.iterdir()):  # it may be a mount point
        parent = directory
    staging = parent / f".{directory.name}.{os.getpid()}.partial"
    try:
        with translate_write_errors(directory, remedy):
            remove_staging_directories(parent, f"{glob.escape(directory.name)}.[0-9]*")
            staging.mkdir()
            yield staging
            for file in staging.iterdir():
                _flush_to_disk(file)
            if directory.exists():
                for file in list(staging.iterdir()):
                    file.replace(directory / file.name)
            else:
                directory.parent.mkdir(parents=True, exist_ok=True)
                staging.rename(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush_to_disk(file: Path) -> None:
    """Without this, a power failure may persist the rename but not the data."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def remove_staging_directories(parent: Path, name_pattern: str = "*") -> None:
    """Remove the staging directories that a killed process left in `parent`."""
    for stale in parent.glob(f".{name_pattern}.partial"):
        shutil.rmtree(stale, ignore_errors=True)
