"""Hyperparameter search with Optuna: TPE sampling and median pruning.

The study is rebuilt from the trials for every query, so a sweep stores no other search state.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState, create_trial

LR_RANGE_FACTOR = 4  # learning rates range from initial / factor to initial * factor
DECAY_RADIUS = 0.15  # layer decays range from initial - radius to initial + radius

_STATES = {"running": TrialState.RUNNING, "completed": TrialState.COMPLETE}
_STORED_KEYS = ("number", "params", "status", "steps", "scores", "score")  # in sweep.json


@dataclass
class Trial:
    number: int
    params: dict[str, float]
    status: str = "running"  # then "completed", "pruned" or "diverged"
    steps: int = 0
    scores: list[tuple[int, float]] = field(default_factory=list)  # (step, validation score)
    score: float | None = None  # of the saved model, if the trial completed

    def to_stored(self) -> dict[str, Any]:
        values = self.number, self.params, self.status, self.steps, self.scores, self.score
        return dict(zip(_STORED_KEYS, values, strict=True))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(*(stored[key] for key in _STORED_KEYS))


@dataclass
class HyperparameterSearch:
    initial_params: dict[str, float]  # trial 0, and the center of the search space
    trials: list[Trial]
    seed: int

    @property
    def best_trial(self) -> Trial | None:
        """The best completed trial. The earliest wins a tie, which favors the defaults."""
        completed = (trial for trial in self.trials if trial.status == "completed")
        return max(completed, key=lambda trial: trial.score or 0.0, default=None)

    def propose_trial(self) -> Trial:
        if not self.trials:
            return Trial(0, self.initial_params)
        params = self._build_study().ask(self._build_search_space()).params
        return Trial(len(self.trials), {key: float(f"{v:.3g}") for key, v in params.items()})

    def get_pruning_threshold(self) -> float | None:
        """Return the completed trials' median score at this step if it prunes the running trial."""
        study = self._build_study()
        if not study.pruner.prune(study, running := study.trials[-1]):
            return None
        completed = study.get_trials(states=[TrialState.COMPLETE])
        scores = [t.intermediate_values.get(running.last_step or 0, np.nan) for t in completed]
        return float(np.nanmedian(scores))

    def _build_search_space(self) -> dict[str, Any]:
        return {
            key: FloatDistribution(value / LR_RANGE_FACTOR, value * LR_RANGE_FACTOR, log=True)
            if key.endswith("_lr")
            else FloatDistribution(
                max(value / 2, value - DECAY_RADIUS), min(1, value + DECAY_RADIUS)
            )
            for key, value in self.initial_params.items()
        }

    def _build_study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = (self.seed * 1000 + len(self.trials)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, seed=seed)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
        study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        space = self._build_search_space()
        for trial in self.trials:
            # Clamp, because rounding may have moved a value outside its range.
            params = {k: min(max(v, space[k].low), space[k].high) for k, v in trial.params.items()}
            frozen_trial = create_trial(
                # A diverged trial counts as pruned, because Optuna ignores failed trials.
                state=_STATES.get(trial.status, TrialState.PRUNED),
                value=trial.score,
                params=params,
                distributions=space,
                intermediate_values={} if trial.status == "diverged" else dict(trial.scores),
            )
            study.add_trial(frozen_trial)
        return study
