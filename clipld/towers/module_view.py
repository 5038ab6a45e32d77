"""A view of a model's modules and parameters, keyed by their names without wrapper prefixes."""

import re
from dataclasses import dataclass
from typing import Self

from torch import nn

# Name components added by DDP, torch.compile, activation checkpointing, FSDP, peft and parametrize.
_WRAPPER_PREFIX = re.compile(
    r"(?<![^.])(?:module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module"
    r"|base_model\.model|parametrizations(?=\.\w+\.))\."
)


def strip_wrapper_prefixes(name: str) -> str:
    return _WRAPPER_PREFIX.sub("", name)


@dataclass(frozen=True)
class ModuleView:
    """A module and its descendants, by relative name. A tied weight has several names."""

    path: str  # from the model root; "" or ends in a dot
    modules: dict[str, nn.Module]  # each name ends in a dot, except "" for the root module
    parameters: dict[str, nn.Parameter]

    @classmethod
    def from_model(cls, model: nn.Module) -> Self:
        view = cls("", {}, {})
        for name, module in model.named_modules(remove_duplicate=False):
            path = strip_wrapper_prefixes(name and name + ".")
            view.modules[path] = module  # the wrapped module overwrites its wrapper
            own_parameters = module._parameters.items()
            view.parameters.update({path + key: p for key, p in own_parameters if p is not None})
        return view

    @property
    def root_module(self) -> nn.Module:
        return self.modules[""]

    @property
    def member_names(self) -> list[str]:
        """The names of the root's own parameters, then of its children that have parameters."""
        return list(dict.fromkeys(name.partition(".")[0] for name in self.parameters))

    @property
    def child_names(self) -> list[str]:
        return [name for name in self.member_names if self.has_child(name)]

    @property
    def parameters_by_path(self) -> dict[str, nn.Parameter]:
        return {self.path + name: parameter for name, parameter in self.parameters.items()}

    def has_child(self, name: str) -> bool:
        return name + "." in self.modules

    def get_child(self, name: str) -> "ModuleView":
        prefix = name + "."
        return ModuleView(
            self.path + prefix,
            {n.removeprefix(prefix): m for n, m in self.modules.items() if n.startswith(prefix)},
            {n.removeprefix(prefix): p for n, p in self.parameters.items() if n.startswith(prefix)},
        )

    def select_members(self, names: list[str]) -> "ModuleView":
        prefixes = tuple(name + "." for name in names)
        modules = {n: m for n, m in self.modules.items() if not n or n.startswith(prefixes)}
        parameters = {n: p for n, p in self.parameters.items() if (n + ".").startswith(prefixes)}
        return ModuleView(self.path, modules, parameters)
