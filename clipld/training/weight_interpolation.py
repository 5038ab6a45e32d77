"""WiSE-FT: interpolates the selected weights with the initial ones, to limit forgetting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from clipld.config.schema import RetainConfig
from clipld.evaluation.metrics import Metrics
from clipld.evaluation.validator import ValidationResult
from clipld.training.events import InterpolationEvent
from clipld.training.model_store import Candidate
from clipld.training.selection import ModelSelector
from clipld.training.state import StoredFields

ALPHA_GRID = (1.0, 0.75, 0.5, 0.25)  # coefficients of the fine-tuned weights
BISECTION_STEPS = 2  # between the highest feasible alpha and the next grid point


@dataclass
class WeightInterpolator(StoredFields):
    STORED_KEYS: ClassVar = {"initial_metrics": "before"}
    config: RetainConfig
    selector: ModelSelector
    validate_retained: Callable[[], ValidationResult] | None
    initial_metrics: Metrics | None = None  # on the retained data

    def evaluate_initial_model(self) -> None:
        """Call this before training, so that unusable retained data fails early."""
        if self.validate_retained and not self.initial_metrics:
            initial = Candidate(0, self.selector.initial_metrics, alpha=0.0)
            self.initial_metrics = self._complete_metrics(initial).retained_metrics

    def interpolate_best_model(self) -> None:
        best, store, alpha = self.selector.best_candidate, self.selector.store, self.config.mix
        is_enabled = alpha is not None or self.validate_retained
        if not (is_enabled and best and best.step and best.alpha is None):
            return
        chosen = self._search_alpha(best) if alpha is None else self._evaluate_alpha(best, alpha)
        assert chosen.alpha is not None
        if chosen.alpha < 1:
            store.load_best_weights()
            store.save_candidate(best, store.uninterpolated_directory)
        store.load_best_weights(chosen.alpha)
        self.selector.save_as_best(chosen)

    def _search_alpha(self, best: Candidate) -> Candidate:
        """Maximize the validation score, then alpha, subject to --retain-allowance."""
        assert self.initial_metrics
        min_score = self.initial_metrics["score"] - self.config.retain_allowance - 1e-9
        initial = best._replace(metrics=self.selector.initial_metrics, alpha=0.0)
        feasible = {0.0: initial._replace(retained_metrics=self.initial_metrics)}

        def try_alpha(alpha: float) -> None:
            candidate = self._evaluate_alpha(best, alpha)
            if candidate.retained_metrics and candidate.retained_metrics["score"] >= min_score:
                feasible[alpha] = candidate

        for alpha in ALPHA_GRID:
            try_alpha(alpha)
        for depth in range(1, BISECTION_STEPS + 1):
            if max(feasible) < 1:
                try_alpha(max(feasible) + ALPHA_GRID[-1] / 2**depth)
        can_rank = self.selector.tolerance == 0
        return feasible[max(feasible, key=lambda alpha: (can_rank * feasible[alpha].score, alpha))]

    def _evaluate_alpha(self, best: Candidate, alpha: float) -> Candidate:
        self.selector.store.load_best_weights(alpha)
        metrics = best.metrics if alpha == 1 else None
        return self._complete_metrics(best._replace(metrics=metrics, alpha=alpha))

    def _complete_metrics(self, candidate: Candidate) -> Candidate:
        """Add the current weights' retained metrics, and their validation metrics if missing."""
        assert candidate.alpha is not None
        metrics, examples, scale = candidate.metrics, None, candidate.logit_scale
        if metrics is None and self.selector.validate:
            metrics, examples, scale = self.selector.validate()
        retained = self.validate_retained().metrics if self.validate_retained else None
        scores = {key: m["score"] for key, m in (("score", metrics), ("retained", retained)) if m}
        self.selector.callback.handle_event(InterpolationEvent(candidate.alpha, scores, examples))
        return candidate._replace(metrics=metrics, retained_metrics=retained, logit_scale=scale)
