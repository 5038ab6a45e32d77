"""LoRA: a low-rank update of each matrix in the blocks and heads, merged when saved."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from clipld.errors import InputError
from clipld.towers.layout import Layer

ALPHA = 32  # updates are scaled by ALPHA / rank, so the best learning rate hardly depends on rank
_PARAMETRIZED_KEY = re.compile(r"(.*)parametrizations\.(\w+)\.(original|0\.up|0\.down)")

type StateDict = Mapping[str, Tensor]


class LowRankUpdate(nn.Module):
    """A parametrization of the weight, not of the layer, so it also applies to a packed QKV."""

    def __init__(self, weight: Tensor, rank: int):
        super().__init__()
        fan_in = weight[0].numel()
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank))
        self.down = nn.Parameter(weight.new_empty(rank, fan_in).uniform_(-1, 1) / fan_in**0.5)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):  # equal to the saved weight
            return _add_update(weight, self.up, self.down)


def _add_update(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return torch.addmm(weight.flatten(1), up, down, alpha=ALPHA / len(down)).view_as(weight)


def add_lora_adapters(clip: nn.Module, layers: Iterable[Layer], rank: int) -> None:
    """Freeze `layers`, and add an adapter to each of their matrices that was trainable."""
    matrices = set()
    for layer in layers:
        for parameter in layer.parameters.values():
            if parameter.requires_grad and parameter.ndim > 1 and layer.name != "stem":
                matrices.add(parameter)
            parameter.requires_grad_(False)
    targets = [
        (module, name, weight)
        for module in clip.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight in matrices and not isinstance(module, nn.Embedding)
    ]
    if not targets:
        raise InputError(f"--lora-rank {rank} finds no pretrained, unlocked matrix. Remove it.")
    for module, name, weight in targets:
        parametrize.register_parametrization(module, name, LowRankUpdate(weight, rank))


def merge_lora_weights(weights: StateDict) -> dict[str, Tensor]:
    """Convert an unsharded state dict to that of the model without adapters."""
    merged = {}
    for name, weight in weights.items():
        if not (match := _PARAMETRIZED_KEY.fullmatch(name)):
            merged[name] = weight
        elif match[3] == "original":
            up, down = (weights[name.removesuffix("original") + key] for key in ("0.up", "0.down"))
            merged[match[1] + match[2]] = _add_update(weight, up, down)
    return merged


def unmerge_lora_weights(merged: StateDict, current: StateDict) -> dict[str, Tensor]:
    """Return a state dict with the keys of `current`, the weights of `merged` and zero updates."""
    weights = {}
    for name, tensor in current.items():
        if not (match := _PARAMETRIZED_KEY.fullmatch(name)):
            weights[name] = merged[name]
        elif match[3] == "original":
            weights[name] = merged[match[1] + match[2]]
        else:
            weights[name] = tensor if match[3] == "0.down" else torch.zeros_like(tensor)
    return weights
