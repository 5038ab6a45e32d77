"""Assignment of a layer index to each parameter of one tower, by the allowlist."""

import re
from collections.abc import Iterator
from typing import Any

from clipld.towers import allowlist
from clipld.towers.module_view import ModuleView

type LayerIndex = tuple[int, ...]  # sorts from input to output; a block's is (BLOCK, *indices)
type LayerIndices = dict[str, LayerIndex | None]  # by relative name; None if no pattern matches
STEM, BLOCK, FINAL_NORM, HEAD = (0,), 1, (2,), (3,)


def assign_layer_indices(tower: ModuleView) -> LayerIndices:
    """Return the first candidate that covers every parameter, or else the most complete one."""
    best: LayerIndices = dict.fromkeys(tower.parameters)
    for indices in _generate_candidates(tower):
        has_blocks = any(index and index[0] == BLOCK for index in indices.values())
        if has_blocks and list(indices.values()).count(None) < list(best.values()).count(None):
            best = indices
        if None not in best.values():
            break
    return best


def _generate_candidates(tower: ModuleView) -> Iterator[LayerIndices]:
    module = tower.root_module
    class_names = {cls.__name__ for cls in type(module).__mro__}
    for family in allowlist.FAMILIES:
        if not family.class_names or class_names.intersection(family.class_names):
            yield {name: _match_family(family, module, name) for name in tower.parameters}
    yield _index_timm_trunk(tower) if hasattr(module, "group_matcher") else _index_wrapper(tower)


def _match_family(family: allowlist.Family, module: Any, name: str) -> LayerIndex | None:
    patterns = {STEM: family.stem, FINAL_NORM: family.final_norm, HEAD: family.head}
    for index, pattern in patterns.items():
        if _match_name(pattern, name):
            return index
    stacks = [family.block] if isinstance(family.block, str) else family.block
    for stack_index, pattern in enumerate(stacks):
        if match := _match_name(pattern, name):
            stride = family.get_stride(module, name)
            indices = [int(group) * stride for group in match.groups() if group and group.isdigit()]
            while indices and indices[-1] == 0:  # an omitted index must equal 0
                indices.pop()
            return (BLOCK, stack_index, *indices)
    return None


def _index_timm_trunk(tower: ModuleView) -> LayerIndices:
    from timm.models._manipulate import group_with_matcher  # already imported by the trunk

    trunk: Any = tower.root_module
    # timm puts all unmatched names in a last group. The sentinel name "?" identifies that group.
    pairs = [(name, None) for name in [*tower.parameters, "?"]]
    groups = group_with_matcher(pairs, trunk.group_matcher(coarse=False), reverse=True)
    # `norm_pre` precedes the blocks in a ViT, but precedes the head in a staged network.
    stem = allowlist.TIMM_STEM + ("|norm_pre" if hasattr(trunk, "blocks") else "")

    def get_layer_index(name: str) -> LayerIndex | None:
        if _match_name(stem, name):
            return STEM
        if _match_name(allowlist.TIMM_CLASSIFIER, name):
            return HEAD
        if groups[name] != groups["?"]:
            return (BLOCK, groups[name]) if groups[name] else STEM
        if _match_name(allowlist.TIMM_FINAL_NORM, name):
            return FINAL_NORM
        return HEAD if _match_name(allowlist.TIMM_HEAD, name) else None

    return {name: get_layer_index(name) for name in tower.parameters}


def _index_wrapper(tower: ModuleView) -> LayerIndices:
    """Index a module that wraps a trunk, its largest child, and optionally a head after it."""
    indices: LayerIndices = dict.fromkeys(tower.parameters)
    if not (children := tower.child_names):
        return indices
    trunk = max(children, key=lambda name: len(tower.select_members([name]).parameters))
    others = [n for n in tower.member_names if n not in children[: children.index(trunk) + 1]]
    heads = [name for name in others if re.fullmatch(allowlist.WRAPPER_HEAD, name)]
    indices |= dict.fromkeys(tower.select_members(heads).parameters, HEAD)
    trunk_indices = assign_layer_indices(tower.get_child(trunk))
    return indices | {f"{trunk}.{name}": index for name, index in trunk_indices.items()}


def _match_name(pattern: str, name: str) -> re.Match[str] | None:
    """Match whole name components only, so that `proj` does not match `projector`."""
    return re.match(rf"(?:{pattern})(?:(?<=\.)|\.|$)", name) if pattern else None
