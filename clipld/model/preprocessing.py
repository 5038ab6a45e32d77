"""Finds the config and preprocessing of a weights file, which open_clip takes from the name."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import open_clip
from open_clip.transform import PreprocessCfg
from safetensors import safe_open

from clipld.config.schema import ModelConfig

CONFIG_FILE, CONFIG_METADATA_KEY = "open_clip_config.json", "open_clip_config"
_KEYS = ("mean", "std", "interpolation", "resize_mode")


def apply_weights_config(config: ModelConfig, architecture: dict[str, Any]) -> tuple[dict, str]:
    """Update a name's `architecture` for its weights. Return their preprocessing and its source."""
    # A name such as ViT-B-32 covers weights of either activation; a tag or a config tells which.
    saved, source = {"model_cfg": open_clip.get_pretrained_cfg(config.model, config.pretrained)}, ""
    if config.pretrained and not saved["model_cfg"]:
        file = Path(config.pretrained)
        if embedded := read_header_value(file, CONFIG_METADATA_KEY):
            saved = json.loads(embedded)
            vision_cfg = saved["model_cfg"]["vision_cfg"]
            sizes = vision_cfg.keys() & {"image_size", "timm_model_kwargs"}
            architecture["vision_cfg"] |= {key: vision_cfg[key] for key in sizes}
        elif file.with_name(CONFIG_FILE).is_file():
            saved = json.loads(file.with_name(CONFIG_FILE).read_bytes())
        else:
            saved["preprocess_cfg"], source = _find_commonest_preprocessing(config.model)
    if length := saved["model_cfg"].get("text_cfg", {}).get("context_length"):
        architecture["text_cfg"]["context_length"] = length
    if config.force_quick_gelu or saved["model_cfg"].get("quick_gelu"):
        architecture["quick_gelu"] = True
    preprocess = saved.get("preprocess_cfg", {})
    return {key: value for key, value in preprocess.items() if key != "size"}, source


def get_preprocessing_overrides(config: ModelConfig) -> dict[str, Any]:
    """Return the values of --image-mean, --image-std and the resize flags."""
    values = {key: value for key in _KEYS if (value := getattr(config, f"image_{key}"))}
    return {key: value * 3 if len(value) == 1 else value for key, value in values.items()}


def describe_activation(architecture: dict[str, Any]) -> str:
    return "QuickGELU" if architecture.get("quick_gelu") else "standard activation (GELU)"


def describe_preprocessing(
    preprocess: dict[str, Any], source: str, pixel_range: tuple[float, float] | None = None
) -> str:
    mean, std = (" ".join(f"{x:.3g}" for x in preprocess[key]) for key in ("mean", "std"))
    size = preprocess["size"]
    size_text = size if isinstance(size, int) else " x ".join(map(str, size))
    resize = f"resize mode {preprocess['resize_mode']}, {preprocess['interpolation']}"
    line = f"size {size_text}, {resize}, mean {mean}, std {std}" + f"; {source}" * bool(source)
    return line + ("; pixel range {:g} to {:g}".format(*pixel_range) if pixel_range else "")


def read_header_value(file: Path, key: str) -> str | None:
    """Return a metadata value of a weights file that clipld saved."""
    if file.suffix != ".safetensors" or not file.is_file():
        return None
    with safe_open(file, "pt") as weights:
        return (weights.metadata() or {}).get(key)


def _find_commonest_preprocessing(name: str) -> tuple[dict[str, Any], str]:
    defaults, tags = asdict(PreprocessCfg()), open_clip.list_pretrained_tags_by_model(name)
    configs = {tag: defaults | open_clip.get_pretrained_cfg(name, tag) for tag in tags}
    by_tag = {tag: json.dumps({key: cfg[key] for key in _KEYS}) for tag, cfg in configs.items()}
    if not by_tag:
        return {}, "open_clip's default, since the name has no pretrained tag"
    commonest, count = Counter(by_tag.values()).most_common(1)[0]
    tag = next(tag for tag in tags if by_tag[tag] == commonest)
    rank = "every tag" if count == len(tags) else f"the commonest, in {count} of {len(tags)} tags"
    return json.loads(commonest), f"as in the tag {tag} ({rank})"
