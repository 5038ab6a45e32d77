"""The `--quick` preset, expressed as values of other options. docs/speed.md has the reasons."""

import logging
import math
from dataclasses import replace
from typing import Any

from clipld.config.defaults import ModelProperties, fill_unset
from clipld.config.parsing import format_flag_name
from clipld.config.schema import FreezeConfig, ModelConfig, ScheduleConfig

logger = logging.getLogger(__name__)

FROZEN_BLOCK_FRACTIONS = {"visual": 1 / 4, "text": 1 / 2}  # the stem is frozen too
LOW_RES_FRACTION, BACKWARD_SKIP = 0.67, 0.75
_LOCK_OPTIONS = {
    "visual": ("lock_image", "lock_image_unlocked_groups"),
    "text": ("lock_text", "lock_text_unlocked_layers"),
}


def infer_quick_locks(freeze: FreezeConfig) -> FreezeConfig:
    """Lock each tower that has a count of unlocked layers: --quick needs no separate lock flag."""
    locks = [lock for lock, count in _LOCK_OPTIONS.values() if getattr(freeze, count) is not None]
    return fill_unset(freeze, **dict.fromkeys(locks, True))


def apply_quick_locks(freeze: FreezeConfig, model: ModelProperties) -> FreezeConfig:
    """Freeze the low layers of each pretrained, supported tower that has no explicit lock flag."""
    for tower, (lock, count) in _LOCK_OPTIONS.items():
        blocks = math.ceil(model.block_counts[tower] * (1 - FROZEN_BLOCK_FRACTIONS[tower]))
        if blocks and getattr(freeze, lock) is None and tower not in model.random_init_parts:
            unlocked_count = blocks + (tower in model.towers_with_head)
            options: dict[str, Any] = {lock: True, count: unlocked_count}
            freeze = replace(freeze, **options)
    return freeze


def resolve_approximations(
    schedule: ScheduleConfig, model_config: ModelConfig, model: ModelProperties, is_frozen: bool
) -> ScheduleConfig:
    """Resolve --low-res-fraction and --backward-skip, and unset those that the tower rules out."""

    def resolve_option(name: str, preset: float | None, is_supported: bool, tower: str) -> Any:
        value = getattr(schedule, name)
        if is_supported and not is_frozen:
            return preset if value is None and schedule.quick else value
        if value:
            logger.warning(f"{format_flag_name(name)} {value:g} is ignored: it requires {tower}.")
        return None

    # Random attention has no dominant tokens, and a forced size or dropout may leave too few.
    has_forced_tokens = model_config.force_image_size or model_config.force_patch_dropout
    skip = None if has_forced_tokens or "visual" in model.random_init_parts else BACKWARD_SKIP
    fraction = resolve_option(
        "low_res_fraction", LOW_RES_FRACTION, model.supports_low_resolution, "a trainable plain ViT"
    )
    tower = "a trainable ViT with class token or SigLIP pooling, on the fast path"
    skip = resolve_option("backward_skip", skip, model.supports_backward_skip, tower)
    return replace(schedule, low_res_fraction=fraction, backward_skip=skip)
