"""Mapping between layers and modules, for sharding, checkpointing and diagnosis."""

from torch import nn

from clipld.towers.layout import Layer, ModelLayout
from clipld.towers.module_view import ModuleView, strip_wrapper_prefixes


def find_blocks(layout: ModelLayout) -> dict[str, nn.Module]:
    """Return the module that computes each block of both towers, by name."""
    blocks = {}
    for tower in (layout.visual, layout.text):
        names = {name for layer in tower.block_layers for name in layer.parameters}
        for layer in tower.block_layers:
            if view := _find_block(layer, layout.model, names.difference(layer.parameters)):
                blocks[view.path.removesuffix(".")] = view.root_module
    return blocks


def _find_block(layer: Layer, view: ModuleView, other_block_names: set[str]) -> ModuleView | None:
    """Descend from `view` to a module that holds the block of `layer` and no other block."""
    # Each may have extra parameters: the layer a final norm, the module T5's position bias.
    names, children = view.parameters_by_path.keys(), list(map(view.get_child, view.child_names))
    is_container = isinstance(view.root_module, nn.ModuleList | nn.ModuleDict)
    is_wrapper = len(children) == len(view.member_names) == 1
    is_numbered = view.path.rstrip(".").rpartition(".")[2].isdigit()
    is_block = names <= layer.parameters.keys() or (is_numbered and not names & other_block_names)
    if is_block and not (is_container or is_wrapper):
        return view
    sizes = [
        sum(p.numel() for name, p in layer.parameters.items() if name.startswith(child.path))
        for child in children
    ]
    if not any(sizes):
        return None
    return _find_block(layer, children[sizes.index(max(sizes))], other_block_names)


def locate_module(layout: ModelLayout, module_name: str) -> tuple[str, str]:
    """Return the tower name and layer name of a module. Each is "" unless it is unique."""
    locations = {
        name: (tower.name, layer.name)
        for tower in (layout.visual, layout.text)
        for layer in tower.layers
        for name in map(strip_wrapper_prefixes, layer.parameters)
    }
    matches: set[tuple[str, str]] = set()
    while module_name and not matches:  # an activation has no parameters, so try its parent
        matches = {pair for name, pair in locations.items() if name.startswith(module_name + ".")}
        module_name = module_name.rpartition(".")[0]
    towers = {tower for tower, _ in matches}
    return towers.pop() if len(towers) == 1 else "", matches.pop()[1] if len(matches) == 1 else ""
