"""peft adapters: their base model, and merging them into it."""

import json
import warnings
from pathlib import Path
from typing import Any

from clipld.errors import InputError, summarize_error

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
BASE_MODEL_REMEDY = "Pass the base model as --model, and the adapter's directory as --pretrained."


def is_adapter_directory(directory: str) -> bool:
    return bool(directory) and Path(directory, ADAPTER_CONFIG_FILE).expanduser().is_file()


def read_base_model_name(adapter: Path) -> str:
    config = json.loads((adapter / ADAPTER_CONFIG_FILE).read_bytes())
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"is a peft adapter that names no base model. {BASE_MODEL_REMEDY}")
    return name


def merge_adapter(model: Any, adapter: Path) -> Any:
    """Return `model`, from transformers or open_clip, with the adapter added to its weights."""
    try:
        from peft import PeftConfig, PeftModel
    except ImportError:
        raise InputError("needs peft for its adapter. Run pip install 'clipld[peft]'.") from None
    if not any((adapter / name).is_file() for name in ADAPTER_WEIGHTS_FILES):
        raise InputError(f"has no {ADAPTER_WEIGHTS_FILES[0]} in {adapter}. Add it.")
    try:
        with warnings.catch_warnings():
            # Otherwise, an adapter of another model would load as one that changes nothing.
            warnings.filterwarnings("error", "Found missing adapter keys")
            config = PeftConfig.from_pretrained(str(adapter))
            config.task_type = None  # the classes for tasks expect a language model
            adapted = PeftModel.from_pretrained(model, adapter, config=config, torch_device="cpu")
        return adapted.merge_and_unload().requires_grad_()
    except (UserWarning, ValueError, RuntimeError) as error:
        problem = f"does not fit the adapter {adapter} ({summarize_error(error)})"
        raise InputError(f"{problem}. {BASE_MODEL_REMEDY}") from None
