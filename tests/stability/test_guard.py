import copy
import math

import numpy as np
import pytest
import tiny
import torch

from clipld import AutoClip, Guard, InputError, create_optimizer


def simulate_stable_norms(seed, steps=400):
    """Return gradient norms with a decaying trend and the log-normal noise of small batches."""
    rng = np.random.default_rng(seed)
    trend = 10 ** rng.uniform(-3, 3) * (0.1 + np.exp(-np.arange(steps) / rng.uniform(5, 200)))
    return trend * rng.lognormal(0, rng.uniform(0.1, 1), steps)


@pytest.mark.parametrize("seed", range(20))
def test_auto_clip_clips_under_5_percent_of_stable_steps(seed):
    clip = AutoClip()
    assert np.mean([norm > clip(norm) for norm in simulate_stable_norms(seed)]) < 0.05


@pytest.mark.parametrize("spike_step", [1, 2, 5, 60])
def test_spike_is_clipped_and_does_not_raise_limit(spike_step):
    clip = AutoClip()
    for step in range(spike_step):
        clip(10 + step % 3)
    before = clip.current_limit
    assert clip(1100) == before == clip.current_limit < 40


def test_first_step_spike_is_clipped_and_affects_only_next_limit():
    clip = AutoClip()
    assert [clip(norm) < 30 for norm in (1000, 10, 10)] == [True, False, True]


def test_limit_adapts_to_sustained_increase_and_decrease():
    clip = AutoClip()
    for level in (1, 100, 0, 0.01):
        clipped = [level > clip(level) for _ in range(60)]
        assert sum(clipped) <= 6
    assert clip.current_limit < 0.1


def run_forward_backward(model):
    images, texts, scale = model(torch.randn(4, 3, 32, 32), torch.randint(99, (4, 16)))
    loss = (scale * images * texts).sum()
    loss.backward()
    return loss


@pytest.mark.parametrize("limit", [0, 1e-3, 1e6])
def test_fixed_limit_matches_torch_clip_grad_norm(limit):
    model = tiny.build_model()
    reference, initial = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizers = [
        create_optimizer(clip_model, lr=1, opt="timm/sgd", weight_decay=0)
        for clip_model in (model, reference)
    ]
    losses = []
    for clip_model in (model, reference):
        torch.manual_seed(0)
        losses.append(run_forward_backward(clip_model))
    report = Guard(optimizers[0], limit).step(losses[0])
    visual_norm = torch.nn.utils.get_total_norm([p.grad for p in reference.visual.parameters()])
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), limit or math.inf)
    optimizers[1].step()
    assert (report.grad_norm, report.tower_norms["visual"]) == pytest.approx(
        (norm.item(), visual_norm.item()), rel=1e-4
    )
    assert report.clipped == (limit == 1e-3)
    assert tiny.compute_distance(
        model.state_dict(), reference.state_dict()
    ) < 1e-2 * tiny.compute_distance(initial, reference.state_dict())


@pytest.mark.parametrize("non_finite_tensor", ["loss", "gradient"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_step_leaves_state_unchanged(non_finite_tensor, value):
    model = tiny.build_model()
    guard = Guard(create_optimizer(model))
    assert not guard.step(run_forward_backward(model)).skipped

    def copy_state():
        return copy.deepcopy(
            [model.state_dict(), guard.optimizer.state_dict()["state"], guard.state_dict()]
        )

    before, loss = copy_state(), run_forward_backward(model)
    (loss if non_finite_tensor == "loss" else model.visual.proj.grad[0, 0]).data.fill_(value)
    assert guard.step(loss).skipped
    torch.testing.assert_close(copy_state(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_guard_rejects_invalid_clip():
    with pytest.raises(InputError, match="auto"):
        Guard(create_optimizer(tiny.build_model()), "zclip")
