import pytest
import torch
from open_clip_train import scheduler

from clipld.optim.schedule import Schedule


@pytest.mark.parametrize("shape", ["cosine", "const"])
@pytest.mark.parametrize("warmup", [0, 3, 12])
def test_each_group_matches_open_clip_schedule(shape, warmup):
    def build_sgd(*lrs):
        return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in lrs])

    optimizer = build_sgd(1.0, 0.25, 0.0)
    schedule = Schedule(optimizer, 12, warmup, shape)
    reference = getattr(scheduler, f"{shape}_lr")(build_sgd(1.0), 1.0, warmup, 12)
    for step in range(12):
        schedule.apply(step)
        expected = [reference(step), reference(step) / 4, 0]
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(expected)


def test_trapezoid_is_constant_until_half_of_steps():
    schedule = Schedule(torch.optim.SGD([torch.zeros(1)]), 8, warmup=2, shape="trapezoid")
    assert [schedule.apply(step) for step in range(10)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    schedule.warmup = 6
    assert [schedule.apply(step) for step in range(5, 9)] == [1, 1, 0.5, 0]
