"""Discovery of the two towers among the attributes of a model."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from clipld.errors import InputError
from clipld.towers.allowlist import HEAD_NAMES
from clipld.towers.module_view import ModuleView

type TowerNames = Mapping[str, str | Sequence[str]]

_ALIASES = {"visual": "visual|vision|image|img", "text": "text|txt|language"}
# open_clip's CLIP owns the members of its text tower, and its CoCa the poolers of a timm tower.
_INLINE_TEXT_MEMBERS = ["token_embedding", "positional_embedding", "transformer", "ln_final"]
_EXTRA_HEADS = {"visual": "|pool_norm|attn_pool|attn_pool_contrastive", "text": ""}


class TowerViews(NamedTuple):
    body: ModuleView
    head: ModuleView  # the layers that the model applies to the body's output; may be empty
    unrecognized: ModuleView  # members named after the tower that match no head pattern


def find_towers(model: ModuleView, names: TowerNames | None) -> dict[str, TowerViews]:
    towers = _search_towers(model) if names is None else _get_named_towers(model, names)
    if towers is None or towers["visual"].body.root_module is towers["text"].body.root_module:
        raise InputError(
            f"Cannot identify two distinct towers in {type(model.root_module).__name__} among "
            f"{', '.join(model.member_names[:12])}. Name each tower's attribute, then any "
            "projection: towers={'visual': 'encoder_a', 'text': ['encoder_b', 'projection_b']}."
        )
    return towers


def _search_towers(owner: ModuleView) -> dict[str, TowerViews] | None:
    """Return the towers of `owner` or, for a training wrapper, of exactly one of its children."""
    visual, text = _match_tower(owner, "visual"), _match_tower(owner, "text")
    if visual and text:
        return {"visual": visual, "text": text}
    matches = list(filter(None, (_search_towers(owner.get_child(n)) for n in owner.child_names)))
    return matches[0] if len(matches) == 1 else None


def _match_tower(owner: ModuleView, tower: str) -> TowerViews | None:
    members, aliases = owner.member_names, _ALIASES[tower]
    head_pattern = f"({aliases})_({HEAD_NAMES})|({HEAD_NAMES})_({aliases}){_EXTRA_HEADS[tower]}"
    body_pattern = f"({aliases})(_(model|encoder|tower|backbone|trunk))?"
    heads = [name for name in members if re.fullmatch(head_pattern, name)]
    bodies = [name for name in members if re.fullmatch(body_pattern, name)]
    if len(bodies) == 1 and owner.has_child(bodies[0]):
        body = owner.get_child(bodies[0])
    elif tower == "text" and not bodies and set(_INLINE_TEXT_MEMBERS) <= set(members):
        body = owner.select_members(_INLINE_TEXT_MEMBERS)
    else:
        return None
    others = [n for n in members if n not in bodies + heads and _find_tower_names(n) == [tower]]
    return TowerViews(body, owner.select_members(heads), owner.select_members(others))


def _find_tower_names(member_name: str) -> list[str]:
    """Return the towers that `member_name` mentions. A caption decoder belongs to neither."""
    words = [] if "decoder" in member_name else member_name.split("_")
    return [tower for tower, aliases in _ALIASES.items() if set(aliases.split("|")) & set(words)]


def _get_named_towers(model: ModuleView, names: TowerNames) -> dict[str, TowerViews]:
    if set(names) != set(_ALIASES) or not all(names.values()):
        raise InputError(f"towers must name a 'visual' and a 'text' tower, not {dict(names)}.")
    towers, empty = {}, model.select_members([])
    for tower, attributes in names.items():
        body, *heads = [attributes] if isinstance(attributes, str | nn.Module) else attributes
        if not all(isinstance(name, str) for name in (body, *heads)):
            raise InputError(f"towers[{tower!r}] takes attribute names, not modules.")
        missing = [name for name in heads if not model.select_members([name]).parameters]
        if missing or not model.has_child(body):
            raise InputError(
                f"towers names {(missing or [body])[0]!r}, which is not a module of the model. "
                f"Choose from {', '.join(model.member_names[:12])}."
            )
        towers[tower] = TowerViews(model.get_child(body), model.select_members(heads), empty)
    return towers
