"""Conversion of sizes and activations between an open_clip and a transformers config."""

from typing import Any

import timm
import torch
import transformers
from open_clip.transformer import QuickGELU

from clipld.errors import InputError
from clipld.model.hf.support import SIGLIP_OPTIONS, SIGLIP_TRUNK

# Maps transformers' activation name to the `approximate` argument of torch's GELU.
_GELU_VARIANTS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}


def to_transformers_config(clip: Any, model_type: str, tokenizer: Any) -> Any:
    """Read the config from the modules, which reflect all defaults and any forced size."""
    tower = getattr(clip, "text", clip)
    text = _describe_blocks(tower.transformer.resblocks) | {
        "vocab_size": tower.token_embedding.num_embeddings,
        "max_position_embeddings": len(tower.positional_embedding),
        **{f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")},
    }
    if model_type == "siglip":
        return transformers.SiglipConfig(
            text_config=text | {"projection_size": tower.text_projection.out_features},
            vision_config=_describe_trunk(clip.visual.trunk),
        )
    vision = _describe_blocks(clip.visual.transformer.resblocks) | {
        "image_size": clip.visual.image_size[0],
        "patch_size": clip.visual.patch_size[0],
    }
    # CLIPTextModelWithProjection and CLIPVisionModelWithProjection read it from their tower.
    projection = {"projection_dim": clip.visual.proj.shape[1]}
    # CLIPModel has no logit bias. The config stores it, for users and for the reverse conversion.
    bias = {} if clip.logit_bias is None else {"logit_bias": clip.logit_bias.item()}
    return transformers.CLIPConfig(
        text_config=text | projection, vision_config=vision | projection, **projection, **bias
    )


def _describe_blocks(blocks: Any) -> dict[str, Any]:
    block = blocks[0]
    return _describe_stack(len(blocks), block.attn, block.ln_1, block.mlp.c_fc, block.mlp.gelu)


def _describe_trunk(trunk: Any) -> dict[str, Any]:
    block, embed = trunk.blocks[0], trunk.patch_embed
    cfg = _describe_stack(len(trunk.blocks), block.attn, block.norm1, block.mlp.fc1, block.mlp.act)
    return cfg | {"image_size": embed.img_size[0], "patch_size": embed.patch_size[0]}


def _describe_stack(depth: int, attn: Any, norm: Any, fc: Any, activation: Any) -> dict[str, Any]:
    if isinstance(activation, QuickGELU):
        activation_name = "quick_gelu"
    else:
        is_tanh = isinstance(activation, timm.layers.GELUTanh) or activation.approximate != "none"
        activation_name = "gelu_pytorch_tanh" if is_tanh else "gelu"
    return {
        "num_hidden_layers": depth,
        "num_attention_heads": attn.num_heads,
        "hidden_size": fc.in_features,
        "intermediate_size": fc.out_features,
        "layer_norm_eps": norm.eps,
        "hidden_act": activation_name,
    }


def to_open_clip_architecture(config: Any) -> dict[str, Any]:
    text, vision = config.text_config, config.vision_config
    text_cfg = _build_tower_cfg(text) | {
        "heads": text.num_attention_heads,
        "context_length": text.max_position_embeddings,
        "vocab_size": text.vocab_size,
    }
    architecture: dict[str, Any] = {"quick_gelu": text.hidden_act == "quick_gelu"}
    if config.model_type == "siglip":
        trunk = _find_trunk(vision) | SIGLIP_OPTIONS["vision_cfg"]
        return architecture | {
            "embed_dim": vision.hidden_size,
            "init_logit_bias": -10,
            "custom_text": True,
            "vision_cfg": trunk | {"image_size": vision.image_size},
            "text_cfg": text_cfg | SIGLIP_OPTIONS["text_cfg"],
        }
    if (vision.hidden_act == "quick_gelu") != architecture["quick_gelu"]:
        raise InputError("has QuickGELU in one tower only, which open_clip cannot build.")
    if (bias := getattr(config, "logit_bias", None)) is not None:
        architecture["init_logit_bias"] = bias
    vision_cfg = _build_tower_cfg(vision) | {
        "head_width": vision.hidden_size // vision.num_attention_heads,
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
    }
    towers = {"vision_cfg": vision_cfg, "text_cfg": text_cfg}
    return architecture | {"embed_dim": config.projection_dim} | towers


def _build_tower_cfg(tower: Any) -> dict[str, Any]:
    width, hidden = tower.hidden_size, tower.intermediate_size
    # open_clip computes int(width * ratio), which the exact quotient can round down by one.
    ratio = hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width
    cfg = {"layers": tower.num_hidden_layers, "width": width, "mlp_ratio": ratio}
    if tower.hidden_act not in ("quick_gelu", *_GELU_VARIANTS):
        raise InputError(
            f"has the activation {tower.hidden_act}, which open_clip does not support."
        )
    if _GELU_VARIANTS.get(tower.hidden_act) == "tanh":
        cfg["act_kwargs"] = {"approximate": "tanh"}
    return cfg | {"norm_kwargs": {"eps": tower.layer_norm_eps}}


def _find_trunk(vision: Any) -> dict[str, Any]:
    """Find a timm SigLIP ViT with the sizes of `vision`, preferably at the same image size."""
    size_keys = ("num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size")
    pattern, image_size = f"vit_*_patch{vision.patch_size}_siglip_", vision.image_size
    names = timm.list_models(f"{pattern}{image_size}") + timm.list_models(f"{pattern}*")
    for name in filter(SIGLIP_TRUNK.fullmatch, names):
        with torch.device("meta"):
            candidate = _describe_trunk(timm.create_model(name))
        # The name also determines the GELU variant. The parity check covers that.
        if all(candidate[key] == getattr(vision, key) for key in size_keys):
            needs_resize = candidate["image_size"] != image_size
            resize = {"timm_model_kwargs": {"img_size": image_size}} if needs_resize else {}
            return {"timm_model_name": name} | resize
    raise InputError(
        f"has an image tower (depth {vision.num_hidden_layers}, width {vision.hidden_size}, patch "
        f"size {vision.patch_size}, image size {image_size}) that matches no timm SigLIP ViT, so "
        "open_clip cannot build it. Choose another checkpoint."
    )
