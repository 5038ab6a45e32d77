"""Freezing of locked layers and BatchNorm statistics."""

from torch import nn

from clipld.config.schema import FreezeConfig
from clipld.errors import InputError
from clipld.towers.freezing import lock_tower
from clipld.towers.layout import ModelLayout


def check_locks(config: FreezeConfig) -> None:
    image_count, text_count = config.lock_image_unlocked_groups, config.lock_text_unlocked_layers
    if image_count and not config.lock_image:
        raise InputError(f"--lock-image-unlocked-groups {image_count} needs --lock-image. Add it.")
    if text_count and not config.lock_text:
        raise InputError(f"--lock-text-unlocked-layers {text_count} needs --lock-text. Add it.")
    if config.lock_image and config.lock_text and not (image_count or text_count):
        raise InputError("--lock-image and --lock-text leave nothing to train. Remove one.")


def check_unlocked_counts(config: FreezeConfig, layout: ModelLayout) -> None:
    for tower, flag, count in (
        (layout.visual, "--lock-image-unlocked-groups", config.lock_image_unlocked_groups),
        (layout.text, "--lock-text-unlocked-layers", config.lock_text_unlocked_layers),
    ):
        if count and count >= (depth := len(tower.layers)) and not tower.unsupported_reason:
            raise InputError(
                f"{flag} {count} freezes nothing: the {tower.name} tower has {depth} layers, "
                f"counting the stem and the head. Give at most {depth - 1}, or do not lock it."
            )


def freeze_model(clip: nn.Module, config: FreezeConfig, pretrained: bool) -> list[nn.Module]:
    """Lock the towers, and return the modules that must stay in eval mode.

    Those are the frozen modules, to disable their dropout, and pretrained BatchNorm layers: small
    batches of new data would overwrite their statistics at any learning rate.
    """
    if config.lock_image:
        lock_tower(clip, "visual", config.lock_image_unlocked_groups or 0)
    if config.lock_text:
        lock_tower(clip, "text", config.lock_text_unlocked_layers or 0)
    freeze_batch_norm = pretrained and not config.update_bn_stats
    return [
        module
        for module in clip.modules()
        if {parameter.requires_grad for parameter in module.parameters()} == {False}
        or (freeze_batch_norm and isinstance(module, nn.modules.batchnorm._BatchNorm))
    ]
