"""Freezing of a tower from the stem up, in the layer order of learning rate decay."""

from torch import nn

from clipld.errors import InputError
from clipld.towers.discovery import TowerNames
from clipld.towers.layout import Tower, find_layout


def lock_tower(
    model: nn.Module, tower: str, unlocked: int = 0, *, towers: TowerNames | None = None
) -> None:
    """Freeze a tower, except for its top layers.

    Args:
        model: A dual encoder.
        tower: "visual" or "text".
        unlocked: Number of top layers that stay trainable. As in open_clip, the head is one.
        towers: Attribute names of the towers, as in `create_optimizer`.
    """
    if tower not in ("visual", "text") or unlocked < 0:
        raise InputError(f"Use tower 'visual' or 'text' and unlocked >= 0: {tower=}, {unlocked=}.")
    target: Tower = getattr(find_layout(model, towers), tower)
    if unlocked and target.unsupported_reason:
        raise InputError(
            f"{target.unsupported_reason} Its layer order is unknown, so {unlocked=} cannot apply. "
            "Lock the whole tower, or describe it with clipld.register_tower."
        )
    for layer in target.get_layers_below_top(unlocked):
        for parameter in layer.parameters.values():
            parameter.requires_grad_(False)
