"""Loading a model by name, with the activation and preprocessing that its weights require."""

import json
import logging
import math
import re
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import snapshot_download
from open_clip.pretrained import download_pretrained_from_hf
from torch import Tensor, nn
from torch.nn import init

from clipld.config.parsing import format_flag_name
from clipld.config.schema import ModelConfig
from clipld.errors import InputError, format_suggestions, summarize_error
from clipld.model.checkpoint_files import patch_checkpoint_reader
from clipld.model.hf import adapters
from clipld.model.hf.loading import PROCESSOR_REMEDY, TOKENIZER_FILES, convert_checkpoint
from clipld.model.preprocessing import (
    CONFIG_FILE,
    apply_weights_config,
    get_preprocessing_overrides,
)

TRANSFORMERS_CONFIG_FILE = "config.json"
SENTENCE_TRANSFORMERS_MODULE = "0_CLIPModel"  # a subdirectory with a transformers checkpoint
LOCAL_DIR_PREFIX, HF_HUB_PREFIX = "local-dir:", "hf-hub:"
_OTHER_CONFIG_FILES = TRANSFORMERS_CONFIG_FILE, adapters.ADAPTER_CONFIG_FILE
_RANDOM_INIT_FUNCTIONS = (
    Tensor.normal_,
    Tensor.uniform_,
    init.normal_,
    init.uniform_,
    init.kaiming_uniform_,
)


@dataclass(frozen=True)
class LoadedModel:
    clip: nn.Module
    tokenizer: Any
    architecture: dict[str, Any]  # open_clip's `model_cfg`
    preprocess: dict[str, Any]  # open_clip's `preprocess_cfg`
    preprocess_source: str = ""  # how it was chosen, if the weights do not record it
    calibrated_logit_scale: float | None = None  # in its file, if training starts from another
    pixel_range: tuple[float, float] | None = None  # of images with over 8 bits per channel

    @property
    def image_shape(self) -> tuple[int, ...]:
        size = self.preprocess["size"]
        return 3, *((size, size) if isinstance(size, int) else size)


