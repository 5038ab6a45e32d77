"""The learning rate and weight decay of each layer, read from an optimizer."""

from dataclasses import dataclass
from itertools import groupby

from torch.optim import Optimizer


@dataclass(frozen=True)
class LayerPlan:  # the field names are keys in events.jsonl
    tower: str  # "visual", "text" or "other"
    layer: str  # "stem", "block.3", "head" or "all"
    parameters: int  # the number of trainable elements
    lr: float
    weight_decay: float  # of the parameters that are not exempt


@dataclass(frozen=True)
class ParamPlan:
    layers: list[LayerPlan]

    def __str__(self) -> str:
        header = f"{'tower':8}{'layer':10}{'parameters':>13}{'learning rate':>15}  weight decay"
        return header + "".join(
            f"\n{row.tower:8}{row.layer:10}{row.parameters:13,}{row.lr:15.2e}{row.weight_decay:14g}"
            for row in self.layers
        )


def read_plan(optimizer: Optimizer) -> ParamPlan:
    layers, all_groups = [], optimizer.param_groups
    runs = groupby(all_groups, lambda g: g.get("name", "added.all").removesuffix(".no_decay"))
    for name, run in runs:
        groups, (tower, _, layer) = list(run), name.partition(".")
        count = sum(p.numel() for group in groups for p in group["params"])
        weight_decay = max(group["weight_decay"] for group in groups)
        layers.append(LayerPlan(tower, layer, count, float(groups[0]["lr"]), weight_decay))
    return ParamPlan(layers)


def show_plan(optimizer: Optimizer) -> ParamPlan:
    """Print and return each layer's parameter count, current learning rate and weight decay.

    Args:
        optimizer: An optimizer from `create_optimizer`.
    """
    print(plan := read_plan(optimizer))
    return plan
