"""The events of a run, and the interface that receives them. docs/trainer.md lists their keys."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, dataclass_transform

from clipld.evaluation.metrics import Metrics

# The keys in events.jsonl that differ from the field names.
_STORED_KEYS = {"directory": "folder", "microbatch_size": "chunk_size", "alpha": "share"}


@dataclass_transform(frozen_default=True)
class Event:
    """Subclasses become frozen dataclasses. `kind` is their "event" key in events.jsonl."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str):
        cls.kind = kind
        dataclass(frozen=True)(cls)

    def to_stored(self) -> dict[str, Any]:
        """Return the keys for events.jsonl. The items of a dict field become keys of their own."""
        stored: dict[str, Any] = {}
        for name, value in vars(self).items():
            stored |= value if isinstance(value, dict) else {_STORED_KEYS.get(name, name): value}
        return stored


class Callback(Protocol):
    def handle_event(self, event: Event) -> None: ...


class CallbackList(list[Callback]):
    def handle_event(self, event: Event) -> None:
        for callback in self:
            callback.handle_event(event)


class StartEvent(Event, kind="start"):
    plan: list[dict[str, Any]]  # each layer's parameter count, learning rate and weight decay


class ResumeEvent(Event, kind="resume"):
    step: int
    directory: str


class PhaseEvent(Event, kind=""):  # displayed, but not stored
    description: str


class StepEvent(Event, kind="step"):
    step: int
    loss: float
    grad_norm: float
    tower_grad_norms: dict[str, float]  # keyed "<tower>_grad_norm"
    clip_limit: float
    clipped: bool
    skipped: bool
    lr_factor: float
    seconds: float  # includes the wait for the batch


class ValidationEvent(Event, kind="eval"):
    step: int
    weights: str  # "raw" or "average"
    metrics: Metrics
    examples: list[dict[str, Any]]


class InterpolationEvent(Event, kind="mix"):
    alpha: float
    scores: dict[str, float]  # "score" on the validation set and "retained", where there is one
    examples: list[dict[str, Any]] | None


class SkippedSampleEvent(Event, kind="skipped_sample"):
    name: str
    reason: str


class IncidentEvent(Event, kind="incident"):
    step: int
    diagnosis: dict[str, Any]
    message: str
    directory: str


class RepairEvent(Event, kind="repair"):
    step: int
    modules: str


class RollbackEvent(Event, kind="rollback"):
    step: int
    to_step: int
    reason: str
    message: str
    lr_scale: float


class OutOfMemoryEvent(Event, kind="out_of_memory"):
    microbatch_size: int


class ImageCacheEvent(Event, kind="image_cache"):
    location: str  # "device", "host" or "disk"
    capacity: int  # in images
    image_count: int
    gigabytes: float


class CheckpointEvent(Event, kind="checkpoint"):
    step: int
    directory: str


class WeightDriftEvent(Event, kind="movement"):
    layers: list[dict[str, Any]]


class EndEvent(Event, kind="end"):
    status: str
