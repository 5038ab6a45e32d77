"""WiSE-FT, on a model that forgets its classes when it is fine-tuned on swapped labels."""

import json
import math
import shutil
from unittest.mock import Mock

import pytest
import tiny
import torch

import clipld
from clipld.cli.main import run_command
from clipld.config.schema import RetainConfig
from clipld.evaluation.validator import ValidationResult
from clipld.model.saving import read_training_weights
from clipld.training.events import CallbackList
from clipld.training.model_store import Candidate
from clipld.training.selection import ModelSelector
from clipld.training.weight_interpolation import WeightInterpolator


@pytest.fixture(scope="module")
def swapped_label_table(class_directory, tmp_path_factory):
    names = dict(zip(tiny.COLORS, ["green", "red", "blue", "grey"], strict=True))
    rows = [(image, names[image.parent.name]) for image in sorted(class_directory.glob("*/*.png"))]
    return tiny.write_table(tmp_path_factory.mktemp("swap") / "t.csv", rows, ("picture", "label"))


@pytest.fixture
def train_on_swapped_labels(train_model, pretrained_model_name, swapped_label_table, val_directory):
    flags = {
        "model": pretrained_model_name,
        "train_data": swapped_label_table,
        "val_data": swapped_label_table,
        "max_steps": 30,
    }
    flags |= {"csv_img_key": "picture", "retain_data": val_directory, "lr": 2e-3}
    return lambda **overrides: train_model(**flags | overrides)


def test_saved_interpolation_is_within_allowance_and_reproduces_scores(
    train_on_swapped_labels, pretrained_model_name, val_directory, capsys
):
    result = train_on_swapped_labels(retain_allowance=30)
    events_by_alpha = {event["share"]: event for event in tiny.read_events(result, "mix")}
    assert events_by_alpha[1]["retained"] < result.retained_before["score"] - 30
    assert result.retained_after["score"] >= result.retained_before["score"] - 30
    assert 0 < result.selected_share < 1

    initial, tuned = (
        tiny.load_initial_weights(pretrained_model_name),
        read_training_weights(result.folder / "unmixed"),
    )
    expected = {name: initial[name].lerp(tuned[name], result.selected_share) for name in initial}
    assert tiny.are_weights_equal(read_training_weights(result.model_path), expected)
    capsys.readouterr()
    run_command(
        "evaluate", tiny.format_flags(model=result.model_path, val_data=val_directory, json=True)
    )
    assert json.loads(capsys.readouterr().out) == result.retained_after


def test_select_last_evaluates_retained_data_without_interpolating(train_on_swapped_labels):
    result = train_on_swapped_labels(select="last")
    assert result.retained_after["score"] < result.retained_before["score"] - 30
    baseline = train_on_swapped_labels(select="last", retain_data=None)
    assert tiny.are_weights_equal(
        tiny.read_weights(result.model_path), tiny.read_weights(baseline.model_path)
    )


def test_fixed_alpha_needs_no_data_and_resume_does_not_reapply_it(train_model, model_name):
    flags = {"val_fraction": 0, "save_every_n_steps": 2, "mix": 0.25}
    result = train_model(**flags)
    initial, tuned = (
        tiny.load_initial_weights(model_name),
        tiny.read_weights(result.folder / "unmixed"),
    )
    expected = {name: initial[name].lerp(tuned[name], 0.25) for name in initial}
    assert tiny.are_weights_equal(tiny.read_weights(result.model_path), expected)

    shutil.rmtree(max(result.folder.glob("checkpoints/*")))  # simulates a kill before the last save
    assert train_model(**flags, resume=result.folder).selected_share == 0.25
    assert tiny.are_weights_equal(tiny.read_weights(result.model_path), expected)


@pytest.mark.parametrize("can_rank", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_search_selects_best_feasible_alpha(seed, can_rank):
    torch.manual_seed(seed)
    loaded_alphas, scores, retained_scores = [0.0], {0.0: 10, 1.0: 70}, {}

    def validate_task():
        score = scores[loaded_alphas[-1]] = 100 * torch.rand(()).item()
        return ValidationResult({"score": score}, [])

    def validate_retained():
        alpha = loaded_alphas[-1]
        retained_scores[alpha] = 80 - alpha * 4 * torch.rand(()).item()
        return ValidationResult({"score": retained_scores[alpha]}, [])

    store = Mock(load_best_weights=lambda alpha=1.0: loaded_alphas.append(alpha))
    selector = ModelSelector(store, validate_task, 0 if can_rank else math.inf, CallbackList())
    selector.initial_metrics, selector.best_candidate = {"score": 10}, Candidate(5, {"score": 70})
    interpolator = WeightInterpolator(RetainConfig(retain_data="data"), selector, validate_retained)
    interpolator.evaluate_initial_model()
    interpolator.interpolate_best_model()
    feasible = [alpha for alpha, score in retained_scores.items() if score >= 79]
    expected = max(feasible, key=scores.get if can_rank else None)
    assert selector.best_candidate.alpha == loaded_alphas[-1] == expected


def test_mix_requires_pretrained_weights(train_model):
    with pytest.raises(clipld.InputError, match=r"--mix 0\.5 requires a pretrained"):
        train_model(from_scratch=True, mix=0.5)
