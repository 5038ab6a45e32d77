import pytest
import tiny
import torch
from torch import nn

from clipld.training.model_store import Candidate
from clipld.training.selection import ModelSelector
from clipld.training.weight_average import WeightAverage


@pytest.mark.parametrize("steps", [30, 3000])
def test_ema_lags_by_one_sixth_of_any_run_length(steps):
    model = nn.Linear(1, 1, bias=False)
    average = WeightAverage(model, enabled=True)
    for step in range(1, steps + 1):
        model.weight.data.fill_(step)
        average.update_average(step)
    with average.swap_into_model():
        assert model.weight.item() == pytest.approx(steps * 5 / 6, rel=0.03)
    assert model.weight.item() == steps


def test_ema_is_saved_if_it_scores_highest(train_model, val_directory, monkeypatch):
    flags = {"val_data": val_directory, "max_steps": 3, "lr_scheduler": "const", "warmup": 0}
    raw_weights = [
        tiny.read_weights(train_model(**flags | {"max_steps": n}, select="last").model_path)
        for n in (1, 2, 3)
    ]
    monkeypatch.setattr(
        ModelSelector,
        "_validate",
        lambda _, step, weights: Candidate(step, {"score": step + (weights == "average")}, weights),
    )
    result = train_model(**flags)
    assert (result.selected_step, result.selected_weights) == (3, "average")
    coefficients = [(n**5 - (n - 1) ** 5) / 3**5 for n in (1, 2, 3)]
    expected = {
        name: sum(
            coefficient * weights[name]
            for coefficient, weights in zip(coefficients, raw_weights, strict=True)
        )
        for name in raw_weights[0]
    }
    torch.testing.assert_close(tiny.read_weights(result.model_path), expected)
