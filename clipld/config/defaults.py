"""Resolves the defaults that depend on the model and the data. docs/defaults.md has the reasons."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from clipld.config.schema import LearningRateConfig, OptimizerConfig, RetainConfig, ScheduleConfig
from clipld.errors import InputError, format_count

logger = logging.getLogger(__name__)

# For a ViT-B (12 blocks, 88 million parameters) at batch size 32.
BASE_LR, BASE_LAYER_DECAY = 6e-5, 0.75
QUICK_LR, QUICK_LAYER_DECAY = 2.5e-5, 0.9
LORA_LR_FACTOR = 30
RANDOM_TOWER_LR, RANDOM_HEAD_LR = 5e-4, 1e-3
QUICK_CAPTION_STEPS, QUICK_CLASS_STEPS = 140, 160  # about equal in FLOPs
SAVE_COST_IN_IMAGES = 100  # saving a model takes about as long as evaluating this many images


class ModelProperties(NamedTuple):
    visual_parameter_count: int
    block_counts: dict[str, int]  # by tower
    random_init_parts: Collection[str]  # a subset of "visual", "text" and "heads"
    has_lora: bool = False
    towers_with_head: Collection[str] = ("visual", "text")
    supports_low_resolution: bool = True
    supports_backward_skip: bool = True


class DataProperties(NamedTuple):
    steps_per_epoch: int
    image_count: int
    validation_image_count: int
    is_labelled: bool


class ResolvedSchedule(NamedTuple):
    """The optional fields of a `ScheduleConfig`, once none of them is None."""

    max_steps: int
    warmup: int
    lr_scheduler: str
    eval_interval: int
    low_resolution_steps: int
    backward_skip: float

    @classmethod
    def from_config(cls, config: Any) -> "ResolvedSchedule":
        resolved = config.max_steps, config.warmup, config.lr_scheduler, config.eval_every_n_steps
        low_resolution_steps = int((config.low_res_fraction or 0) * config.max_steps)
        return cls(*resolved, low_resolution_steps, config.backward_skip or 0.0)


def get_default_val_fraction(image_count: int) -> float:
    """Hold out 10%, up to 2,000 images: more would cost time and barely reduce the variance."""
    return min(0.1, 2000 / image_count)


def resolve_learning_rates(
    rates: LearningRateConfig, model: ModelProperties, batch_size: int, quick: bool = False
) -> LearningRateConfig:
    """Fill the unset rates. An explicit `lr` also applies to randomly initialized parts."""
    base_lr, base_decay = (QUICK_LR, QUICK_LAYER_DECAY) if quick else (BASE_LR, BASE_LAYER_DECAY)
    for tower, block_count in model.block_counts.items():
        # The total decay from head to stem is independent of depth. Random weights get none.
        decay = (
            1.0 if tower in model.random_init_parts else base_decay ** (12 / max(12, block_count))
        )
        rates = fill_unset(rates, **{f"{tower}_layer_decay": round(decay, 3)})
    if rates.lr is not None:
        return rates
    random_towers = [tower for tower in model.block_counts if tower in model.random_init_parts]
    if len(random_towers) == 2:
        return replace(rates, lr=RANDOM_TOWER_LR)
    if "heads" in model.random_init_parts and (rates.visual_lr, rates.text_lr) == (None, None):
        rates = fill_unset(rates, head_lr=RANDOM_HEAD_LR)
    batch_factor = min(2, (batch_size / 32) ** 0.5)
    size_factor = min(1, (88e6 / model.visual_parameter_count) ** 0.25)  # about 1 / width
    lr = base_lr * batch_factor * size_factor * (LORA_LR_FACTOR if model.has_lora else 1)
    tower_rates = {f"{tower}_lr": RANDOM_TOWER_LR for tower in random_towers}
    return fill_unset(rates, lr=float(f"{lr:.2g}"), **tower_rates)


def resolve_optimizer(config: OptimizerConfig, steps: int) -> OptimizerConfig:
    """Give AdamW CLIP's hyperparameters. A timm optimizer keeps its own defaults."""
    if config.opt == "adamw":  # momentum with a horizon above 5% of the run lags behind
        config = fill_unset(config, beta1=round(min(0.9, max(0.6, 1 - 20 / steps)), 2), eps=1e-6)
    if (config.beta1, config.beta2) != (None, None):  # optimizers take the betas as a pair
        config = fill_unset(config, beta1=0.9, beta2=0.98)
    return config


def resolve_retention(config: RetainConfig, has_checkpoint: bool, select: str) -> RetainConfig:
    """Set `mix` to 1 where the retained data is only evaluated, with no search for alpha."""
    if config.imagenet_val and config.retain_data:
        raise InputError("--imagenet-val and --retain-data are mutually exclusive. Drop one.")
    if config.mix not in (None, 1) and not has_checkpoint:
        raise InputError(f"--mix {config.mix:g} requires a pretrained CLIP checkpoint. Drop --mix.")
    can_search = config.retain_data and has_checkpoint and select == "best"
    config = replace(config, retain_data=config.retain_data or config.imagenet_val)
    if config.retain_data and not can_search:
        config = fill_unset(config, mix=1.0)
    return replace(config, imagenet_val=None)


def resolve_schedule(
    config: ScheduleConfig, data: DataProperties, batch_size: int
) -> ScheduleConfig:
    epochs = config.epochs or min(10, math.ceil(100 / data.steps_per_epoch))
    steps = config.max_steps or epochs * data.steps_per_epoch
    if config.quick and not (config.max_steps or config.epochs):
        min_steps = QUICK_CLASS_STEPS if data.is_labelled else QUICK_CAPTION_STEPS
        # One pass over the distinct images, not over the rows.
        steps = max(data.image_count // batch_size, min(min_steps, 10 * data.steps_per_epoch))
    if config.warmup is not None and config.warmup > steps:
        logger.warning(
            f"--warmup {config.warmup} exceeds the run's {format_count(steps, 'step')}, so the "
            "learning rate never reaches its peak. Omit it to warm up for 10% of the run."
        )
    if config.unfreeze_steps >= steps:
        raise InputError(
            f"--unfreeze-steps {config.unfreeze_steps} must be below the run's "
            f"{format_count(steps, 'step')}. Lower it, or use --lock-image and --lock-text."
        )
    # Evaluating an image costs a third of training on it, so validation takes 1/9 of the run.
    interval_samples = 3 * max(1, data.validation_image_count)
    if config.quick:  # a candidate is checked and saved even without a validation set
        interval_samples = 30 * max(SAVE_COST_IN_IMAGES, data.validation_image_count)
    interval = math.ceil(steps / min(10, max(1, steps * batch_size // interval_samples)))
    if config.val_frequency is not None:
        interval = config.val_frequency * data.steps_per_epoch or steps
    config = fill_unset(config, lr_scheduler="trapezoid" if config.quick else "cosine")
    warmup = min(2000, steps // 10)
    return fill_unset(config, max_steps=steps, warmup=warmup, eval_every_n_steps=interval)


def fill_unset[Section](section: Section, **defaults: Any) -> Section:
    """Return `section` with `defaults` in those of its fields that are None."""
    unset = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return replace(section, **unset)  # type: ignore[type-var]
