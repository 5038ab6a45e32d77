"""Model selection: decides which weights are saved as the run's result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clipld.data.index import DatasetIndex
from clipld.evaluation.metrics import Metrics
from clipld.evaluation.validator import ValidationResult
from clipld.training.events import Callback, ValidationEvent
from clipld.training.model_store import Candidate, ModelStore
from clipld.training.weight_average import WeightAverage

# With fewer images, one image changes the score by over 3 points, and noise decides the ranking.
MIN_IMAGES_TO_RANK = 30


def can_rank_models(validation: DatasetIndex | None) -> bool:
    return validation is not None and len(validation.images) >= MIN_IMAGES_TO_RANK


def compute_score_tolerance(validation: DatasetIndex | None) -> float:
    """Return the points by which later weights may trail: two standard errors on a tiny set."""
    if validation is None:
        return math.inf
    return 0.0 if can_rank_models(validation) else 100 / math.sqrt(len(validation.images))


@dataclass
class ModelSelector:
    store: ModelStore
    validate: Callable[[], ValidationResult] | None
    tolerance: float  # 0 selects the best weights, and infinity the last
    callback: Callback
    initial_metrics: Metrics | None = None
    best_candidate: Candidate | None = None  # the content of model/
    last_candidate: Candidate | None = None

    def evaluate_candidate(self, step: int, is_eligible: bool = True) -> None:
        """Validate the current weights, and save them if they are eligible and the best so far."""
        is_known = step == 0 and self.initial_metrics
        candidate = Candidate(0, self.initial_metrics) if is_known else self._validate(step, "raw")
        self.last_candidate = candidate
        if step == 0:
            self.initial_metrics = candidate.metrics
        if is_eligible:
            self._save_if_best(self.last_candidate)

    def finish_selection(self, average: WeightAverage) -> None:
        assert self.best_candidate and self.last_candidate
        if average.averages:
            with average.swap_into_model():
                self._save_if_best(self._validate(self.last_candidate.step, "average"))
            average.averages = {}
        if self.best_candidate.step == 0:  # otherwise no fine-tuned weights would remain
            last = self.last_candidate._replace(logit_scale=None)  # as with --select last
            self.store.save_candidate(last, self.store.last_directory)

    def save_as_best(self, candidate: Candidate) -> None:
        self.store.save_candidate(candidate, self.store.best_directory)
        self.best_candidate = candidate

    def _validate(self, step: int, weights: str) -> Candidate:
        if not self.validate:
            return Candidate(step, None, weights)
        metrics, examples, logit_scale = self.validate()
        self.callback.handle_event(ValidationEvent(step, weights, metrics, examples))
        return Candidate(step, metrics, weights, logit_scale=logit_scale)

    def _save_if_best(self, candidate: Candidate) -> None:
        best, initial = self.best_candidate, Candidate(0, self.initial_metrics)
        # An interpolation is final, even if the run was killed and repeats its last steps.
        if best and best.alpha is not None:
            return
        if not best or candidate.score + self.tolerance >= max(best.score, initial.score):
            self.save_as_best(candidate)

    def state_dict(self) -> dict[str, Any]:
        """Omit `best_candidate`: it is stored with its weights, which may be more recent."""
        last = self.last_candidate
        return {"before": self.initial_metrics, "last": last and last.to_stored()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.initial_metrics = state["before"]
        self.last_candidate = state["last"] and Candidate.from_stored(state["last"])
