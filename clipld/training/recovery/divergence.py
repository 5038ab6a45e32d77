"""Distinguishes divergence and collapse from noisy or slow training.

Losses here are normalized: 0 is the minimum for their batch, and 1 is chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, SupportsFloat

from clipld.losses.base import LossOutput
from clipld.stability.guard import StepReport
from clipld.training.state import StoredFields

MAX_SKIPPED_STEPS, SKIPPED_STEP_WINDOW = 5, 10
LEARNED_LOSS_THRESHOLD, CHANCE_LOSS_THRESHOLD = 0.6, 0.97
# An untrained model does not reach this loss on a batch of at least this size.
SIGNIFICANT_LOSS, SIGNIFICANT_BATCH_SIZE = 0.9, 16
# Relative to a tower's maximum embedding variance. The variance of a model that starts at chance
# first falls, to as little as 3e-4, so the strict ratio applies for MAX_PLATEAU_STEPS.
COLLAPSE_VARIANCE_RATIO, STRICT_COLLAPSE_VARIANCE_RATIO = 1e-2, 1e-4
MAX_PLATEAU_STEPS = 100
MIN_CONSECUTIVE_STEPS, MIN_CONSECUTIVE_SAMPLES = 6, 128  # an anomaly must last for both

_MESSAGES = {
    "collapse": "the model collapsed: its loss is at chance, and its embeddings are nearly equal",
    "divergence": "the model diverged: its loss rose to chance or above, and stayed there",
}


class TrainingInstabilityError(Exception):
    """The run must roll back. `reason` is "non-finite", "collapse" or "divergence"."""

    def __init__(self, reason: str, message: str = ""):
        super().__init__(message or _MESSAGES[reason])
        self.reason = reason


@dataclass
class MonitorState(StoredFields):
    STORED_KEYS: ClassVar = {
        **{"initial_losses": "first_losses", "max_variances": "spreads", "recent_skips": "skipped"},
        **{"low_loss_steps": "good_streak", "has_learned": "has_learned"},
        **{"plateau_steps": "plateau", "anomalous_steps": "streak", "rejection_reason": "doubt"},
    }
    initial_losses: list[float] = field(default_factory=list)
    max_variances: list[float] = field(default_factory=lambda: [0.0, 0.0])  # by tower
    recent_skips: list[bool] = field(default_factory=list)
    low_loss_steps: int = 0  # consecutive, below LEARNED_LOSS_THRESHOLD
    has_learned: bool = False  # low_loss_steps once reached min_consecutive_steps
    plateau_steps: int = 0  # consecutive, at chance and with a low variance
    anomalous_steps: int = 0  # consecutive, diverged or collapsed
    rejection_reason: str = ""  # why the current weights may not be selected


class DivergenceMonitor:
    def __init__(self, batch_size: int, max_steps: int, has_validation: bool):
        self.batch_size, self.max_steps, self.has_validation = batch_size, max_steps, has_validation
        self.min_consecutive_steps = max(
            MIN_CONSECUTIVE_STEPS, MIN_CONSECUTIVE_SAMPLES // batch_size
        )
        self.state = MonitorState()

    def observe_step(self, report: StepReport) -> None:
        """Raise if an anomaly persists. `report.extra_scalars` holds the step's `LossOutput`."""
        state = self.state
        state.recent_skips = skips = [*state.recent_skips, report.skipped][-SKIPPED_STEP_WINDOW:]
        if sum(skips) >= min(MAX_SKIPPED_STEPS, self.max_steps):
            message = f"{sum(skips)} of the last {len(skips)} steps were NaN or infinite"
            raise TrainingInstabilityError("non-finite", message)
        if report.skipped or not (normalized := _normalize_loss(report.extra_scalars)):
            return
        loss, variances = normalized
        state.initial_losses = [*state.initial_losses, loss][:3]
        state.max_variances = list(map(max, state.max_variances, variances))
        state.low_loss_steps = state.low_loss_steps + 1 if loss < LEARNED_LOSS_THRESHOLD else 0
        state.has_learned |= state.low_loss_steps >= self.min_consecutive_steps
        is_plateau = self._is_collapsed(loss, variances, COLLAPSE_VARIANCE_RATIO)
        state.plateau_steps = state.plateau_steps + 1 if is_plateau else 0
        anomaly = self._detect_anomaly(loss, variances)
        state.anomalous_steps = state.anomalous_steps + 1 if anomaly else 0
        if state.anomalous_steps >= self.min_consecutive_steps:
            raise TrainingInstabilityError(anomaly)

    def check_candidate(self, output: LossOutput, is_last: bool) -> None:
        """Set `rejection_reason` for the current weights. After the last step, raise instead."""
        state, normalized = self.state, _normalize_loss(output)
        anomaly = self._detect_anomaly(*normalized) if normalized else ""
        # A false rejection costs little in mid-run. After a skipped step, the weights are suspect.
        reason = anomaly or ("non-finite" if state.recent_skips[-1] else "")
        # Without a validation set, also reject weights whose loss is at chance.
        if normalized and normalized[0] > CHANCE_LOSS_THRESHOLD and not self.has_validation:
            reason = reason or "at chance"
        state.rejection_reason = "" if is_last else reason
        # One high loss may be a hard batch, but 8 nearly equal embeddings are conclusive.
        is_conclusive = anomaly == "collapse" and self.batch_size >= 8
        has_persisted = 2 * (state.anomalous_steps + 1) >= self.min_consecutive_steps
        if is_last and anomaly and (is_conclusive or has_persisted):
            raise TrainingInstabilityError(anomaly)

    def reset_after_rollback(self) -> None:
        initial = MonitorState(self.state.initial_losses[:1], self.state.max_variances)
        self.state.load_state_dict(initial.state_dict())

    def _detect_anomaly(self, loss: float, variances: list[float]) -> str:
        state, initial_losses = self.state, self.state.initial_losses or [1.0]
        has_learned = state.has_learned or initial_losses[0] < LEARNED_LOSS_THRESHOLD
        was_trained = (
            initial_losses[0] < SIGNIFICANT_LOSS and self.batch_size >= SIGNIFICANT_BATCH_SIZE
        )
        is_strict = not (has_learned or was_trained or state.plateau_steps >= MAX_PLATEAU_STEPS)
        ratio = STRICT_COLLAPSE_VARIANCE_RATIO if is_strict else COLLAPSE_VARIANCE_RATIO
        if self._is_collapsed(loss, variances, ratio):
            return "collapse"
        max_loss = CHANCE_LOSS_THRESHOLD if has_learned else 2 * max(1, *initial_losses)
        return "divergence" if loss > max_loss else ""

    def _is_collapsed(self, loss: float, variances: list[float], ratio: float) -> bool:
        pairs = zip(variances, self.state.max_variances, strict=True)
        return loss > CHANCE_LOSS_THRESHOLD and any(value < ratio * peak for value, peak in pairs)


def _normalize_loss(output: Sequence[SupportsFloat]) -> tuple[float, list[float]] | None:
    """Return the normalized loss and the variances; None if uninformative, as with one class."""
    loss, chance, minimum, *variances = map(float, output)
    return ((loss - minimum) / (chance - minimum), variances) if chance - minimum > 0.1 else None