class _ZeroInitMode(torch.overrides.TorchFunctionMode):
    """Skips random initialization. The meta device would also lose non-persistent buffers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _RANDOM_INIT_FUNCTIONS:
            return func(*args, **kwargs or {})
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor


def get_random_init_parts(config: ModelConfig, architecture: dict[str, Any]) -> set[str]:
    """Return the subset of {"visual", "text", "heads"} that is randomly initialized."""
    has_text = not config.from_scratch and has_hf_text(architecture)
    is_loaded = {"visual": config.pretrained_image, "text": has_text, "heads": False}
    return {part for part in is_loaded if not (config.has_checkpoint or is_loaded[part])}


def has_hf_text(architecture: dict[str, Any]) -> bool:
    return bool(architecture.get("text_cfg", {}).get("hf_model_name"))


def is_weights_file(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin", ".pth")  # the suffixes that open_clip searches


def resolve_model(config: ModelConfig, text_is_locked: bool = False) -> ModelConfig:
    """Validate `config` without loading the model, and make its paths absolute."""
    name, pretrained = config.model, config.pretrained
    if not name:
        raise InputError("--model is required, as in --model ViT-B-32 --pretrained openai.")
    per_tower = config.pretrained_image or config.pretrained_text
    if bool(pretrained) + per_tower + config.from_scratch > 1:
        names = ("pretrained", "pretrained_image", "pretrained_text", "from_scratch")
        flags = " and ".join(format_flag_name(name) for name in names if getattr(config, name))
        raise InputError(f"{flags} conflict. Give only one source of weights.")
    if name.replace("/", "-") in open_clip.list_models():
        name = name.replace("/", "-")
        # open_clip's convention for training a new visual tower against a language model.
        if text_is_locked and config.has_checkpoint and not pretrained:
            config = replace(config, pretrained_text=has_hf_text(open_clip.get_model_config(name)))
        return replace(config, model=name, pretrained=_resolve_weights(name, config))
    directory = Path(name.removeprefix(LOCAL_DIR_PREFIX)).expanduser().absolute()
    if name.startswith(LOCAL_DIR_PREFIX) or directory.is_dir():
        if not (directory / CONFIG_FILE).is_file():
            if (directory / "model" / CONFIG_FILE).is_file():  # a run directory
                directory /= "model"
            elif (directory / SENTENCE_TRANSFORMERS_MODULE).is_dir():
                _check_sentence_transformers_modules(directory)
                directory /= SENTENCE_TRANSFORMERS_MODULE
            elif not any((directory / file).is_file() for file in _OTHER_CONFIG_FILES):
                raise InputError(
                    f"--model {name}: {directory / CONFIG_FILE} does not exist. Give an open_clip "
                    "model directory, such as a run's model/, or one with a config.json."
                )
        name = f"{LOCAL_DIR_PREFIX}{directory}"
    elif directory.is_file():
        raise InputError(f"--model {name} is a file. Use --model NAME --pretrained FILE.")
    elif _is_hub_id(name):
        name = f"{HF_HUB_PREFIX}{name}"
    elif not name.startswith(HF_HUB_PREFIX):
        suggestions = format_suggestions(name, open_clip.list_models())
        raise InputError(
            f"--model {name} is not an open_clip name.{suggestions} Use {HF_HUB_PREFIX}ID for a "
            f"model on the Hub, or {LOCAL_DIR_PREFIX}PATH for a directory."
        )
    has_weights = name.startswith(HF_HUB_PREFIX) or any(map(is_weights_file, directory.iterdir()))
    if config.has_checkpoint and not has_weights:
        raise InputError(f"--model {name} has no weights file. Add one, or use --from-scratch.")
    if adapters.is_adapter_directory(pretrained):
        return replace(config, model=name, pretrained=str(Path(pretrained).expanduser().absolute()))
    if pretrained or (per_tower and has_weights):
        flag = "--pretrained" if pretrained else "--pretrained-image and --pretrained-text"
        raise InputError(f"--model {name} is loaded with its own weights. Remove {flag}.")
    return replace(config, model=name)


def _check_sentence_transformers_modules(directory: Path) -> None:
    others = {path.name for path in directory.glob("[0-9]_*")} - {SENTENCE_TRANSFORMERS_MODULE}
    if others := {name for name in others if not name.endswith("_Normalize")}:
        raise InputError(
            f"{directory} has the module {min(others)}, which a CLIP lacks. To load the model "
            f"without it, pass {directory / SENTENCE_TRANSFORMERS_MODULE} as --model."
        )


def _is_hub_id(name: str) -> bool:
    """Accept `org/name`, unless it is probably a mistyped path (`logs/rnu`) or `ViT-B/33`."""
    owner = name.partition("/")[0]
    is_typo = Path(owner).is_dir() or owner.startswith("ViT-")
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_typo


def _resolve_weights(name: str, config: ModelConfig) -> str:
    if not config.has_checkpoint or open_clip.get_pretrained_cfg(name, config.pretrained):
        return config.pretrained
    if (file := Path(config.pretrained).expanduser()).is_file():
        return str(file.absolute())
    if adapters.is_adapter_directory(config.pretrained):
        raise InputError(
            f"--pretrained {file} is a peft adapter, and {name} names no base weights. Pass the "
            "base model's directory or Hub id as --model."
        )
    if config.pretrained and file.is_dir():
        raise InputError(f"--pretrained {file} is a directory. Pass it to --model instead.")
    tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "it has none"
    reason = f"{config.pretrained} is not a tag or a file" if config.pretrained else "is required"
    raise InputError(
        f"--pretrained {reason}. Give a checkpoint file or a tag of {name} ({tags}), "
        "or use --from-scratch for random weights."
    )


def load_model(config: ModelConfig, for_training: bool) -> LoadedModel:
    """Load the model for a result of `resolve_model`, in fp32 on the CPU."""
    try:
        adapter = (
            Path(config.pretrained) if adapters.is_adapter_directory(config.pretrained) else None
        )
        model = _load_any_format(
            replace(config, pretrained="") if adapter else config, adapter, for_training
        )
    except InputError as error:
        raise InputError(f"--model {config.model} {error}") from None
    except Exception as error:  # the Hub, json, torch and safetensors raise different classes
        raise InputError(
            f"--model {config.model} could not be loaded: {summarize_error(error)} "
            "Check that its config and weights exist, are complete, and match each other."
        ) from error
    model.preprocess.update(get_preprocessing_overrides(config))
    if config.siglip and model.clip.logit_bias is None:
        model.architecture["init_logit_bias"] = _add_logit_bias(model.clip, config.has_checkpoint)
    return model


def _load_any_format(config: ModelConfig, adapter: Path | None, for_training: bool) -> LoadedModel:
    """A directory or repository with several formats is loaded in the first that it has."""
    source = config.model.removeprefix(HF_HUB_PREFIX).removeprefix(LOCAL_DIR_PREFIX)
    if not find_model_file(config, CONFIG_FILE):
        if file := find_model_file(config, TRANSFORMERS_CONFIG_FILE):
            if not any(find_model_file(config, name) for name in TOKENIZER_FILES):
                raise InputError(
                    f"has no tokenizer files, such as {TOKENIZER_FILES[0]}. {PROCESSOR_REMEDY}"
                )
            return LoadedModel(*convert_checkpoint(source, file, config, adapter))
        if not adapter and (file := find_model_file(config, adapters.ADAPTER_CONFIG_FILE)):
            for name in adapters.ADAPTER_WEIGHTS_FILES:
                if find_model_file(config, name):  # downloads it, beside the config
                    break
            return _load_adapter(config, file.parent, for_training)
        if find_model_file(config, f"{SENTENCE_TRANSFORMERS_MODULE}/{TRANSFORMERS_CONFIG_FILE}"):
            path = snapshot_download(source, cache_dir=config.cache_dir, allow_patterns="[0-9]_*/*")
            config = resolve_model(replace(config, model=path))
            return _load_any_format(config, adapter, for_training)
    model = _load_open_clip(config, for_training)
    if adapter and config.has_checkpoint:
        return replace(model, clip=adapters.merge_adapter(model.clip, adapter).train())
    return model


def _load_adapter(config: ModelConfig, adapter: Path, for_training: bool) -> LoadedModel:
    name = adapters.read_base_model_name(adapter)
    try:
        base = resolve_model(replace(config, model=name))
        is_found = any(find_model_file(base, f) for f in (TRANSFORMERS_CONFIG_FILE, CONFIG_FILE))
    except InputError:
        is_found = False
    if not is_found:
        problem = f"is a peft adapter whose base model, {name}, was not found"
        raise InputError(f"{problem}. {adapters.BASE_MODEL_REMEDY}")
    return _load_any_format(base, adapter, for_training)


def create_random_model(architecture: dict[str, Any], device: str = "cpu") -> nn.Module:
    """Build a randomly initialized model from an open_clip `model_cfg`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, CONFIG_FILE).write_text(json.dumps({"model_cfg": architecture}), "utf-8")
        logging.disable(logging.WARNING)  # open_clip would warn that it found no weights
        try:
            with torch.random.fork_rng(devices=[]):
                name = LOCAL_DIR_PREFIX + directory
                return open_clip.create_model(name, pretrained_text=False, device=device)
        except Exception as error:  # an HF tower's config comes from the Hub or its cache
            raise InputError(f"The model could not be built: {summarize_error(error)}") from None
        finally:
            logging.disable(logging.NOTSET)


