"""Detection of open_clip options that transformers lacks. Unknown options are rejected."""

import re
from dataclasses import asdict
from typing import Any

from open_clip.model import CLIPTextCfg, CLIPVisionCfg

SIGLIP_TRUNK = re.compile(r"vit_[a-z0-9]+_patch\d+_siglip_\d+(\..+)?")
_CONFIG_CLASSES = {"vision_cfg": CLIPVisionCfg, "text_cfg": CLIPTextCfg}

# Options that may have any value: they are converted, or they apply only in training.
_UNRESTRICTED = {
    *("layers", "width", "heads", "head_width", "mlp_ratio", "patch_size", "image_size"),
    *("context_length", "vocab_size", "pad_id", "bos_id", "eos_id"),
    *("patch_dropout", "timm_drop", "timm_drop_path", "timm_model_pretrained"),
    "final_ln_after_pool",  # for one pooled token, the order makes no difference
}
_UNRESTRICTED_IN_SIGLIP = {"timm_model_name", "hf_tokenizer_name", "tokenizer_kwargs"}
# Options that hold a dict, and the keys of each that are converted.
_CONVERTED_KWARGS = {
    "act_kwargs": {"approximate"},
    "norm_kwargs": {"eps"},
    "timm_model_kwargs": {"img_size"},
}
SIGLIP_OPTIONS: dict[str, dict[str, Any]] = {
    "vision_cfg": {"timm_pool": "map", "timm_proj": "none"},
    "text_cfg": {"no_causal_mask": True, "pool_type": "last", "proj_bias": True},
}
_DESCRIPTIONS = {
    "ls_init_value": "layer scale",
    "pool_type": "this pooling type",
    "timm_pool": "this pooling type",
    "attentional_pool": "attentional pooling",
    "hf_tokenizer_name": "a tokenizer other than CLIP's",
}


def get_model_type(architecture: dict[str, Any]) -> str:
    return "siglip" if architecture["vision_cfg"].get("timm_model_name") else "clip"


def find_unsupported_feature(architecture: dict[str, Any], preprocess: dict[str, Any]) -> str:
    """Describe a feature of the config that transformers lacks, or return an empty string."""
    if extra := [k for k in architecture if k.endswith("_cfg") and k not in _CONFIG_CLASSES]:
        return f"a component besides the image and text towers ({extra[0]})"
    vision, text = architecture["vision_cfg"], architecture["text_cfg"]
    trunk, size = vision.get("timm_model_name"), vision.get("image_size")
    if trunk and not SIGLIP_TRUNK.fullmatch(trunk):
        return f"the timm image tower {trunk}"
    if not trunk and isinstance(vision.get("layers"), list):
        return "a ResNet image tower"
    if text.get("hf_model_name"):
        return f"an HF text tower ({text['hf_model_name']})"
    if isinstance(size, list) and size[0] != size[1]:
        return f"an input that is not square ({size[0]} by {size[1]})"
    if preprocess.get("resize_mode") == "longest":
        return "padded images (resize_mode=longest)"
    if trunk and not text.get("hf_tokenizer_name"):
        return "SigLIP's image tower with CLIP's tokenizer"
    unrestricted = _UNRESTRICTED | _UNRESTRICTED_IN_SIGLIP if trunk else _UNRESTRICTED
    for tower, config_class in _CONFIG_CLASSES.items():
        defaults = asdict(config_class())
        required = defaults | SIGLIP_OPTIONS[tower] if trunk else defaults
        for option, value in (defaults | architecture[tower]).items():
            if option in _CONVERTED_KWARGS and set(value or ()) <= _CONVERTED_KWARGS[option]:
                continue
            if option not in unrestricted and (value or None) != (required.get(option) or None):
                return f"{_DESCRIPTIONS.get(option, 'this option')} ({tower}.{option}={value})"
    return ""
