"""Decides whether a command may resume a run, by comparing it with the run's identity.json."""

import json
from collections.abc import Iterator
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from clipld.config.parsing import (
    format_flag_name,
    get_sections,
    parse_keywords,
    read_config_file,
    to_plain_values,
)
from clipld.config.provenance import replace_options
from clipld.config.schema import TrainConfig
from clipld.config.sources import check_sources, redact_options
from clipld.data.inspection import compute_fingerprint
from clipld.data.loader import BatchShape
from clipld.data.stream import Stream
from clipld.errors import InputError, summarize_error
from clipld.model.loading import CONFIG_FILE, LoadedModel
from clipld.run.checksums import compute_images_checksum, compute_weights_checksum
from clipld.run.datasets import RunData
from clipld.run.directory import RunDirectory
from clipld.runtime.file_system import is_present
from clipld.runtime.serialization import check_format_version

type Identity = dict[str, Any]

FORMAT_VERSION = 1
_BATCH_KEYS = ("chunk", "chunks", "ranks")  # the stored keys of BatchShape's fields


def resolve_resume(config: TrainConfig) -> TrainConfig:
    """Convert `--resume DIR` to `latest`, and take the options that are not given from the run."""
    resume, output = config.checkpoint.resume, config.output
    if resume == "latest" and not output.name:
        raise InputError("--resume latest requires the run's --name. Give one from the first run.")
    if resume is None:
        return config
    path = (
        output.logs / str(output.name)
        if resume == "latest"
        else Path(resume).expanduser().resolve()
    )
    if not (directory := RunDirectory(path)).identity_file.is_file():
        if resume == "latest":
            return config
        raise InputError(
            f"--resume {resume} is not a run directory. Give one, or --resume latest with --name. "
            "To start from a weights file, use --pretrained."
        )
    values = {"resume": "latest", "logs": path.parent, "name": path.name}
    if directory.config_file.is_file():
        values = _read_run_options(directory.config_file, config.provenance.given) | values
        check_sources(values)
    return replace_options(config, values)


def _read_run_options(file: Path, given: tuple[str, ...]) -> dict[str, Any]:
    """Return the options that may change on a resume; `restore_settings` covers the others."""
    values = read_config_file(TrainConfig, file)
    if "derived" not in values and values.get("precision") != "fp32":
        values.pop("precision", None)  # in a file of 0.4.0, it may have been derived
    excluded = {*given, *(option.name for option in _get_fixed_options()), "given"}
    excluded |= {"device", "workers", "dry_run", "epochs", "val_frequency"}
    excluded |= {"retain_data"} if "imagenet_val" in given else set()
    return {name: value for name, value in values.items() if name not in excluded}


def read_identity(path: Path) -> Identity | None:
    """Return the identity of the run in `path`, or None if it has not started."""
    file = RunDirectory(path).identity_file
    if not is_present(file):
        # The identity is written first, so other files do not come from a killed run.
        if any(not entry.name.startswith(".") for entry in path.glob("*")):
            remedy = "It is never overwritten: choose another --name."
            raise InputError(f"{path} has no {file.name}, so it is not a resumable run. {remedy}")
        return None
    try:
        identity = json.loads(file.read_bytes())
        version = int(identity["version"])
        identity["settings"] = redact_options(identity.get("settings", {}))  # 0.4.0 did not
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"Corrupt {file}: {summarize_error(error)}. Choose another --name."
        ) from None
    check_format_version(path, version, FORMAT_VERSION)
    return identity


def restore_settings(config: TrainConfig, identity: Identity) -> TrainConfig:
    """Take every result-affecting option that is not given from the run, whatever its default."""
    stored, given = _get_stored_settings(identity), set(config.provenance.given)
    if stored["quick"]:  # unset, these would be derived again
        stored |= {name: stored[name] or 0.0 for name in ("backward_skip", "low_res_fraction")}
    # Options that determine other values, which must then be derived again and compared.
    given |= {"max_steps"} if "epochs" in given else set()
    given |= {"eval_every_n_steps"} if "val_frequency" in given else set()
    values = {name: value for name, value in stored.items() if name not in given}
    return replace_options(config, parse_keywords(TrainConfig, values))


