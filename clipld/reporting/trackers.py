"""Sends a run's scalars to TensorBoard and Weights & Biases."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clipld.config.schema import OutputConfig
from clipld.errors import InputError, summarize_error
from clipld.redaction import redact_text
from clipld.training.events import Event, StepEvent, ValidationEvent


@dataclass(frozen=True)
class Tracker:
    log_scalars: Callable[[dict[str, float], int], None]
    step_interval: int

    def handle_event(self, event: Event) -> None:
        if isinstance(event, ValidationEvent):
            prefix = "val" if event.weights == "raw" else "val_average"
        elif isinstance(event, StepEvent) and event.step % self.step_interval == 0:
            prefix = "train"
        else:
            return
        items = event.to_stored().items()
        self.log_scalars({f"{prefix}/{k}": v for k, v in items if isinstance(v, float)}, event.step)


def check_trackers(config: OutputConfig) -> None:
    for name in config.tracker_names:
        if not find_spec(name):
            raise InputError(f"--report-to {name} requires that package: pip install {name}")


@contextmanager
def _open_tensorboard(config: OutputConfig, config_file: Path, _: Any) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log_scalars(scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(config_file.with_name("tensorboard")) as writer:
        yield Tracker(log_scalars, config.log_every_n_steps)


@contextmanager
def _open_wandb(config: OutputConfig, config_file: Path, settings: Any) -> Iterator[Tracker]:
    import wandb

    directory, start_time = config_file.parent, config_file.stat().st_mtime_ns
    argv, sys.argv = sys.argv, list(map(redact_text, sys.argv))  # wandb uploads the command line
    try:
        run = wandb.init(
            project=config.wandb_project_name,
            notes=settings["wandb_notes"],
            name=directory.name,
            id=hashlib.sha256(f"{directory} {start_time}".encode()).hexdigest()[:16],
            resume="allow",  # a resumed run has the same id
            dir=directory,
            config=settings,
        )
    except wandb.Error as error:
        remedy = "Run `wandb login`, or set WANDB_MODE=offline."
        raise InputError(f"--report-to wandb: {summarize_error(error)} {remedy}") from None
    finally:
        sys.argv = argv
    with run:
        run.define_metric("*", step_metric="step")  # wandb's own step cannot decrease on rollback
        yield Tracker(lambda data, step: run.log(data | {"step": step}), config.log_every_n_steps)


# Each takes the output options, the run's config.yaml, and the resolved settings.
TRACKER_FACTORIES = {"tensorboard": _open_tensorboard, "wandb": _open_wandb}
