import pytest

from clipld.config.defaults import (
    BASE_LAYER_DECAY,
    BASE_LR,
    DataProperties,
    ModelProperties,
    resolve_learning_rates,
    resolve_schedule,
)
from clipld.config.schema import LearningRateConfig, ScheduleConfig

VIT_B = ModelProperties(87_849_216, {"visual": 12, "text": 12}, (), has_lora=False)
VIT_L = ModelProperties(303_966_208, {"visual": 24, "text": 12}, (), has_lora=False)


def test_larger_model_gets_lower_lr_and_equal_total_decay():
    rates = resolve_learning_rates(LearningRateConfig(), VIT_L, 32)
    assert rates.lr == pytest.approx(BASE_LR * 768 / 1024, rel=0.05)
    assert rates.visual_layer_decay**24 == pytest.approx(BASE_LAYER_DECAY**12, rel=0.02)
    assert rates.text_layer_decay == BASE_LAYER_DECAY


@pytest.mark.parametrize(("batch_size", "factor"), [(8, 0.5), (32, 1), (128, 2), (32768, 2)])
def test_lr_scales_with_batch_size_up_to_limit(batch_size, factor):
    assert resolve_learning_rates(LearningRateConfig(), VIT_B, batch_size).lr == pytest.approx(
        factor * BASE_LR
    )


def test_explicit_lr_applies_to_randomly_initialized_parts():
    model = VIT_B._replace(random_init_parts={"heads", "text"})
    default, explicit = (
        resolve_learning_rates(LearningRateConfig(lr=lr), model, 32) for lr in (None, 1e-5)
    )
    assert default.head_lr > default.text_lr > default.lr
    assert (explicit.lr, explicit.text_lr, explicit.head_lr, explicit.text_layer_decay) == (
        1e-5,
        None,
        None,
        1,
    )


@pytest.mark.parametrize(
    ("steps_per_epoch", "explicit", "steps", "warmup"),
    [
        (1, {}, 10, 1),
        (40, {}, 120, 12),
        (10**5, {}, 10**5, 2000),
        (40, {"epochs": 2}, 80, 8),
        (40, {"epochs": 2, "max_steps": 5}, 5, 0),
        (1, {"quick": True}, 10, 1),
        (400, {"quick": True}, 140, 14),
        (10**4, {"quick": True}, 2000, 200),
        (40, {"quick": True, "epochs": 2}, 80, 8),
    ],
)
def test_step_count_and_warmup_scale_with_dataset_size(steps_per_epoch, explicit, steps, warmup):
    data = DataProperties(steps_per_epoch, steps_per_epoch * 32 // 5, 100, is_labelled=False)
    schedule = resolve_schedule(ScheduleConfig(**explicit), data, 32)
    assert (schedule.max_steps, schedule.warmup) == (steps, warmup)
    assert steps / 10 <= schedule.eval_every_n_steps <= steps


def test_short_quick_run_without_validation_saves_only_at_end():
    data = DataProperties(
        steps_per_epoch=60, image_count=2000, validation_image_count=0, is_labelled=True
    )
    schedule = resolve_schedule(ScheduleConfig(quick=True), data, 32)
    assert schedule.eval_every_n_steps == schedule.max_steps == 160
