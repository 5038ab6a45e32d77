"""Conversion of weights between the parameter names of open_clip and transformers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    """The flattened, concatenated sources equal the flattened, concatenated targets."""

    sources: list[str]
    targets: list[str]
    transposed: bool


# Each table maps open_clip's names to transformers'. "*" expands to weight and bias. Names that
# are separated by spaces are the parts of one packed matrix.
_QKV = "self_attn.q_proj.* self_attn.k_proj.* self_attn.v_proj.*"
_BLOCK = {
    "ln_1.*": "layer_norm1.*",
    "attn.in_proj_*": _QKV,
    "attn.out_proj.*": "self_attn.out_proj.*",
    "ln_2.*": "layer_norm2.*",
    "mlp.c_fc.*": "mlp.fc1.*",
    "mlp.c_proj.*": "mlp.fc2.*",
}
_TIMM_BLOCK = {
    "norm1.*": "layer_norm1.*",
    "attn.qkv.*": _QKV,
    "attn.proj.*": "self_attn.out_proj.*",
    "norm2.*": "layer_norm2.*",
    "mlp.fc1.*": "mlp.fc1.*",
    "mlp.fc2.*": "mlp.fc2.*",
}
_TEXT = {
    "token_embedding.weight": "embeddings.token_embedding.weight",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_final.*": "final_layer_norm.*",
}
_VIT = {
    "conv1.weight": "embeddings.patch_embedding.weight",
    "class_embedding": "embeddings.class_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_pre.*": "pre_layrnorm.*",  # transformers' spelling
    "ln_post.*": "post_layernorm.*",
}
_TIMM_VIT = {
    "patch_embed.proj.*": "embeddings.patch_embedding.*",
    "pos_embed": "embeddings.position_embedding.weight",
    "norm.*": "post_layernorm.*",
    "attn_pool.latent": "head.probe",
    "attn_pool.q.* attn_pool.kv.*": "head.attention.in_proj_*",
    "attn_pool.proj.*": "head.attention.out_proj.*",
    "attn_pool.norm.*": "head.layernorm.*",
    "attn_pool.mlp.fc1.*": "head.mlp.fc1.*",
    "attn_pool.mlp.fc2.*": "head.mlp.fc2.*",
}


def to_transformers_weights(clip: Any, hf_model: Any) -> dict[str, Tensor]:
    weights = {"logit_bias": torch.zeros(())} | clip.state_dict()  # SiglipModel requires a bias
    return _apply_rules(_generate_rules(clip, hf_model.config), weights, hf_model.state_dict())


def to_open_clip_weights(hf_model: Any, clip: Any) -> dict[str, Tensor]:
    rules = _generate_rules(clip, hf_model.config)
    inverse = (Rule(rule.targets, rule.sources, rule.transposed) for rule in rules)
    return _apply_rules(inverse, hf_model.state_dict(), clip.state_dict())


def _apply_rules(rules: Iterator[Rule], weights: Mapping, template: Mapping) -> dict[str, Tensor]:
    converted = {}
    for sources, targets, transposed in rules:
        parts = [(weights[name].T if transposed else weights[name]).flatten() for name in sources]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]  # cat would copy a single part
        chunks = joined.split([template[name].numel() for name in targets])
        for name, chunk in zip(targets, chunks, strict=True):
            converted[name] = chunk.view(template[name].shape)
    return converted


def _generate_rules(clip: Any, config: Any) -> Iterator[Rule]:
    text = "text." if hasattr(clip, "text") else ""
    yield from _expand_table({"logit_scale": "logit_scale"})
    yield from _expand_table(_TEXT, text, "text_model.")
    for n in range(config.text_config.num_hidden_layers):
        prefixes = f"{text}transformer.resblocks.{n}.", f"text_model.encoder.layers.{n}."
        yield from _expand_table(_BLOCK, *prefixes)
    if config.model_type == "siglip":
        blocks, block_table = "visual.trunk.blocks", _TIMM_BLOCK
        yield from _expand_table(_TIMM_VIT, "visual.trunk.", "vision_model.")
        yield from _expand_table({f"{text}text_projection.*": "text_model.head.*"})
        yield from _expand_table({"logit_bias": "logit_bias"})
    else:
        blocks, block_table = "visual.transformer.resblocks", _BLOCK
        yield from _expand_table(_VIT, "visual.", "vision_model.")
        # open_clip stores its projections as (width, E), and nn.Linear as (E, width).
        yield Rule(["visual.proj"], ["visual_projection.weight"], transposed=True)
        yield Rule([f"{text}text_projection"], ["text_projection.weight"], transposed=True)
    for n in range(config.vision_config.num_hidden_layers):
        yield from _expand_table(block_table, f"{blocks}.{n}.", f"vision_model.encoder.layers.{n}.")


def _expand_table(table: dict[str, str], prefix: str = "", hf_prefix: str = "") -> Iterator[Rule]:
    for names, hf_names in table.items():
        for suffix in ("weight", "bias") if "*" in names else ("",):
            sources = [prefix + name for name in names.replace("*", suffix).split()]
            targets = [hf_prefix + name for name in hf_names.replace("*", suffix).split()]
            yield Rule(sources, targets, transposed=False)
