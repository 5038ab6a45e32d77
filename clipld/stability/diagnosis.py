"""Localization of the first NaN or infinity in a training step."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor, nn

from clipld.errors import InputError
from clipld.runtime.distributed import Ranks, get_local_shard
from clipld.stability.tracer import NonFiniteTracer, has_finite_values
from clipld.towers.blocks import locate_module
from clipld.towers.layout import find_layout
from clipld.towers.module_view import ModuleView

_STAGES = ("input", "forward", "backward", "loss", "none")  # in execution order
_STORED_KEYS = ("stage", "module", "tower", "layer", "samples", "call")


@dataclass(frozen=True)
class Diagnosis:
    stage: str  # one of _STAGES; "none" if the fault did not recur
    module: str = ""
    tower: str = ""
    layer: str = ""  # as in `show_plan`: "stem", "block.3" or "head"
    samples: list[str] = field(default_factory=list)  # the affected samples, unless all are
    call: tuple[int, int] = (0, -1)  # the rank, and the index of the module call on that rank

    def to_stored(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _STORED_KEYS}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{key: stored[key] for key in _STORED_KEYS if key in stored})

    def __str__(self) -> str:
        if self.stage == "none":
            return "The non-finite value did not recur when the batch was repeated."
        if self.stage == "loss":
            return "The first non-finite value is in the loss or the gradient norm, not a module."
        samples = ", ".join(self.samples[:3]) + (", ..." if self.samples[3:] else "")
        if self.stage == "input":
            return f"The input is non-finite: {samples or 'every sample'}."
        location = ", ".join(filter(None, [self.tower and f"{self.tower} tower", self.layer]))
        source = self.module or "the model"
        source += f" ({location})" if location and location != self.module else ""
        source += f", for {samples}" if samples else ""
        return f"The first non-finite value is in the {self.stage} pass of {source}."


def diagnose(
    model: nn.Module, attempt: Callable[[], Tensor], modules: Mapping[str, nn.Module] | None = None
) -> Diagnosis:
    """Find the first module that produces NaN or infinity, and clear the gradients.

    Args:
        model: The model. Under DDP or FSDP2, call this function on every rank.
        attempt: Sets the random state, runs the forward and backward pass, and returns the loss.
        modules: The modules to trace, by name. The default is all modules of `model`.
    """
    modules = modules or {p[:-1]: m for p, m in ModuleView.from_model(model).modules.items()}
    ranks, tracer = Ranks.get_current(), NonFiniteTracer(modules)
    model.zero_grad()
    loss = tracer.trace_step(attempt)
    norms = [get_local_shard(p.grad).norm() for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    if call := tracer.faulty_call:
        rows = [f"row {row}" for row in tracer.non_finite_rows]
        result = Diagnosis(tracer.stage, call.name, samples=rows, call=(ranks.rank, call.index))
    else:
        result = Diagnosis("none" if all(map(has_finite_values, [loss, *norms])) else "loss")
    result = min(ranks.all_gather_object(result), key=lambda d: _STAGES.index(d.stage))
    with suppress(InputError):  # raised if the towers cannot be identified
        tower, layer = locate_module(find_layout(model), result.module)
        result = replace(result, tower=tower, layer=layer)
    return result


def record_call(
    diagnosis: Diagnosis, attempt: Callable[[], Tensor], modules: Mapping[str, nn.Module]
) -> dict[str, Any]:
    """Repeat `attempt`, and return the inputs and output gradient of the diagnosed call."""
    # Recording every call in the first pass could need more memory than the step itself.
    ranks, (rank, call_index) = Ranks.get_current(), diagnosis.call
    tracer = NonFiniteTracer(modules, call_index if rank == ranks.rank else -1)
    tracer.trace_step(attempt)
    record = next((call.record for call in tracer.calls if call.record), {})
    return ranks.all_gather_object(record)[rank]