def find_model_file(config: ModelConfig, name: str) -> Path | None:
    if config.model.startswith(LOCAL_DIR_PREFIX):
        file = Path(config.model.removeprefix(LOCAL_DIR_PREFIX), name)
        return file if file.is_file() else None
    if config.model.startswith(HF_HUB_PREFIX):
        with suppress(FileNotFoundError):  # open_clip raises it for any failed download
            return _download_file(config, name)
    return None


def _download_file(config: ModelConfig, name: str) -> Path:
    repository, cache_dir = config.model.removeprefix(HF_HUB_PREFIX), config.cache_dir
    return Path(download_pretrained_from_hf(repository, name, cache_dir=cache_dir))


def _load_open_clip(config: ModelConfig, for_training: bool) -> LoadedModel:
    cache_dir = config.cache_dir and str(config.cache_dir)
    architecture = _read_architecture(config)
    if reason := _find_unsupported_reason(architecture, for_training):
        raise InputError(f"{reason}. Choose a CLIP or SigLIP model.")
    preprocess, preprocess_source = apply_weights_config(config, architecture)
    if config.pretrained_image and not architecture["vision_cfg"].get("timm_model_name"):
        raise InputError("has no timm tower for --pretrained-image to load. Use --pretrained.")
    if config.pretrained_text and not has_hf_text(architecture):
        raise InputError("has no HF text tower for --pretrained-text to load. Use --pretrained.")
    if config.forced_size:
        architecture["vision_cfg"]["image_size"] = config.forced_size
    if config.force_context_length:
        architecture["text_cfg"]["context_length"] = config.force_context_length
    context_length = architecture.get("text_cfg", {}).get("context_length")
    tokenizer = open_clip.get_tokenizer(config.model, context_length, cache_dir=cache_dir)
    try:
        clip = _create_model(config, architecture, preprocess)
    except RuntimeError as error:
        if 'Unexpected key(s) in state_dict: "logit_bias"' not in str(error):
            raise
        architecture["init_logit_bias"] = -10.0  # open_clip's --siglip adds a bias to any model
        clip = _create_model(config, architecture, preprocess)
    if config.force_context_length and has_hf_text(architecture):
        _check_hf_context_length(clip.text.transformer, config.force_context_length)
    preprocess = open_clip.get_model_preprocess_cfg(clip)
    if config.pretrained_image:  # open_clip would normalize with OpenAI's mean and std
        preprocess |= {key: clip.visual.trunk.pretrained_cfg[key] for key in ("mean", "std")}
    return LoadedModel(clip, tokenizer, architecture, preprocess, preprocess_source)


