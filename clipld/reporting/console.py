"""Shows progress on stdout, as a bar on a terminal and as lines elsewhere, and logs recoveries."""

import logging
import statistics
import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from clipld.training import events

logger = logging.getLogger(__name__)

LINE_INTERVAL_SECONDS = 15
_LOCATIONS = {"device": "on the GPU", "host": "in host memory", "disk": "in a temporary file"}
_WARNINGS = {
    events.IncidentEvent: "Step {step} was NaN or infinite. {message} Saved as {directory}.",
    events.RepairEvent: "Step {step} is finite with {modules} in fp32, which stays enabled.",
    events.RollbackEvent: "At step {step}, {message}. Rolling back to step {to_step}, with the "
    "learning rates scaled by {lr_scale:g}.",
    events.OutOfMemoryEvent: "Out of memory: continuing with a microbatch size of "
    "{microbatch_size}. The batch size and the gradient are unchanged.",
}


def print_message(*parts: object, separator: str = "  ") -> None:
    """Print without markup, so that captions and paths stay text."""
    print(*parts, sep=separator, flush=True)


class ProgressDisplay:
    def __init__(self, max_steps: int, batch_size: int, enabled: bool):
        self.max_steps, self.batch_size = max_steps, batch_size
        self.step_seconds: deque[float] = deque(maxlen=20)
        self.next_line_time = 0.0
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        console = Console()
        disable = not (enabled and console.is_interactive)
        self.bar = Progress(*columns, console=console, disable=disable, refresh_per_second=2)
        self.task = self.bar.add_task("", total=max_steps)

    def __enter__(self) -> None:
        self.bar.start()

    def __exit__(self, *_: object) -> None:
        self.bar.live.stop()

    def handle_event(self, event: events.Event) -> None:
        match event:
            case events.StepEvent():
                self._show_step(event)
            case events.PhaseEvent(description):
                self.bar.update(self.task, description=description)
            case events.ValidationEvent(step, weights, metrics):
                score = f"score {metrics['score']:.2f}" + "  (EMA)" * (weights == "average")
                print_message(f"step {step}/{self.max_steps}", score)
            case events.InterpolationEvent(alpha, scores):
                print_message(
                    f"{alpha:.0%} fine-tuned", *(f"{k} {v:.2f}" for k, v in scores.items())
                )
            case events.ImageCacheEvent(location, capacity, image_count, gigabytes):
                images = f"{capacity:,} of {image_count:,} images"
                print_message(f"Image cache: {images}, {gigabytes:.2f} GB, {_LOCATIONS[location]}.")
            case events.ResumeEvent(step, directory):
                print_message(f"Resuming at step {step} of {self.max_steps}, from {directory}.")
            case _ if type(event) in _WARNINGS:
                logger.warning(_WARNINGS[type(event)].format(**vars(event)))

    def _show_step(self, event: events.StepEvent) -> None:
        self.step_seconds.append(event.seconds)
        seconds = statistics.median_low(self.step_seconds)  # the first step includes start-up work
        eta = timedelta(seconds=round(seconds * (self.max_steps - event.step)))
        status = f"loss {event.loss:.3f}  {self.batch_size / seconds:,.1f} samples/s  {eta} left"
        self.bar.update(self.task, completed=event.step, description=status)
        is_due = time.monotonic() >= self.next_line_time or event.step == self.max_steps
        if self.bar.disable and is_due:
            print_message(f"step {event.step}/{self.max_steps}", status)
            self.next_line_time = time.monotonic() + LINE_INTERVAL_SECONDS
