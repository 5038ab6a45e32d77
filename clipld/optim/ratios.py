"""Preservation of learning rate ratios under schedulers that assign one value to all groups.

open_clip's schedulers and OneCycleLR do that. open_clip honors an `lr_scale` key, but timm would
apply it to an already scaled learning rate. So the groups themselves detect a uniform assignment.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

BASE_LR_KEY = "base_lr"  # the `lr` of create_optimizer, which a uniform assignment replaces
LR_RATIO_KEY = "lr_share"  # a group's learning rate divided by the base learning rate


class RatioPreservingGroup(dict[str, Any]):
    all_groups: Sequence["RatioPreservingGroup"] = ()  # set on the optimizer's last group only
    assigned_lr: Any = None  # reset in all groups whenever the last group is assigned

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key != "lr":
            return
        self.assigned_lr, groups = value, self.all_groups
        # A scheduler that recorded each group's `initial_lr` tracks the ratios itself. A uniform
        # value from it is its minimum, and scaling that would cause a spike.
        tracks_ratios = len({group.get("initial_lr") for group in groups}) > 1
        if groups and not tracks_ratios and all(group.assigned_lr == value for group in groups):
            self._restore_ratios(value)
        for group in groups:
            group.assigned_lr = None

    def _restore_ratios(self, lr: Any) -> None:
        max_ratio = max(group[LR_RATIO_KEY] for group in self.all_groups)
        if lr > 1.001 * self[BASE_LR_KEY] and max_ratio > 1:
            warnings.warn(
                f"The scheduler's learning rate exceeds create_optimizer's lr={self[BASE_LR_KEY]:g}"
                f", and one layer runs at {max_ratio:g} times it. Give both the same lr.",
                stacklevel=3,
            )
        for group in self.all_groups:
            group.update(lr=lr * group[LR_RATIO_KEY])  # `update` bypasses __setitem__


def preserve_lr_ratios(optimizer: Optimizer) -> None:
    """Convert the parameter groups. Repeat it after `load_state_dict`, which makes plain dicts."""
    groups = optimizer.param_groups
    # With equal ratios, a multiplicative scheduler would be mistaken for a uniform assignment.
    if len({group[LR_RATIO_KEY] for group in groups if LR_RATIO_KEY in group}) > 1:
        groups[:] = [RatioPreservingGroup(g) if LR_RATIO_KEY in g else g for g in groups]
        converted = [group for group in groups if isinstance(group, RatioPreservingGroup)]
        converted[-1].all_groups = converted
