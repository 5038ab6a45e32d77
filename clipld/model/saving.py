"""Saving a model as a directory that open_clip loads, and restoring its weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from clipld.config.schema import ModelConfig
from clipld.model.labels import ModelLabels
from clipld.model.loading import CONFIG_FILE, LOCAL_DIR_PREFIX, LoadedModel
from clipld.model.lora import StateDict, merge_lora_weights, unmerge_lora_weights
from clipld.model.preprocessing import CONFIG_METADATA_KEY, read_header_value
from clipld.runtime.atomic_write import write_directory_atomically
from clipld.runtime.distributed import Ranks, gather_to_main, shard_like
from clipld.runtime.serialization import write_tensors

WEIGHTS_FILE = "open_clip_model.safetensors"
_TRAINING_SCALE_KEY = "clipld_logit_scale"  # in the header: the parameter's value during training


def save_model(
    model: LoadedModel,
    directory: Path,
    metadata: Any,
    ranks: Ranks,
    labels: ModelLabels | None = None,
    logit_scale: float | None = None,
) -> None:
    """Atomically write `directory`, or replace its weights. `metadata` goes in the same file.

    `logit_scale`, if given, replaces that parameter for all readers but `read_training_weights`.
    """

    def write_model(weights: StateDict) -> None:
        merged = merge_lora_weights(weights)
        header = {"clipld": json.dumps(metadata)}
        header[_TRAINING_SCALE_KEY] = repr(merged["logit_scale"].item())
        if logit_scale is not None:
            merged["logit_scale"] = torch.full_like(merged["logit_scale"], logit_scale)
        with write_directory_atomically(directory) as staging:
            if (directory / CONFIG_FILE).exists():  # and so do the tokenizer's files
                config = json.loads((directory / CONFIG_FILE).read_bytes())
            else:
                config = _write_tokenizer(model, staging)
            text = json.dumps(config | (labels or ModelLabels()).to_stored(), indent=2)
            (staging / CONFIG_FILE).write_text(text, encoding="utf-8")
            write_tensors(merged, staging / WEIGHTS_FILE, header | {CONFIG_METADATA_KEY: text})
            _sort_metadata(staging / WEIGHTS_FILE)

    ranks.run_on_main(write_model, gather_to_main(model.clip.state_dict(), ranks))


def _write_tokenizer(model: LoadedModel, directory: Path) -> dict[str, Any]:
    """Return the content of the config file, which may name the tokenizer's files."""
    text_cfg = dict(model.architecture["text_cfg"])
    if hasattr(model.tokenizer, "save_pretrained"):  # CLIP's own tokenizer ships with open_clip
        text_cfg |= model.tokenizer.save_pretrained(directory) or {}  # tiktoken's returns names
    architecture = model.architecture | {"text_cfg": text_cfg}
    return {"model_cfg": architecture, "preprocess_cfg": model.preprocess}


def _sort_metadata(file: Path) -> None:
    """safetensors writes its metadata in a random order, so equal models would differ as files."""
    with file.open("r+b") as stream:
        header = json.loads(stream.read(size := int.from_bytes(stream.read(8), "little")))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        if len(text) <= size:
            stream.seek(8)
            stream.write(text.ljust(size))


def _read_header(directory: Path) -> dict[str, str]:
    with safe_open(directory / WEIGHTS_FILE, "pt") as file:
        return file.metadata()


def read_model_metadata(directory: Path) -> Any:
    return json.loads(_read_header(directory)["clipld"])


def read_training_scale(directory: Path) -> float | None:
    """Return None for a file from 0.4.0, whose `logit_scale` is the parameter's own value."""
    text = _read_header(directory).get(_TRAINING_SCALE_KEY)
    return None if text is None else float(text)


def restore_training_scale(model: LoadedModel, config: ModelConfig) -> LoadedModel:
    """Undo the calibration of a model that clipld saved: a low scale would flatten the loss."""
    directory = Path(config.model.removeprefix(LOCAL_DIR_PREFIX))
    file = Path(config.pretrained) if config.pretrained else directory / WEIGHTS_FILE
    if not (config.has_checkpoint and (text := read_header_value(file, _TRAINING_SCALE_KEY))):
        return model
    clip: Any = model.clip
    model = replace(model, calibrated_logit_scale=clip.logit_scale.item())
    clip.logit_scale.data.fill_(float(text))
    return model


def read_training_weights(directory: Path) -> dict[str, torch.Tensor]:
    """Return the weights as they were in training, without the replaced logit scale."""
    weights = load_file(directory / WEIGHTS_FILE)
    if (scale := read_training_scale(directory)) is not None:
        weights["logit_scale"] = torch.full_like(weights["logit_scale"], scale)
    return weights


def load_merged_weights(clip: nn.Module, weights: StateDict) -> None:
    load_weights(clip, unmerge_lora_weights(weights, clip.state_dict()))


def load_weights(clip: nn.Module, weights: StateDict) -> None:
    current = clip.state_dict()
    clip.load_state_dict({name: shard_like(current[name], weights[name]) for name in current})
