"""The optimizer factory."""

import math
import re
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn

from clipld.errors import InputError, UnsupportedTowerWarning
from clipld.optim.optimizers import build_optimizer
from clipld.optim.ratios import BASE_LR_KEY, LR_RATIO_KEY, preserve_lr_ratios
from clipld.towers.discovery import TowerNames
from clipld.towers.layout import Layer, Tower, find_layout


class _LayerSpec(NamedTuple):
    name: str
    layer: Layer
    lr: float
    weight_decay: float
    depth: float  # from 0 at the tower's head to 1 at its stem


def create_optimizer(
    model: nn.Module,
    lr: float = 1e-5,
    weight_decay: float = 0.1,
    visual_lr: float | None = None,
    text_lr: float | None = None,
    visual_layer_decay: float = 1.0,
    text_layer_decay: float = 1.0,
    visual_weight_decay: float | None = None,
    text_weight_decay: float | None = None,
    opt: str = "adamw",
    strict: bool = False,
    *,
    head_lr: float | None = None,
    wd_exclude: Sequence[str] = (),
    towers: TowerNames | None = None,
    **options: Any,
) -> torch.optim.Optimizer:
    """Create an optimizer with a learning rate, layer decay and weight decay for each tower.

    Args:
        model: A dual encoder, bare or wrapped by DDP, FSDP2 or torch.compile.
        lr: Each tower's default learning rate, and that of the parameters in neither tower.
        weight_decay: Each tower's default weight decay, and that of the parameters in neither.
        visual_lr: Learning rate of the visual tower's head.
        text_lr: Learning rate of the text tower's head.
        visual_layer_decay: Ratio of a visual layer's learning rate to the next layer's, in (0, 1].
        text_layer_decay: Ratio of a text layer's learning rate to the next layer's, in (0, 1].
        visual_weight_decay: Weight decay of the visual tower; 0.0 disables it.
        text_weight_decay: Weight decay of the text tower; 0.0 disables it.
        opt: "adamw" or "timm/<name>".
        strict: Raise UnsupportedTowerWarning, instead of warning, if layer decay cannot apply.
        head_lr: Learning rate of both heads only, such as a higher one for new projections.
        wd_exclude: Globs of additional parameter names that get no weight decay.
        towers: Each tower's attribute name, then any projections, if they cannot be inferred:
            {"visual": "a", "text": ["b", "projection"]}.
        **options: Keywords for the optimizer, such as betas and eps.
    """
    for name in options:  # timm would accept `layer_decay` and ignore it
        if re.match(r"(visual|vision|image|text)_|layer_decay|wd$", name):
            expected = "visual_ or text_, followed by lr, layer_decay or weight_decay"
            raise InputError(f"Unknown keyword {name}. Tower keywords are {expected}.")
    lr, weight_decay = _check_number("lr", lr), _check_number("weight_decay", weight_decay)
    layout, specs = find_layout(model, towers), []
    for tower, tower_lr, layer_decay, tower_wd in (
        (layout.visual, visual_lr, visual_layer_decay, visual_weight_decay),
        (layout.text, text_lr, text_layer_decay, text_weight_decay),
    ):
        tower_lr = _check_number(f"{tower.name}_lr", tower_lr, default=lr)
        tower_wd = _check_number(f"{tower.name}_weight_decay", tower_wd, default=weight_decay)
        _check_layer_decay(tower, layer_decay, strict)
        top, bottom = tower.layers[-1].exponent, tower.layers[0].exponent
        for layer in tower.layers:
            layer_lr = tower_lr * layer_decay**layer.exponent
            if layer.name == "head" and head_lr is not None:
                layer_lr = _check_number("head_lr", head_lr)
            depth = (layer.exponent - top) / max(1, bottom - top)
            specs.append(_LayerSpec(f"{tower.name}.{layer.name}", layer, layer_lr, tower_wd, depth))
    specs.append(_LayerSpec("other.all", layout.other, lr, weight_decay, 0.0))

    globs = [wd_exclude] if isinstance(wd_exclude, str) else wd_exclude
    if not (groups := _build_param_groups(specs, layout.find_no_decay_ids(globs))):
        raise InputError("Every parameter of model is frozen. Unfreeze at least one.")
    base_lr = lr or max(spec.lr for spec in specs) or 1.0
    for group in groups:
        group |= {BASE_LR_KEY: base_lr, LR_RATIO_KEY: group["lr"] / base_lr}
    optimizer = build_optimizer(opt, groups, lr=lr, weight_decay=weight_decay, **options)
    preserve_lr_ratios(optimizer)
    inner_optimizer = getattr(optimizer, "_base_optimizer", optimizer)  # inside timm's Lookahead
    inner_optimizer.register_load_state_dict_post_hook(preserve_lr_ratios)
    return optimizer


def _check_number(name: str, value: Any, default: float | None = None) -> float:
    value = default if value is None else value
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return float(value)


def _check_layer_decay(tower: Tower, layer_decay: float, strict: bool) -> None:
    keyword = f"{tower.name}_layer_decay"
    if not (isinstance(layer_decay, Real) and 0 < layer_decay <= 1):
        raise InputError(f"{keyword} must be in (0, 1], where 1 is no decay, not {layer_decay!r}.")
    if tower.unsupported_reason and layer_decay != 1:
        warning = UnsupportedTowerWarning(
            f"{tower.unsupported_reason} {'Without strict it would keep' if strict else 'It keeps'}"
            " its own learning rate and weight decay, with no layer decay. Describe it with "
            f"clipld.register_tower, or change {keyword} from {layer_decay} to 1."
        )
        if strict:
            raise warning
        warnings.warn(warning, stacklevel=3)


def _build_param_groups(specs: list[_LayerSpec], no_decay_ids: set[int]) -> list[dict[str, Any]]:
    """Split each layer's trainable parameters into a group with weight decay and one without."""
    assigned_ids: set[int] = set()
    trainable: dict[str, list[nn.Parameter]] = {}
    for spec in sorted(specs, key=lambda spec: spec.lr):  # a tied weight gets its lowest lr
        owned = {id(p): p for p in spec.layer.parameters.values() if id(p) not in assigned_ids}
        trainable[spec.name] = [p for p in owned.values() if p.requires_grad]
        assigned_ids.update(owned)
    return [
        {
            "name": spec.name + ("" if has_decay else ".no_decay"),
            "params": params,
            "lr": spec.lr,
            "weight_decay": spec.weight_decay if has_decay else 0.0,
            "depth": spec.depth,
        }
        for spec in specs
        for has_decay in (True, False)
        if (params := [p for p in trainable[spec.name] if (id(p) not in no_decay_ids) == has_decay])
    ]
