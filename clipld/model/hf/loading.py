"""Loading a transformers checkpoint, and converting it to an open_clip model."""

import json
from pathlib import Path
from typing import Any

import open_clip
import transformers
from open_clip.model import resize_pos_embed, resize_text_pos_embed
from open_clip.tokenizer import HFTokenizer, SimpleTokenizer

from clipld.config.schema import ModelConfig
from clipld.errors import InputError, summarize_error
from clipld.model.hf.adapters import merge_adapter
from clipld.model.hf.architecture import to_open_clip_architecture
from clipld.model.hf.parity import MismatchError, check_parity
from clipld.model.hf.processor import get_clip_vocabulary, to_preprocess_cfg
from clipld.model.hf.weights import to_open_clip_weights

MODEL_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel"}
# Without one, transformers builds a tokenizer with an empty vocabulary, and does not raise.
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
PROCESSOR_REMEDY = (
    "Save those of its base model with "
    "AutoProcessor.from_pretrained(BASE).save_pretrained(DIRECTORY)."
)


def load_transformers_model(source: str, model_type: str, cache_dir: str | None = None) -> Any:
    model_class = getattr(transformers, MODEL_CLASSES[model_type])
    model, info = model_class.from_pretrained(source, cache_dir=cache_dir, output_loading_info=True)
    if missing := sorted(info["missing_keys"]):  # transformers initializes them randomly
        raise MismatchError(f"its file lacks {len(missing)} of the weights, such as {missing[0]}")
    return model.float()


def load_processor(source: str, cache_dir: str | None = None) -> Any:
    options = {"cache_dir": cache_dir, "trust_remote_code": False}
    return transformers.AutoProcessor.from_pretrained(source, **options)


def convert_checkpoint(
    source: str, config_file: Path, config: ModelConfig, adapter: Path | None
) -> tuple[Any, ...]:
    """Return the fields of `LoadedModel` for `source`, a directory or a Hub id."""
    cache_dir = str(config.cache_dir) if config.cache_dir else None
    if (model_type := json.loads(config_file.read_bytes()).get("model_type")) not in MODEL_CLASSES:
        raise InputError(f"has model_type {model_type}. Choose a clip or siglip model.")
    hf_config = transformers.AutoConfig.from_pretrained(config_file, trust_remote_code=False)
    architecture = to_open_clip_architecture(hf_config)
    try:
        processor = load_processor(source, cache_dir)
        preprocess = to_preprocess_cfg(processor.image_processor, hf_config)
    except (OSError, AttributeError) as error:  # AutoProcessor may return only a tokenizer
        problem = f"has no usable processor files ({summarize_error(error)})"
        raise InputError(f"{problem}. {PROCESSOR_REMEDY}") from None

    context_length = hf_config.text_config.max_position_embeddings
    processor.tokenizer.model_max_length = context_length
    if model_type == "siglip":
        tokenizer = HFTokenizer(source, context_length=context_length, cache_dir=cache_dir)
        # From a saved directory, open_clip loads the tokenizer files and ignores this name.
        name = Path(source).name if Path(source).is_absolute() else source
        architecture["text_cfg"]["hf_tokenizer_name"] = name
    else:
        tokenizer = SimpleTokenizer(context_length=context_length)
        if processor.tokenizer.get_vocab() != get_clip_vocabulary(tokenizer):
            name = type(processor.tokenizer).__name__
            raise InputError(f"has a tokenizer other than CLIP's ({name}). Choose another model.")

    clip = _build_model(architecture)
    if config.has_checkpoint:
        try:
            hf_model = load_transformers_model(source, model_type, cache_dir)
            hf_model = merge_adapter(hf_model, adapter) if adapter else hf_model
            # A CLIPModel stores its bias only in the config, which set the initial value.
            bias = {} if clip.logit_bias is None else {"logit_bias": clip.logit_bias}
            clip.load_state_dict(bias | to_open_clip_weights(hf_model, clip))
            check_parity(clip, tokenizer, preprocess, hf_model, processor)
        except MismatchError as error:
            message = f"cannot be converted to open_clip: {error}. Choose another checkpoint."
            raise InputError(message) from None
        del hf_model  # free it before a second copy is built
    clip = _apply_overrides(clip, architecture, config)
    tokenizer.context_length = config.force_context_length or context_length
    open_clip.set_model_preprocess_cfg(clip, preprocess | {"size": clip.visual.image_size})
    return clip.train(), tokenizer, architecture, open_clip.get_model_preprocess_cfg(clip)


def _build_model(architecture: dict[str, Any]) -> Any:
    kwargs = dict(architecture)
    model_class = open_clip.CustomTextCLIP if kwargs.pop("custom_text", False) else open_clip.CLIP
    return model_class(**kwargs)


def _apply_overrides(clip: Any, architecture: dict[str, Any], config: ModelConfig) -> Any:
    """Apply the --force-* flags. They follow the parity check, which they would fail."""
    size, dropout = config.forced_size, config.force_patch_dropout
    if dropout is None and not (size or config.force_quick_gelu or config.force_context_length):
        return clip
    if config.force_context_length:
        architecture["text_cfg"]["context_length"] = config.force_context_length
    architecture["quick_gelu"] |= config.force_quick_gelu
    if size:
        architecture["vision_cfg"]["image_size"] = size
    vision_cfg = architecture["vision_cfg"] | {"patch_dropout": dropout or 0.0}
    weights, rebuilt = clip.state_dict(), _build_model(architecture | {"vision_cfg": vision_cfg})
    resize_pos_embed(weights, rebuilt)
    resize_text_pos_embed(weights, rebuilt)
    rebuilt.load_state_dict(weights)
    if size and hasattr(rebuilt.visual, "set_input_size"):  # a timm tower resizes itself
        rebuilt.visual.set_input_size(size)
    return rebuilt
