import math
from unittest.mock import Mock

import pytest
import tiny
from torch import nn

import clipld
from clipld.evaluation.validator import ValidationResult
from clipld.training.events import CallbackList
from clipld.training.selection import ModelSelector
from clipld.training.step import TrainStep
from clipld.training.weight_average import WeightAverage


@pytest.mark.parametrize(
    ("scores", "tolerance", "expected_step", "expected_directories"),
    [
        ([10, 30, 20], 0, 1, {"model"}),
        ([10, 30, 30, 20], 0, 2, {"model"}),
        ([10, 10, 10], 0, 2, {"model"}),
        ([50, 30, 40], 0, 0, {"model", "last"}),
        ([50, 30, 20], math.inf, 2, {"model"}),
        ([50, 70, 55], 20, 2, {"model"}),
        ([50, 35, 20], 20, 1, {"model"}),
        ([100, 40, 25], 20, 0, {"model", "last"}),
    ],
)
def test_selector_saves_latest_candidate_within_tolerance_of_best(
    scores, tolerance, expected_step, expected_directories
):
    store = Mock(best_directory="model", last_directory="last")
    validate = Mock(side_effect=[ValidationResult({"score": score}, []) for score in scores])
    selector = ModelSelector(store, validate, tolerance, CallbackList())
    for step in range(len(scores)):
        selector.evaluate_candidate(step)
    selector.finish_selection(WeightAverage(nn.Identity(), enabled=False))
    saved_steps = {call.args[1]: call.args[0].step for call in store.save_candidate.call_args_list}
    assert selector.best_candidate[:2] == (expected_step, {"score": scores[expected_step]})
    assert saved_steps["model"] == expected_step
    assert set(saved_steps) == expected_directories


def test_non_finite_weights_are_never_saved(train_model, model_name, tmp_path, monkeypatch):
    run_step = TrainStep.run_step

    def run_step_and_inject_nan(self, batch):
        report = run_step(self, batch)  # a finite step, so only the weights reveal the fault
        self.executor.model.clip.visual.proj.data[0, 0] = math.nan
        return report

    monkeypatch.setattr(TrainStep, "run_step", run_step_and_inject_nan)
    with pytest.raises(clipld.TrainingError, match="weights or embeddings are NaN or infinite"):
        train_model(max_steps=1, select="last", name="run")
    saved = tiny.read_weights(tmp_path / "logs/run/model")
    assert tiny.are_weights_equal(saved, tiny.load_initial_weights(model_name))
