import json
from itertools import count

import pytest
import tiny
import yaml

import clipld
from clipld.cli.main import run_command
from clipld.evaluation.validator import ValidationResult, Validator


@pytest.fixture
def run_sweep(default_flags, val_directory):
    flags = default_flags | {
        "val_data": val_directory,
        "max_steps": 6,
        "name": "sweep",
        "budget": 4,
    }
    return lambda **overrides: run_command("sweep", tiny.format_flags(**flags | overrides))


def read_sweep(tmp_path, name="sweep"):
    return json.loads((tmp_path / "logs" / name / "sweep.json").read_text())


def test_sweep_stays_within_budget_and_best_yaml_reproduces_best_trial(run_sweep, tmp_path):
    assert run_sweep() == 0
    directory, sweep = tmp_path / "logs/sweep", read_sweep(tmp_path)
    default_trial, *other_trials = trials = sweep["trials"]
    assert default_trial["params"]["visual_lr"] == default_trial["params"]["text_lr"] == 1e-3
    assert len({str(trial["params"]) for trial in trials}) == len(trials) > 3
    assert sum(trial["steps"] for trial in trials) <= 4 * 6
    assert any(trial["status"] == "pruned" and trial["steps"] < 6 for trial in other_trials)
    best = trials[sweep["best"]]
    assert best["score"] == max(t["score"] for t in trials if t["status"] == "completed")
    assert yaml.safe_load((directory / "best.yaml").read_text()).items() >= best["params"].items()
    assert len(list(directory.glob("**/*.safetensors"))) == 1
    assert (directory / "report.html").exists()

    repeated = clipld.finetune(config=directory / "best.yaml")
    assert tiny.are_weights_equal(
        tiny.read_weights(repeated.model_path), tiny.read_weights(directory / "model")
    )


def test_interrupted_sweep_resumes_to_equal_trials(run_sweep, tmp_path, monkeypatch, capsys):
    assert run_sweep(name="uninterrupted", budget=3) == 0
    compute_metrics, calls = Validator.evaluate_model, count(1)

    def interrupt_validation(*args):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return compute_metrics(*args)

    monkeypatch.setattr(Validator, "evaluate_model", interrupt_validation)
    assert run_sweep(budget=3) == 130
    assert run_sweep(budget=3, seed=1) == 2
    assert "--seed was 0 and is 1" in capsys.readouterr().err
    assert run_sweep(budget=3) == 0
    assert read_sweep(tmp_path) == read_sweep(tmp_path, "uninterrupted")


def test_diverged_trials_are_recorded(run_sweep, tmp_path, capsys):
    assert run_sweep(lr=1e30, budget=2, lock_text=True) == 1
    assert "Every trial diverged" in capsys.readouterr().err
    trials = read_sweep(tmp_path)["trials"]
    assert [trial["status"] for trial in trials] == ["diverged"] * len(trials)
    assert len(trials) > 1
    assert trials[1]["params"].keys() == {"visual_lr", "visual_layer_decay"}


def test_sweep_requires_validation_set_and_own_directory(run_sweep, train_model, tmp_path, capsys):
    assert run_sweep(val_data=None, val_fraction=0) == 2
    assert not (tmp_path / "logs").exists()
    train_model(name="sweep")
    assert run_sweep() == 2
    assert "holds a run" in capsys.readouterr().err


def test_sweep_promotes_highest_scoring_trial_and_reports_pruning(
    run_sweep, tmp_path, monkeypatch, capsys
):
    directory, scores = tmp_path / "logs/sweep", [50.0, 40.0, 70.0, 65.0]  # by trial number

    def get_trial_score(*_):
        return ValidationResult({"score": scores[len(list(directory.glob("trials/*"))) - 1]}, [])

    monkeypatch.setattr(Validator, "evaluate_model", get_trial_score)
    assert run_sweep() == 0
    sweep, stdout = read_sweep(tmp_path), capsys.readouterr().out
    statuses = ["completed", "pruned", "completed", "completed"]
    assert [trial["status"] for trial in sweep["trials"]] == statuses
    assert [tiny.read_summary(directory / f"trials/{n}")["status"] for n in range(4)] == statuses
    assert "Trial 1 pruned at step 2: score 40.00 is below the median, 50.00." in stdout
    assert "failed" not in stdout

    assert sweep["best"] == 2  # neither the first nor the last completed trial
    assert "Trial 2 is the best, with a score of 70.00" in stdout
    best_config = yaml.safe_load((directory / "best.yaml").read_text())
    assert best_config.items() >= sweep["trials"][2]["params"].items()
    repeated = clipld.finetune(config=directory / "trials/2/config.yaml", logs=tmp_path)
    assert tiny.are_weights_equal(
        tiny.read_weights(repeated.model_path), tiny.read_weights(directory / "model")
    )
