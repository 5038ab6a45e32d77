"""One training step: forward, backward, clip, update."""

import math
from typing import Protocol

from torch import Tensor

from clipld.data.loader import Batch
from clipld.losses.base import LossOutput
from clipld.stability.guard import Guard, StepReport
from clipld.training.batch_norm import BatchNormState
from clipld.training.recovery.non_finite import NonFiniteRecovery
from clipld.training.recovery.oom import OomHandler


class StepExecutor(Protocol):
    """Its methods encode at most `max_size` samples at once."""

    def run_forward_backward(self, batch: Batch, max_size: int, loss_scale: float) -> LossOutput:
        """Set the parameters' gradients, times `loss_scale`. Each call gives the same result."""

    def evaluate_loss(self, batch: Batch, max_size: int) -> LossOutput: ...


class TrainStep:
    def __init__(
        self,
        executor: StepExecutor,
        guard: Guard,
        recovery: NonFiniteRecovery,
        oom_handler: OomHandler,
        batch_norm: BatchNormState,
        logit_scale: Tensor,
    ):
        self.executor, self.guard, self.recovery = executor, guard, recovery
        self.oom_handler, self.batch_norm, self.logit_scale = oom_handler, batch_norm, logit_scale
        self._has_gradients = True
        # CLIP clamps its scale to [1, 100], but some checkpoints lie outside that (SigLIP: 117).
        self.scale_range = min(0.0, logit_scale.item()), max(math.log(100), logit_scale.item())

    def run_step(self, batch: Batch) -> StepReport:
        snapshot, loss_scaler = self.batch_norm.take_snapshot(), self.recovery.loss_scaler

        def compute_gradients(microbatch_size: int) -> StepReport:
            if self._has_gradients:  # of an earlier attempt
                self.guard.optimizer.zero_grad()
            self._has_gradients = True
            self.batch_norm.restore_snapshot(snapshot)
            output = self.executor.run_forward_backward(batch, microbatch_size, loss_scaler.scale)
            return self.guard.measure_gradients(
                output.loss, loss_scaler.scale, extra_scalars=output
            )

        def run_attempt() -> StepReport:
            return self.oom_handler.run_with_retry(compute_gradients)

        report = run_attempt()
        if report.skipped:
            report = self.recovery.recover_step(batch.step + 1, run_attempt, report)
        report = self.guard.apply_update(report, loss_scaler.scale)  # clip and update, or skip
        self._has_gradients = False
        if report.skipped:
            self.batch_norm.restore_snapshot(snapshot)
        else:
            self.batch_norm.average_over_ranks()
            self.logit_scale.detach().clamp_(*self.scale_range)
            loss_scaler.record_finite_step()
        return report

    def evaluate_loss(self, batch: Batch) -> LossOutput:
        return self.oom_handler.run_with_retry(
            lambda size: self.executor.evaluate_loss(batch, size)
        )
