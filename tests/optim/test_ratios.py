import copy
import io
import random

import pytest
import timm.scheduler
import torch
import transformers
from open_clip_train.scheduler import cosine_lr
from tiny import build_model
from torch.optim import lr_scheduler

from clipld import Schedule, create_optimizer

LR_OPTIONS = {"lr": 1e-3, "visual_lr": 4e-3, "visual_layer_decay": 0.5, "text_layer_decay": 0.7}


def make_step_function(scheduler):
    return lambda step: scheduler.step()


SCHEDULERS = {
    "clipld": lambda optimizer: Schedule(optimizer, 10, 3).apply,
    "open_clip": lambda optimizer: cosine_lr(optimizer, 1e-3, 3, 10),
    "timm": lambda optimizer: timm.scheduler.CosineLRScheduler(optimizer, 10, warmup_t=3).step,
    "transformers": lambda optimizer: make_step_function(
        transformers.get_cosine_schedule_with_warmup(optimizer, 3, 10)
    ),
    "torch cosine": lambda optimizer: make_step_function(
        lr_scheduler.CosineAnnealingLR(optimizer, 10)
    ),
    "torch doubling": lambda optimizer: make_step_function(
        lr_scheduler.ExponentialLR(optimizer, 2)
    ),
    "torch one cycle": lambda optimizer: make_step_function(
        lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=10)
    ),
}


def get_learning_rates(optimizer):
    return torch.tensor([group["lr"] for group in optimizer.param_groups], dtype=torch.float64)


def reload_state(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    return optimizer


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("prepare", [lambda optimizer: optimizer, reload_state, copy.deepcopy])
def test_scheduler_sets_base_lr_and_preserves_ratios(name, prepare):
    optimizer = prepare(create_optimizer(build_model(), **LR_OPTIONS))
    reference = torch.optim.AdamW([torch.zeros(1)], lr=LR_OPTIONS["lr"])
    ratios = get_learning_rates(optimizer) / LR_OPTIONS["lr"]
    schedules = [(scheduled, SCHEDULERS[name](scheduled)) for scheduled in (optimizer, reference)]
    for step in range(1, 9):
        for scheduled, schedule in schedules:
            scheduled.step()
            schedule(step)
        torch.testing.assert_close(
            get_learning_rates(optimizer), ratios * get_learning_rates(reference), rtol=1e-9, atol=0
        )


@pytest.mark.parametrize("opt", ["timm/lamb", "timm/lookahead_adamw"])
def test_timm_optimizers_preserve_ratios(opt):
    optimizer = reload_state(create_optimizer(build_model(), opt=opt, **LR_OPTIONS))
    peak_lrs = get_learning_rates(optimizer)
    cosine_lr(optimizer, 1e-3, 2, 10)(0)
    torch.testing.assert_close(get_learning_rates(optimizer), peak_lrs / 2, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    "build_schedule",
    [
        lambda optimizer: make_step_function(
            lr_scheduler.CosineAnnealingLR(optimizer, 5, eta_min=1e-6)
        ),
        lambda optimizer: timm.scheduler.CosineLRScheduler(optimizer, 5, lr_min=1e-6).step,
    ],
)
def test_minimum_lr_is_not_treated_as_uniform_assignment(build_schedule):
    optimizer = create_optimizer(build_model(), **LR_OPTIONS)
    schedule = build_schedule(optimizer)
    for step in range(1, 6):
        optimizer.step()
        schedule(step)
    assert get_learning_rates(optimizer).tolist() == pytest.approx(
        [1e-6] * len(optimizer.param_groups)
    )


def test_scheduler_lr_above_base_lr_warns():
    optimizer = create_optimizer(build_model(), visual_lr=1e-3)
    with pytest.warns(UserWarning, match="100 times it"):
        cosine_lr(optimizer, 1e-3, 0, 10)(0)


def test_schedule_rejects_fractional_warmup():
    with pytest.raises(ValueError, match="must be integers"):
        Schedule(create_optimizer(build_model()), 100, warmup=0.1)


def test_manually_assigned_learning_rates_are_preserved():
    optimizer = create_optimizer(build_model(), lr=1, visual_lr=2, text_lr=2)
    optimizer.param_groups[-1]["lr"] = 2  # all are equal now, but not by a uniform assignment
    assert set(get_learning_rates(optimizer).tolist()) == {2}
    for index, group in enumerate(optimizer.param_groups):
        group["lr"] = index
    optimizer.step()
    assert get_learning_rates(optimizer).tolist() == list(range(len(optimizer.param_groups)))


def test_multiplied_lr_is_not_treated_as_uniform_assignment():
    model = build_model()
    model.logit_scale.requires_grad = False
    optimizer = create_optimizer(model, lr=1, visual_lr=4, text_lr=4)
    lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    assert set(get_learning_rates(optimizer).tolist()) == {2}


def test_layers_unfreeze_from_head_to_stem():
    optimizer = create_optimizer(build_model(), **LR_OPTIONS)
    schedule = Schedule(optimizer, steps=20, shape="const", unfreeze=12)
    peak_lrs, start_steps = get_learning_rates(optimizer), {}
    for step in range(13):
        schedule.apply(step)
        start_steps = {g["name"]: step for g in optimizer.param_groups if g["lr"]} | start_steps
    visual = [
        start_steps[f"visual.{name}"] for name in ("head", "block.2", "block.1", "block.0", "stem")
    ]
    assert visual == [0, 3, 6, 9, 12]
    text = [start_steps[f"text.{name}"] for name in ("head", "block.1", "block.0", "stem")]
    assert text == [0, 4, 8, 12]
    assert torch.equal(get_learning_rates(optimizer), peak_lrs)


@pytest.mark.parametrize("seed", range(8))
def test_restored_optimizer_resumes_exactly_and_lr_increases_toward_head(seed):
    rng = random.Random(seed)
    options = {"visual_layer_decay": rng.uniform(0.2, 1), "text_layer_decay": rng.uniform(0.2, 1)}
    options |= {
        "lr": rng.random(),
        "text_lr": rng.random(),
        "opt": rng.choice(["adamw", "timm/lamb"]),
    }
    model = build_model(vision={"layers": rng.randint(1, 12)}, custom_text=rng.random() < 0.5)

    def run_step(model, optimizer):
        optimizer.zero_grad()
        sum(p.sin().sum() for p in model.parameters()).backward()
        optimizer.step()

    optimizer = create_optimizer(model, **options)
    for tower in ("visual", "text"):
        tower_lrs = [
            group["lr"] for group in optimizer.param_groups if group["name"].startswith(tower)
        ]
        assert tower_lrs == sorted(tower_lrs)
    run_step(model, optimizer)
    restored_model = copy.deepcopy(model)
    restored = create_optimizer(restored_model, **options)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run_step(model, optimizer)
    run_step(restored_model, restored)
    assert all(map(torch.equal, model.parameters(), restored_model.parameters()))
