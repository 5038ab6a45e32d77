"""The training loop."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from clipld.data.loader import BatchLoader
from clipld.errors import InputError
from clipld.optim.schedule import Schedule
from clipld.stability.guard import StepReport
from clipld.training.checkpoint import CheckpointManager
from clipld.training.events import Callback, CheckpointEvent, StepEvent
from clipld.training.final_scores import FinalScorer
from clipld.training.interruption import INTERRUPTIONS, SignalHandler
from clipld.training.recovery.divergence import DivergenceMonitor, TrainingInstabilityError
from clipld.training.recovery.rollback import RollbackHandler
from clipld.training.selection import ModelSelector
from clipld.training.state import TrainState
from clipld.training.step import TrainStep
from clipld.training.weight_average import WeightAverage
from clipld.training.weight_interpolation import WeightInterpolator


@dataclass
class Trainer:
    state: TrainState
    loader: BatchLoader
    schedule: Schedule
    train_step: TrainStep
    monitor: DivergenceMonitor
    average: WeightAverage
    selector: ModelSelector
    interpolator: WeightInterpolator
    final_scorer: FinalScorer
    eval_interval: int
    is_model_finite: Callable[[], bool]
    rollback_handler: RollbackHandler
    checkpoints: CheckpointManager
    signals: SignalHandler
    callback: Callback

    def train_model(self) -> None:
        while not self.state.is_finished:
            try:
                self._run_remaining_steps()
            except TrainingInstabilityError as error:
                self.rollback_handler.roll_back(error)
            except INTERRUPTIONS:
                if self.signals.is_synchronized_stop:
                    self._save_checkpoint()
                raise
            except InputError:  # a data error, which the loader raises on every rank
                self._save_checkpoint()
                self.signals.raise_if_signalled()  # the signal may have killed a pipe: command
                raise
            self._save_checkpoint()
        self.final_scorer.score_saved_model()

    def _run_remaining_steps(self) -> None:
        state, max_steps = self.state, self.schedule.steps
        self._validate_if_due()
        self.interpolator.evaluate_initial_model()
        with closing(self.loader.iter_batches(range(state.step, max_steps))) as batches:
            start_time = time.perf_counter()
            for batch in batches:
                self.signals.raise_if_signalled()
                lr_factor = self.schedule.apply(state.step, state.lr_scale)
                report = self.train_step.run_step(batch)
                state.step += 1
                state.skipped_step_count += report.skipped
                self.average.update_average(state.step)
                self._emit_step_event(report, lr_factor, time.perf_counter() - start_time)

                self.monitor.observe_step(report)
                if self._is_validation_step():
                    output = self.train_step.evaluate_loss(batch)
                    self.monitor.check_candidate(output, is_last=state.step == max_steps)
                self._validate_if_due()
                if self.checkpoints.is_save_due(state.step) and state.step < max_steps:
                    self._save_checkpoint()
                start_time = time.perf_counter()
        self.selector.finish_selection(self.average)
        self.interpolator.interpolate_best_model()
        state.is_finished = True

    def _is_validation_step(self) -> bool:
        return self.state.step % self.eval_interval == 0 or self.state.step == self.schedule.steps

    def _validate_if_due(self) -> None:
        step, last = self.state.step, self.selector.last_candidate
        if self._is_validation_step() and not (last and last.step == step):
            if not self.is_model_finite():
                message = "the model's weights or embeddings are NaN or infinite"
                raise TrainingInstabilityError("non-finite", message)
            self.selector.evaluate_candidate(step, not self.monitor.state.rejection_reason)

    def _save_checkpoint(self) -> None:
        """Skip non-finite weights. A finished run omits its optimizer, two thirds of the size."""
        if self.is_model_finite():
            path = self.checkpoints.save_checkpoint(self.state.step, not self.state.is_finished)
            directory = f"{path.parent.name}/{path.name}"
            self.callback.handle_event(CheckpointEvent(self.state.step, directory))

    def _emit_step_event(self, report: StepReport, lr_factor: float, seconds: float) -> None:
        tower_norms = {f"{tower}_grad_norm": norm for tower, norm in report.tower_norms.items()}
        gradient = report.grad_norm, tower_norms, report.clip_limit, report.clipped, report.skipped
        event = StepEvent(self.state.step, report.loss, *gradient, lr_factor, seconds)
        self.callback.handle_event(event)
