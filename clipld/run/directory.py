"""The run directory: its file names, its lock, and the plain files in it."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from clipld.config.parsing import to_yaml
from clipld.config.schema import OutputConfig, SourceConfig, TrainConfig
from clipld.data.index import DatasetIndex
from clipld.data.readers.spreadsheet import format_csv
from clipld.errors import InputError
from clipld.redaction import redact_sample_name
from clipld.runtime.atomic_write import remove_staging_directories, write_text_atomically
from clipld.runtime.distributed import Ranks
from clipld.runtime.file_system import check_shared_directory, is_present

LOCK_TIMEOUT_SECONDS = 15  # a requeued job may start while its predecessor is still exiting


class RunDirectory:
    def __init__(self, path: Path):
        self.path, self.lock_file = path, path / ".lock"
        self.identity_file, self.config_file = path / "identity.json", path / "config.yaml"
        self.summary_file, self.report_file = path / "summary.json", path / "report.html"
        self.events_file, self.held_out_file = path / "events.jsonl", path / "held_out.csv"
        self.checkpoints, self.incidents = path / "checkpoints", path / "incidents"
        self.model, self.model_card_file = path / "model", path / "model/README.md"
        self.last_model, self.uninterpolated_model = path / "last", path / "unmixed"
        self.initial_weights_file = path / ".start.safetensors"
        # Only in a sweep:
        self.sweep_file, self.best_config_file = path / "sweep.json", path / "best.yaml"
        self.trials = path / "trials"

    def write_inputs(
        self, config: TrainConfig, identity: dict[str, Any], held_out: DatasetIndex | None
    ) -> None:
        """Write the files that describe the run's inputs. A resumed run keeps its own."""
        contents = {self.identity_file: json.dumps(identity, indent=2)}
        contents[self.config_file] = format_reusable_config(config)
        if held_out:
            contents[self.held_out_file] = _format_as_csv(held_out, config.source)
        for file, text in contents.items():
            if not is_present(file):
                write_text_atomically(file, text)

    def is_completed(self) -> bool:
        file = self.summary_file
        try:
            return is_present(file) and json.loads(file.read_bytes())["status"] == "completed"
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"Corrupt {file} ({error!r}). Remove it, and resume.") from None


def check_run_directory(config: OutputConfig, may_exist: bool, is_sweep: bool) -> None:
    """Reject, before any slow work, a directory that `open_run_directory` could not create."""
    parent = next(p for p in (config.logs, *config.logs.parents) if os.path.lexists(p))
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"--logs {config.logs}: {parent} is not a writable directory.")
    check_shared_directory(config.logs / (config.name or ""), Ranks.get_current())
    if not (config.name and os.path.lexists(path := config.logs / config.name)):
        return
    directory = RunDirectory(path)
    if directory.identity_file.exists() and directory.sweep_file.exists() != is_sweep:
        raise InputError(f"{path} holds a {'run' if is_sweep else 'sweep'}. Choose another --name.")
    if not may_exist:
        raise _make_exists_error(path)


@contextmanager
def open_run_directory(
    config: OutputConfig, may_exist: bool, ranks: Ranks
) -> Iterator[RunDirectory]:
    """Create or reopen the directory, and hold its lock on rank 0."""

    def create_and_lock() -> RunDirectory:
        directory = RunDirectory(_create_directory(config, may_exist))
        try:
            with suppress(NotImplementedError):  # some network file systems have no locks
                stack.enter_context(FileLock(directory.lock_file, timeout=LOCK_TIMEOUT_SECONDS))
        except Timeout:
            raise InputError(f"{directory.path} is in use. Stop the job that runs it.") from None
        for parent in (directory.path, directory.checkpoints, directory.incidents):
            remove_staging_directories(parent)
        return directory

    with ExitStack() as stack:
        yield ranks.run_on_main(create_and_lock)


def _create_directory(config: OutputConfig, may_exist: bool) -> Path:
    timestamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    for attempt in count(1):
        name = config.name or (timestamp if attempt == 1 else f"{timestamp}_{attempt}")
        path = config.logs.absolute() / name
        try:
            path.mkdir(parents=True, exist_ok=may_exist)  # atomic, so two runs never share one
            break
        except OSError as error:
            if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
                raise InputError(f"{path}: {error.strerror}. Change --logs or --name.") from None
            if config.name:
                raise _make_exists_error(path) from None
    return path


def _make_exists_error(path: Path) -> InputError:
    remedy = "Choose another --name, or continue it with --resume latest."
    return InputError(f"{path} exists, and a run is never overwritten. {remedy}")


def format_reusable_config(config: TrainConfig) -> str:
    """Return YAML for --config, without --name and --resume, so a rerun gets a new directory."""
    output, checkpoint = replace(config.output, name=None), replace(config.checkpoint, resume=None)
    return to_yaml(replace(config, output=output, checkpoint=checkpoint))


def _format_as_csv(index: DatasetIndex, source: SourceConfig) -> str:
    """Return a table that --val-data can read, provided that the images are separate files."""
    column = source.csv_label_key or "label" if index.is_labelled else source.csv_caption_key
    header = [source.csv_img_key or "filepath", column or "title"]
    names = map(redact_sample_name, map(index.get_image_name, index.image_ids))
    return format_csv([header, *zip(names, map(index.get_text, index.text_ids), strict=True)])
