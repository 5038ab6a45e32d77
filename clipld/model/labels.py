"""The classes, prompts and pixel range that a model was fine-tuned with, in its config file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from clipld.config.schema import ModelConfig
from clipld.errors import InputError
from clipld.model.loading import CONFIG_FILE, TRANSFORMERS_CONFIG_FILE, find_model_file
from clipld.model.preprocessing import CONFIG_METADATA_KEY, read_header_value

LABELS_KEY = "clipld"  # in open_clip_config.json, and in an export's config.json


class ModelLabels(NamedTuple):
    classes: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()
    pixel_range: tuple[float, float] | None = None

    def to_stored(self) -> dict[str, dict[str, list]]:
        """Return the entries for a config file, which has none if there are no labels."""
        stored: dict[str, list] = {"classes": list(self.classes), "prompts": list(self.prompts)}
        stored |= {"pixel_range": list(self.pixel_range)} if self.pixel_range else {}
        return {LABELS_KEY: stored} if any(self) else {}


def read_model_labels(config: ModelConfig) -> ModelLabels:
    """Return the labels of a result of `resolve_model`, without loading the model."""
    stored = None
    with suppress(OSError, ValueError, AttributeError, SafetensorError):  # `load_model` reports it
        stored = json.loads(_read_config_text(config)).get(LABELS_KEY)
    match stored if config.has_checkpoint else None:
        case None:
            return ModelLabels()
        case {"classes": list(classes), "prompts": list(prompts)} if all(
            isinstance(text, str) for text in classes + prompts
        ) and all("{}" in prompt for prompt in prompts):
            match stored.get("pixel_range"):  # type: ignore[union-attr]
                case None:
                    return ModelLabels(tuple(classes), tuple(prompts))
                case [int() | float() as low, int() | float() as high] if low < high:
                    return ModelLabels(tuple(classes), tuple(prompts), (low, high))
    raise InputError(
        f"--model {config.model}: the key {LABELS_KEY!r} of its config is {str(stored)[:200]}. "
        'Give it the lists "classes" and "prompts", with {} in each prompt, and any '
        '"pixel_range" as [LOW, HIGH], or remove it.'
    )


def _read_config_text(config: ModelConfig) -> str | bytes:
    if (weights := Path(config.pretrained)).is_file():
        embedded = read_header_value(weights, CONFIG_METADATA_KEY)
        return embedded or (weights.parent / CONFIG_FILE).read_bytes()
    file = find_model_file(config, CONFIG_FILE) or find_model_file(config, TRANSFORMERS_CONFIG_FILE)
    return file.read_bytes() if file else "{}"
