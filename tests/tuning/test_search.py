import json

import pytest

from clipld.tuning.search import HyperparameterSearch, Trial

PARAMS = {"visual_lr": 1e-5, "visual_layer_decay": 0.9}


@pytest.mark.parametrize(("score", "expected"), [(49.0, 50.0), (51.0, None)])
def test_pruning_threshold_is_median_of_completed_trials(score, expected):
    trials = [
        Trial(number, PARAMS, "completed", 20, [(10, early_score), (20, 95.0)], 95.0)
        for number, early_score in enumerate((40.0, 50.0, 90.0))
    ]
    trials += [Trial(3, PARAMS, "pruned", 10, [(10, 1.0)]), Trial(4, PARAMS, scores=[(10, score)])]
    search = HyperparameterSearch(PARAMS, trials, seed=0)
    assert search.get_pruning_threshold() == expected
    assert search.best_trial is trials[0]


def test_trial_round_trips_through_stored_keys():
    stored = {"number": 1, "params": PARAMS, "status": "completed"}
    stored |= {"steps": 20, "scores": [[20, 95.0]], "score": 96.0}
    trial = Trial.from_stored(json.loads(json.dumps(stored)))
    assert (trial.steps, trial.score, trial.to_stored()) == (20, 96.0, stored)
