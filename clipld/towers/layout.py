"""The tower and the depth of each parameter of a dual encoder."""

import fnmatch
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from clipld.errors import InputError
from clipld.towers.discovery import TowerNames, TowerViews, find_towers
from clipld.towers.layer_indices import BLOCK, FINAL_NORM, HEAD, STEM, assign_layer_indices
from clipld.towers.module_view import ModuleView, strip_wrapper_prefixes


@dataclass(frozen=True)
class Layer:
    """Parameters that share a learning rate. A tied weight is in each layer that uses it."""

    name: str  # "stem", "block.3", "head", or "all" where depth is undefined
    exponent: int  # the learning rate is tower_lr * layer_decay ** exponent
    parameters: dict[str, nn.Parameter]


@dataclass(frozen=True)
class Tower:
    name: str
    layers: list[Layer]  # from stem to head; a single layer if the tower is unsupported
    unsupported_reason: str = ""

    @property
    def block_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.name.startswith("block.")]

    def get_layers_below_top(self, top_count: int) -> list[Layer]:
        return self.layers[: max(0, len(self.layers) - top_count)]


@dataclass(frozen=True)
class ModelLayout:
    visual: Tower
    text: Tower
    other: Layer  # the parameters in neither tower
    model: ModuleView

    def find_no_decay_ids(self, wd_exclude: Sequence[str]) -> set[int]:
        """Return the ids of 1-D parameters, and of those that a module or `wd_exclude` exempts."""
        parameters, globs, names = self.model.parameters, list(wd_exclude), set()
        for glob in wd_exclude:
            if not fnmatch.filter(parameters, glob):
                warnings.warn(f"wd_exclude {glob!r} matches no full parameter name.", stacklevel=3)
        for path, module in self.model.modules.items():
            declared: list[str] = getattr(module, "no_weight_decay", list)()
            names |= {path + strip_wrapper_prefixes(name) for name in declared}
            # open_clip's HF towers declare globs, and some timm models declare name suffixes.
            globs += [path + glob for glob in getattr(module, "no_weight_decay_patterns", list)()]
            globs += [f"{path}*{s}" for s in getattr(module, "no_weight_decay_keywords", list)()]
        names |= {name + ".original" for name in names}  # the name of a parametrized weight
        names |= {name for glob in globs for name in fnmatch.filter(parameters, glob)}
        return {id(p) for name, p in parameters.items() if p.ndim <= 1 or name in names}


def find_layout(model: nn.Module, towers: TowerNames | None = None) -> ModelLayout:
    """Assign every parameter to a layer, frozen or not, so that freezing changes no depth."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, not a {type(model).__name__}.")
    root = ModuleView.from_model(model)
    views = find_towers(root, towers)
    visual, text = _build_tower("visual", views["visual"]), _build_tower("text", views["text"])
    assigned = {id(p) for layer in visual.layers + text.layers for p in layer.parameters.values()}
    other = {name: p for name, p in model.named_parameters() if id(p) not in assigned}
    return ModelLayout(visual, text, Layer("all", 0, other), root)


def _build_tower(name: str, views: TowerViews) -> Tower:
    parameters = {path: p for view in views for path, p in view.parameters_by_path.items()}
    indices = {views.body.path + key: i for key, i in assign_layer_indices(views.body).items() if i}
    indices |= dict.fromkeys(views.head.parameters_by_path, HEAD)
    if unmatched := [path for path in parameters if path not in indices]:
        reason = (
            f"The {name} tower ({_describe_class(views.body)}) is not on clipld's allowlist: no "
            f"pattern matches {', '.join(unmatched[:3])} ({len(unmatched)} unmatched in total)."
        )
        if members := views.unrecognized.member_names:
            reason += f" If {members[0]} runs after the tower, list it in towers=."
        return Tower(name, [Layer("all", 0, parameters)], reason)

    blocks = sorted({index for index in indices.values() if index[0] == BLOCK})
    layers: dict[tuple[int, ...], Layer] = {STEM: Layer("stem", len(blocks) + 1, {})}
    layers |= {index: Layer(f"block.{k}", len(blocks) - k, {}) for k, index in enumerate(blocks)}
    layers[HEAD] = Layer("head", 0, {})
    for path, index in indices.items():
        layers[blocks[-1] if index == FINAL_NORM else index].parameters[path] = parameters[path]
    return Tower(name, [layer for layer in layers.values() if layer.parameters])


def _describe_class(body: ModuleView) -> str:
    """Return the tower's class name, and that of the HF or timm model that it is or wraps."""
    outer = type(body.root_module).__name__
    for module in body.modules.values():
        libraries = {cls.__module__ for cls in type(module).__mro__}
        is_hf = "transformers.modeling_utils" in libraries
        if is_hf or any(library.startswith("timm.models") for library in libraries):
            inner = f"{'HF' if is_hf else 'timm'} {type(module).__name__}"
            return inner if module is body.root_module else f"{outer} around {inner}"
    return f"{outer}, neither HF nor timm"
