"""Records which values of a config.yaml were derived, so that a reused file derives them again.

An entry is `name=JSON`. A value that no longer equals its entry was edited, and counts as given.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from clipld.config.schema import LearningRateConfig, ProvenanceConfig, TrainConfig

# Sections whose values are derived from the data and the model alone, and not from the hardware.
_PORTABLE_SECTIONS = ("rates", "freeze", "optimizer", "schedule")
_DERIVED_SECTIONS: tuple[str, ...] = (*_PORTABLE_SECTIONS, "data", "source", "loss", "retain")
_DERIVED_SECTIONS += ("compute", "scale", "checkpoint")
# No other value depends on these, except for head_lr, which is therefore always derived again.
_INDEPENDENT_OPTIONS = {"seed", "visual_lr", "text_lr", "visual_layer_decay", "text_layer_decay"}


def format_entries(values: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(f"{name}={json.dumps(value)}" for name, value in values.items())


def parse_entries(entries: Iterable[str]) -> dict[str, Any]:
    pairs = ((name, json.loads(text)) for name, _, text in (e.partition("=") for e in entries))
    return {name: tuple(value) if isinstance(value, list) else value for name, value in pairs}


def revert_derived_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return a file's values as the user requested them, without the unedited derived ones."""
    requested = parse_entries(values.get("requested", ()))
    derived = parse_entries((*values.get("derived", ()), *values.get("tuned", ())))
    unedited = {name for name, value in derived.items() if values.get(name) == value}
    kept = {name: value for name, value in values.items() if name not in unedited}
    tuned = {
        n: v
        for n, v in parse_entries(values.get("tuned", ())).items()
        if n in values.keys() & unedited
    }
    kept["tuned"] = format_entries(
        {n: v for n, v in tuned.items() if n in vars(LearningRateConfig())}
    )
    return kept | {name: value for name, value in requested.items() if name in unedited}


def finish_derivation(requested: TrainConfig, resolved: TrainConfig, inputs: Any) -> TrainConfig:
    """Return `resolved` with its provenance. `inputs` are the data and model properties used.

    If nothing has changed since `requested` was written, its derived values are kept, so that the
    file repeats its run even under a release with other rules.
    """
    old, explicit = requested.provenance, _get_non_defaults(requested, _PORTABLE_SECTIONS)
    dependencies = (
        inputs,
        sorted(item for item in explicit.items() if item[0] not in _INDEPENDENT_OPTIONS),
    )
    key = hashlib.sha256(json.dumps(dependencies, default=sorted).encode()).hexdigest()[:16]
    stored = {
        n: v for n, v in parse_entries(old.derived).items() if n not in (*old.given, "head_lr")
    }
    if key == old.derived_from:
        resolved = replace_options(resolved, stored, _PORTABLE_SECTIONS)
    before = _get_non_defaults(requested, _DERIVED_SECTIONS)
    derived = {
        name: value
        for section in _DERIVED_SECTIONS
        for name, value in vars(getattr(resolved, section)).items()
        if value != getattr(getattr(requested, section), name)
    }
    overridden = {name: before[name] for name in derived if name in before}
    provenance = ProvenanceConfig(key, format_entries(derived), format_entries(overridden))
    # Tuned learning rates keep their ratio to --lr, which follows LoRA, the batch and the model.
    factor = (resolved.rates.lr or 0) / old.tuned_at_lr if old.tuned_at_lr else 1.0
    tuned = {n: v for n, v in parse_entries(old.tuned).items() if n not in old.given}
    tuned = {
        name: value * factor if name.endswith("_lr") else value for name, value in tuned.items()
    }
    return apply_tuned_values(replace(resolved, provenance=provenance), tuned)


def _get_non_defaults(config: TrainConfig, section_names: Iterable[str]) -> dict[str, Any]:
    sections = [getattr(config, name) for name in section_names]
    return {n: v for s in sections for n, v in vars(s).items() if v != getattr(type(s), n)}


def apply_derived_values(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """Set options that are derived after `finish_derivation`."""
    derived = format_entries(parse_entries(config.provenance.derived) | dict(values))
    return replace_options(config, {**values, "derived": derived})


def apply_tuned_values(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """Set learning rates and layer decays that a sweep chose."""
    if not values:
        return config
    provenance = replace(
        config.provenance, tuned=format_entries(values), tuned_at_lr=config.rates.lr
    )
    return replace(config, rates=replace(config.rates, **values), provenance=provenance)


def replace_options[Config](
    config: Config, values: Mapping[str, Any], section_names: Iterable[str] | None = None
) -> Config:
    """Return `config` with those of `values` that are options of the named sections, or of any."""
    sections = {name: getattr(config, name) for name in section_names or vars(config)}
    for name, section in sections.items():
        sections[name] = replace(section, **{n: values[n] for n in vars(section) if n in values})
    return replace(config, **sections)  # type: ignore[type-var]
