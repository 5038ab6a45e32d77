"""Modules that compute in fp32 while the rest of the model uses mixed precision."""

import fnmatch
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from clipld.config.schema import Fp32Config
from clipld.errors import InputError, format_suggestions
from clipld.model.forward_patches import Forward, Patch, set_forward_patch


class Fp32Modules:
    def __init__(self, modules: dict[str, nn.Module], device: torch.device):
        self.modules = modules  # all candidates, by name
        self.names: list[str] = []  # of the modules that compute in fp32
        self._wrap = lambda forward: partial(_run_in_fp32, device.type, forward)

    def add_modules(self, names: Iterable[str]) -> None:
        for name in names:
            self.names = list(dict.fromkeys([*self.names, name]))
            set_forward_patch(self.modules[name], Patch.FP32, self._wrap)

    def remove_modules(self, names: Iterable[str]) -> None:
        for name in names:
            self.names = [other for other in self.names if other != name]
            set_forward_patch(self.modules[name], Patch.FP32, None)
        self.add_modules(self.names)  # a shared module may still be listed under another name

    def add_configured_modules(self, config: Fp32Config) -> None:
        for name, module in self.modules.items() if config.fp32_attention else ():
            if re.search(r"Attention(?!Block)|Attn", type(module).__name__):
                self.add_modules([name])
        for pattern in config.fp32_modules:
            # Include the descendants, since a container such as ModuleList is never called.
            globs = (pattern, f"{pattern}.*", f"{pattern} tower")
            if not (matches := [n for glob in globs for n in fnmatch.filter(self.modules, glob)]):
                raise InputError(
                    f"--fp32-modules {pattern!r} matches no module name. Use a glob such as "
                    f"'visual.*.mlp'.{format_suggestions(pattern, self.modules)}"
                )
            self.add_modules(matches)

    def state_dict(self) -> dict[str, Any]:
        return {"names": self.names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.add_modules(state["names"])


# Checkpointing stops a recomputed forward early. A compiled graph would then never exit the
# autocast context below, and torch would keep using cached casts of stale weights.
@torch.compiler.disable
def _run_in_fp32(device_type: str, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` without autocast. The output stays fp32, since it may overflow 16 bits."""
    args, kwargs = tree_map_only(
        Tensor, lambda t: t.float() if t.is_floating_point() else t, (args, kwargs)
    )
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)