def _check_hf_context_length(transformer: Any, context_length: int) -> None:
    """An HF tower's position embeddings are not resized. RoBERTa's start after its padding id."""
    padding_index = getattr(getattr(transformer, "embeddings", None), "padding_idx", -1)
    limit = getattr(transformer.config, "max_position_embeddings", math.inf) - padding_index - 1
    if context_length > limit:
        raise InputError(f"has an HF text tower of {limit} tokens. Lower --force-context-length.")


def _create_model(config: ModelConfig, architecture: dict[str, Any], preprocess: Any) -> Any:
    overrides = {"init_logit_bias": bias} if (bias := architecture.get("init_logit_bias")) else {}
    context_length = config.force_context_length
    if Path(config.pretrained).is_file():  # it may record another length
        context_length = architecture.get("text_cfg", {}).get("context_length")
    if config.pretrained and not config.forced_size:  # a weights file may record another size
        overrides["vision_cfg"] = dict(architecture["vision_cfg"])
        if config.force_patch_dropout is not None:
            overrides["vision_cfg"]["patch_dropout"] = config.force_patch_dropout
    with _ZeroInitMode() if config.has_checkpoint else nullcontext(), patch_checkpoint_reader():
        return open_clip.create_model(
            config.model,
            pretrained=config.pretrained or None,
            load_weights=config.has_checkpoint,
            require_pretrained=config.has_checkpoint,  # else missing weights give a random model
            pretrained_image=config.pretrained_image,
            pretrained_text=config.pretrained_image or config.pretrained_text,
            force_quick_gelu=architecture.get("quick_gelu", False),
            force_preprocess_cfg=preprocess,
            force_image_size=config.forced_size,
            force_context_length=context_length,
            force_patch_dropout=config.force_patch_dropout,
            cache_dir=config.cache_dir and str(config.cache_dir),
            **overrides,
        )


def _add_logit_bias(clip: Any, pretrained: bool) -> float:
    # SigLIP starts at scale 10 and bias -10. A pretrained CLIP's positives have a cosine near 0.3.
    if not pretrained:
        clip.logit_scale.data.fill_(math.log(10))
    bias = -max(10.0, 0.3 * clip.logit_scale.exp().item())
    clip.logit_bias = nn.Parameter(torch.full_like(clip.logit_scale, bias))
    return bias


def _read_architecture(config: ModelConfig) -> dict[str, Any]:
    """Read it through open_clip, which translates the configs of forks, such as MaMMUT's."""
    if config.model.startswith(HF_HUB_PREFIX):
        directory = _download_file(config, CONFIG_FILE).parent
        return open_clip.get_model_config(f"{LOCAL_DIR_PREFIX}{directory}")
    return open_clip.get_model_config(config.model)


def _find_unsupported_reason(architecture: dict[str, Any], for_training: bool) -> str | None:
    if (vision_cfg := architecture.get("vision_cfg")) is None:
        return "has no image tower (it is an audio model)"
    if "genlip_cfg" in architecture:
        return "has one shared trunk, not two towers"
    if for_training and "multimodal_cfg" in architecture:
        return "has a caption decoder, which contrastive training alone would degrade"
    if "naflex" in (vision_cfg.get("timm_model_name") or ""):
        return "takes images of variable size (NaFlex), which clipld does not support"
    return None
