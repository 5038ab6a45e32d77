"""The fast path for open_clip's and timm's ViTs."""

import math
from functools import partial
from typing import Any

import torch
from open_clip.transformer import VisionTransformer
from torch import Tensor

from clipld.model.fast import blocks, timm_vit
from clipld.model.fast.packing import Packing


def build_fast_image_forward(clip: Any) -> partial[Tensor] | None:
    """Return a function from (B, 3, H, W) to (B, E), or None if the tower has no fast path."""
    if timm_vit.is_standard_trunk(visual := clip.visual):
        timm_vit.patch_trunk(visual.trunk)
        return partial(_encode_with_timm, visual)
    if not _is_standard_vit(visual):
        return None
    blocks.patch_blocks(visual)
    blocks.add_fast_forward(visual.conv1, blocks.embed_patches)
    return partial(_encode_images, visual)


def _encode_images(visual: Any, images: Tensor) -> Tensor:
    x = visual.conv1(images, fast={})
    x = torch.cat([visual.class_embedding.to(x.dtype).expand(len(x), 1, -1), x], dim=1)
    x = visual.ln_pre(visual.patch_dropout(x + visual.positional_embedding.to(x.dtype)))
    x = _run_blocks(visual, visual.transformer.resblocks, images, x, _pools_class_token(visual))
    return blocks.apply_projection(visual._pool(x)[0], visual.proj)


def _encode_with_timm(visual: Any, images: Tensor) -> Tensor:
    x = timm_vit.embed_images(trunk := visual.trunk, images)
    x = _run_blocks(visual, trunk.blocks, images, x, timm_vit.pools_class_token(trunk))
    return visual.head(trunk.forward_head(trunk.norm(x)))


def _run_blocks(visual: Any, layers: Any, images: Tensor, x: Tensor, pooled_only: bool) -> Tensor:
    """Map (B, T, D) to the same shape, or to the class token (B, 1, D) if `pooled_only`."""
    packing = Packing(len(x), pooled_indices=torch.arange(len(x), device=x.device) * x.shape[1])
    is_full_size = images.shape[2:] == tuple(visual.image_size)  # else too few tokens to skip any
    if (fraction := getattr(visual, "backward_skip", 0)) and is_full_size:
        packing = packing._replace(backward_token_count=math.ceil((1 - fraction) * x.shape[1]))
    return packing.unpack_tokens(
        blocks.run_blocks(layers, packing.pack_tokens(x), packing, pooled_only)
    )


def _is_standard_vit(visual: Any) -> bool:
    return isinstance(visual, VisionTransformer) and blocks.has_standard_blocks(visual)


def _pools_class_token(visual: Any) -> bool:
    return visual.pool_type == "tok" and visual.attn_pool is None


def can_skip_backward(clip: Any) -> bool:
    """Average pooling spreads the gradient over all tokens, so none can be skipped."""
    if timm_vit.is_standard_trunk(visual := clip.visual):
        return visual.trunk.global_pool in ("token", "map")
    return _is_standard_vit(visual) and _pools_class_token(visual)


def set_backward_skip(clip: Any, fraction: float) -> None:
    """Omit `fraction` of each image's tokens from the fast path's backward pass."""
    clip.visual.backward_skip = fraction


def unfuse_timm_attention(clip: Any, device: torch.device, dtype: torch.dtype) -> None:
    """For the attention modules that run their stock forward, as all of EVA's do."""
    trunk: Any = getattr(clip.visual, "trunk", None)
    patch_count = getattr(getattr(trunk, "patch_embed", None), "num_patches", None)
    if patch_count and blocks.is_faster_unfused(device, dtype, patch_count):
        for module in trunk.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False
