"""Recovers from a step whose loss or gradient is NaN or infinite."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from clipld.model.compilation import disable_compilation
from clipld.model.prepare import PreparedModel
from clipld.stability.diagnosis import Diagnosis, diagnose, record_call
from clipld.stability.guard import StepReport
from clipld.training.events import Callback, IncidentEvent, RepairEvent
from clipld.training.recovery.incident import IncidentStore
from clipld.training.recovery.loss_scaler import Attempt, LossScaler


@dataclass(frozen=True)
class NonFiniteRecovery:
    """Lowers the loss scale; then diagnoses the step; then runs ever larger modules in fp32."""

    model: PreparedModel
    loss_scaler: LossScaler
    is_mixed_precision: bool
    find_non_finite_samples: Callable[[], list[str]]
    incidents: IncidentStore
    callback: Callback

    def recover_step(self, step: int, attempt: Attempt, report: StepReport) -> StepReport:
        """Return the report of a finite attempt, or of a failed one if the step must be skipped."""
        with disable_compilation():
            scale = self.loss_scaler.scale
            report = self.loss_scaler.reduce_until_finite(attempt, report)
            if not report.skipped:
                return report
            diagnosis = self._diagnose_step(attempt)
            self._record_incident(step, attempt, diagnosis)
            if self.is_mixed_precision and (
                repaired := self._repair_in_fp32(attempt, diagnosis, scale)
            ):
                torch.compiler.reset()  # compiled blocks do not guard on a patched `forward`
                self.callback.handle_event(RepairEvent(step, ", ".join(repaired[1])))
                return repaired[0]
        self.loss_scaler.scale = scale  # it was not the cause
        return report

    def _diagnose_step(self, attempt: Attempt) -> Diagnosis:
        found = diagnose(self.model.encoder.clip, _return_loss(attempt), self.model.fp32.modules)
        tower = found.tower or (found.module.removesuffix(" tower") if " " in found.module else "")
        return replace(found, tower=tower, samples=self.find_non_finite_samples())

    def _record_incident(self, step: int, attempt: Attempt, diagnosis: Diagnosis) -> None:
        modules = self.model.fp32.modules
        call = record_call(diagnosis, _return_loss(attempt), modules) if diagnosis.module else {}
        directory = self.incidents.save_incident(step, diagnosis, call)
        fields = {key: value for key, value in diagnosis.to_stored().items() if key != "call"}
        self.callback.handle_event(IncidentEvent(step, fields, str(diagnosis), directory))

    def _repair_in_fp32(
        self, attempt: Attempt, diagnosis: Diagnosis, scale: float
    ) -> tuple[StepReport, list[str]] | None:
        """Each further failure in a tower selects a larger module, so there are at most 8 tries."""
        fp32, added = self.model.fp32, []
        failure_counts: Counter[str] = Counter()
        while diagnosis.stage in ("forward", "backward"):
            names = self._get_enclosing_modules(diagnosis)
            names = names[min(failure_counts[diagnosis.tower], len(names) - 1) :]
            if not (untried := [name for name in names if name not in fp32.names]):
                break
            failure_counts[diagnosis.tower] += 1
            added.append(untried[0])
            fp32.add_modules(untried[:1])
            self.loss_scaler.scale = scale
            report = self.loss_scaler.reduce_until_finite(attempt, attempt())
            if not report.skipped:
                return report, added
            diagnosis = self._diagnose_step(attempt)
        fp32.remove_modules(added)
        return None

    def _get_enclosing_modules(self, diagnosis: Diagnosis) -> list[str]:
        """Return the names of the failed module, its MLP or attention, its block and its tower."""
        name, modules = diagnosis.module, self.model.fp32.modules
        block = next((b for b in self.model.block_names if name.startswith(b + ".")), name)
        segments = name.removeprefix(block).split(".")
        ancestors = (block + ".".join(segments[:depth]) for depth in range(2, len(segments) + 1))
        # T5 keeps its sublayers in a ModuleList, which is never called.
        sublayers = (a for a in ancestors if not isinstance(modules[a], torch.nn.ModuleList))
        names = [name, next(sublayers, name), block, f"{diagnosis.tower} tower"]
        return [name for name in names if name in modules]


def _return_loss(attempt: Attempt) -> Callable[[], torch.Tensor]:
    return lambda: torch.tensor(attempt().loss)