def restore_preprocessing(model: LoadedModel, path: Path) -> None:
    """Keep the run's preprocessing, even if this release would infer another for its weights."""
    if (file := RunDirectory(path).model / CONFIG_FILE).is_file():
        model.preprocess.update(json.loads(file.read_bytes())["preprocess_cfg"])


def _get_stored_settings(identity: Identity) -> dict[str, Any]:
    """Fill in the options that the run's release did not have."""
    defaults = to_plain_values(*(section() for section in get_sections(TrainConfig).values()))
    legacy = {o.name: o.metadata.get("legacy", defaults[o.name]) for o in _get_fixed_options()}
    return {name: identity["settings"].get(name, value) for name, value in legacy.items()}


def restore_global_batch(requested: BatchShape, identity: Identity) -> BatchShape:
    """On a different world size, redistribute the stored global batch over the ranks."""
    stored = BatchShape(*(identity["batch"][key] for key in _BATCH_KEYS))
    if requested.global_size == stored.global_size:
        return requested
    if requested.world_size == stored.world_size:
        raise InputError(
            f"--batch-size and --accum-freq give a batch of {requested.global_size}, but the run "
            f"to resume has {stored.global_size}. Restore them, or choose another --name."
        )
    per_rank, remainder = divmod(stored.global_size, requested.world_size)
    if remainder:
        raise InputError(
            f"The run's batch of {stored.global_size} cannot be split evenly among "
            f"{requested.world_size} ranks. Resume on a number of ranks that divides it."
        )
    size = max(n for n in range(1, requested.microbatch_size + 1) if per_rank % n == 0)
    return BatchShape(size, per_rank // size, requested.world_size)


def compute_identity(
    config: TrainConfig, shape: BatchShape, data: RunData, model: LoadedModel
) -> Identity:
    """Return everything that determines the result of a run with the resolved `config`."""
    values = to_plain_values(*vars(config).values())
    datasets = {"train_data": data.train, "val_data": data.validation, "retain_data": data.retained}
    return {
        "version": FORMAT_VERSION,
        "batch": dict(zip(_BATCH_KEYS, shape, strict=True)),
        "precision": config.compute.precision,
        "settings": {option.name: values[option.name] for option in _get_fixed_options()},
        "data": {key: compute_fingerprint(d) if d else None for key, d in datasets.items()},
        "checksums": {
            "model": compute_weights_checksum(model.clip, config.model),
            **{key: compute_images_checksum(d) for key, d in datasets.items()},
        },
        "split": data.split.to_stored(),
        # A stream's sample order depends on the number of readers.
        "workers": max(1, config.compute.workers or 0) if isinstance(data.train, Stream) else None,
    }


def check_same_identity(stored: Identity, current: Identity, is_precision_auto: bool) -> None:
    changed_inputs = {
        key: None
        for kind in ("data", "checksums")
        for key, checksum in stored.get(kind, {}).items()
        if current[kind][key] != checksum
    }
    changes = [f"the content of {format_flag_name(key)} has changed" for key in changed_inputs]
    settings = _get_stored_settings(stored)
    for option in _get_fixed_options():
        old, new = settings[option.name], current["settings"][option.name]
        if old != new and (old or new or not option.metadata.get("none_is_off")):
            changes.append(f"{format_flag_name(option.name)} was {old} and is {new}")
    if stored["precision"] != current["precision"] and not is_precision_auto:
        changes.append(f"--precision was {stored['precision']} and is {current['precision']}")
    is_stream = stored["workers"] and current["workers"]
    if is_stream and any(stored[key] != current[key] for key in ("batch", "workers")):
        size, count, world_size = (stored["batch"][key] for key in _BATCH_KEYS)
        changes.append(
            "a stream requires the same ranks, --workers, --batch-size and --accum-freq, which "
            f"were {world_size}, {stored['workers']}, {size} and {count}"
        )
    if changes:
        remedy = "Restore that, or start another run with a new --name."
        raise InputError(f"Cannot resume a different run: {'; '.join(changes)}. {remedy}")


def _get_fixed_options() -> Iterator[Field]:
    for section in get_sections(TrainConfig).values():
        if not getattr(section, "may_change", False):
            yield from (
                option for option in fields(section) if not option.metadata.get("may_change")
            )
