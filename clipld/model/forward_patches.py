"""Ordered, reversible wrappers of a module's `forward`. No module or parameter name changes."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from torch import nn

type Forward = Callable[..., Any]

# From innermost to outermost, whatever the order in which they are set or removed.
Patch = Enum("Patch", ["FAST_PATH", "COMPILE", "CHECKPOINT", "FP32"])


def set_forward_patch(
    module: nn.Module, patch: Patch, wrap: Callable[[Forward], Forward] | None
) -> None:
    """Set the wrapper of `module.forward` for `patch`, or remove it if `wrap` is None."""
    attributes = vars(module)
    instance_forward = attributes.pop("forward", None)
    original, wrappers = attributes.setdefault("_forward_patches", (instance_forward, {}))
    wrappers[patch] = wrap
    if original:
        module.forward = original
    for wrapper in filter(None, map(wrappers.get, Patch)):
        module.forward = wrapper(module.forward)
    if not any(wrappers.values()):
        del attributes["_forward_patches"]
