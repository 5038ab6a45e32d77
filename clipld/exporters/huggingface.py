"""Export of an open_clip model as a directory that transformers and sentence-transformers load."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from clipld.config.schema import ModelConfig
from clipld.errors import InputError, TrainingError, summarize_error
from clipld.model import loading
from clipld.model.hf.architecture import to_transformers_config
from clipld.model.hf.loading import MODEL_CLASSES, load_processor, load_transformers_model
from clipld.model.hf.parity import check_parity
from clipld.model.hf.processor import to_image_processor, write_tokenizer
from clipld.model.hf.support import find_unsupported_feature, get_model_type
from clipld.model.hf.weights import to_transformers_weights
from clipld.model.labels import ModelLabels, read_model_labels
from clipld.model.loading import CONFIG_FILE, LOCAL_DIR_PREFIX, LoadedModel
from clipld.reporting.model_card import convert_model_card
from clipld.runtime.atomic_write import write_directory_atomically
from clipld.runtime.serialization import write_tensors


def export_to_transformers(source: Path, output_directory: Path) -> str:
    """Convert a run or model directory, check parity, and return the success message."""
    source, target = _find_model_directory(source), output_directory.resolve()
    _check_exportable(source)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--out {output_directory} is not empty. Give a new or empty directory.")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it warns about its own SigLIP defaults
    try:
        labels = read_model_labels(model_config := ModelConfig(f"{LOCAL_DIR_PREFIX}{source}"))
        model = loading.load_model(model_config, for_training=False)
    except InputError as error:  # the export command has no --model flag
        raise InputError(str(error).removeprefix(f"--model {LOCAL_DIR_PREFIX}")) from None
    remedy = "Free some disk space, or give another --out."
    with write_directory_atomically(target, remedy=remedy) as staging:
        config = _write_checkpoint(model, labels, staging)
        try:
            loaded = load_transformers_model(str(staging), config.model_type)
            processor = load_processor(str(staging))
            cosines = check_parity(model.clip, model.tokenizer, model.preprocess, loaded, processor)
        except Exception as error:  # transformers would raise the same error for a user
            raise TrainingError(
                f"The parity check failed, so nothing was written: {summarize_error(error)}. "
                f"Use {source} with open_clip, or try a newer transformers."
            ) from error
        readme, note = source / "README.md", _get_usage_note(config)
        card = readme.read_text(encoding="utf-8-sig", errors="replace") if readme.is_file() else ""
        (staging / readme.name).write_text(convert_model_card(card, note), encoding="utf-8")
    return (
        f"Wrote a {config.architectures[0]} to {output_directory}. Lowest cosine with open_clip's "
        f"embeddings: text {cosines['text']:.6f}, images {cosines['image']:.6f}. {note}".strip()
    )


def _find_model_directory(source: Path) -> Path:
    for path in (source / "model", source):
        if (path / CONFIG_FILE).is_file() and any(map(loading.is_weights_file, path.iterdir())):
            return path
    raise InputError(
        f"Neither {source} nor its model/ has an {CONFIG_FILE} and weights. "
        "Give the directory of a finished run or of an open_clip model."
    )


def _check_exportable(source: Path) -> None:
    try:
        config = json.loads((source / CONFIG_FILE).read_bytes())
        feature = find_unsupported_feature(config["model_cfg"], config.get("preprocess_cfg", {}))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"{source / CONFIG_FILE} is not an open_clip config ({summarize_error(error)})."
        raise InputError(message) from None
    if feature:
        reason = f"transformers has no CLIP or SigLIP with {feature}"
        raise InputError(f"{source} cannot be exported: {reason}. Load it with open_clip.")


def _write_checkpoint(model: LoadedModel, labels: ModelLabels, directory: Path) -> Any:
    """Write the tokenizer, processor, config and weights, and return the config."""
    model_type = get_model_type(model.architecture)
    tokenizer = write_tokenizer(model.tokenizer, model.architecture["text_cfg"], directory)
    config = to_transformers_config(model.clip, model_type, tokenizer)
    config.architectures = [MODEL_CLASSES[model_type]]
    config.update(labels.to_stored())
    config.save_pretrained(directory)
    to_image_processor(model.preprocess, config).save_pretrained(directory)
    with torch.device("meta"):  # only its parameter names and shapes are used
        template = getattr(transformers, MODEL_CLASSES[model_type])(config)
    weights = to_transformers_weights(model.clip, template)
    write_tensors(weights, directory / "model.safetensors", {"format": "pt"})

    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    module_config = {
        "modality_config": {
            modality: {"method": f"get_{modality}_features", "method_output_name": "pooler_output"}
            for modality in ("text", "image")
        },
        "module_output_name": "sentence_embedding",
        # SigLIP pools the last position, so its captions must be padded to the context length.
        "processing_kwargs": {"text": {"padding": "max_length"}} if model_type == "siglip" else {},
        "unpad_inputs": False,
    }
    for name, content in (("modules.json", [module]), ("sentence_bert_config.json", module_config)):
        (directory / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    return config


def _get_usage_note(config: Any) -> str:
    if config.model_type == "siglip":
        return 'Always pass `padding="max_length"`: the text tower attends to padding.'
    if hasattr(config, "logit_bias"):
        return (
            "The model has a logit bias, which CLIPModel lacks. Rankings do not need it; for a "
            "sigmoid probability, add `model.config.logit_bias` to the logits."
        )
    return ""
