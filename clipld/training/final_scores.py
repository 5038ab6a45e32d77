"""The scores that a run reports, where those of model selection are approximate or absent."""

from collections.abc import Callable
from dataclasses import dataclass, field

from clipld.evaluation.metrics import Metrics
from clipld.evaluation.validator import ValidationResult
from clipld.training.selection import ModelSelector

type Evaluations = dict[str, Callable[[], ValidationResult]]  # by key in summary.json


@dataclass
class FinalScorer:
    """Runs after the last checkpoint, because it overwrites the weights. It has no stored state."""

    selector: ModelSelector
    initial_evaluations: Evaluations  # of the initial model
    saved_evaluations: Evaluations  # of model/
    metrics: dict[str, Metrics] = field(default_factory=dict)

    def score_saved_model(self) -> None:
        store, best = self.selector.store, self.selector.best_candidate
        results: dict[str, ValidationResult] = {}
        for alpha, evaluations in ((0.0, self.initial_evaluations), (1.0, self.saved_evaluations)):
            if evaluations:
                store.load_best_weights(alpha)
            results |= {key: evaluate() for key, evaluate in evaluations.items()}
        if best and store.has_legacy_format():  # a resumed run found no better weights to save
            store.load_best_weights()
            scale = results["after"].logit_scale if "after" in results else None
            self.selector.save_as_best(best._replace(logit_scale=scale))
        self.metrics = {key: result.metrics for key, result in results.items()}
