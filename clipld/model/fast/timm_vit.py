"""The fast path for timm's plain ViT, which is SigLIP's visual tower."""

from typing import Any

import timm
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from clipld.model.fast import blocks
from clipld.model.fast.packing import Packing


def is_standard_trunk(visual: Any) -> bool:
    """Packed tokens have no batch dimension, which rules out stochastic depth."""
    trunk: Any = getattr(visual, "trunk", None)
    return (
        type(trunk) is timm.models.VisionTransformer
        and not getattr(visual, "output_tokens", False)
        and type(trunk.patch_embed) is PatchEmbed
        and not trunk.patch_embed.dynamic_img_pad
        and all(map(_is_standard_block, trunk.blocks))
    )


def _is_standard_block(block: Any) -> bool:
    if (type(block), type(block.attn), type(block.mlp)) != (Block, Attention, Mlp):
        return False
    attn, mlp = block.attn, block.mlp
    absent = block.drop_path1, block.drop_path2, attn.q_norm, attn.k_norm, attn.norm, mlp.norm
    has_dropout = any(m.p for m in block.modules() if isinstance(m, nn.Dropout))
    return all(type(m) is nn.Identity for m in absent) and not has_dropout and attn.gate is None


def pools_class_token(trunk: Any) -> bool:
    return trunk.global_pool == "token" and trunk.attn_pool is None


def patch_trunk(trunk: Any) -> None:
    blocks.add_fast_forward(trunk.patch_embed.proj, blocks.embed_patches)
    for block in trunk.blocks:
        blocks.add_fast_forward(block, _run_block)
        blocks.add_fast_forward(block.attn, _run_attention)
        blocks.add_fast_forward(block.mlp, _run_mlp)
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2):
            blocks.add_fast_forward(layer, blocks.run_linear)


def embed_images(trunk: Any, images: Tensor) -> Tensor:
    """Map (B, 3, H, W) to the first block's input, (B, T, D)."""
    x = trunk.patch_embed.norm(trunk.patch_embed.proj(images, fast={}))
    if trunk.dynamic_img_size:  # the position embedding then expects (B, rows, columns, D)
        x = x.unflatten(1, (images.shape[2] // trunk.patch_embed.patch_size[0], -1))
    return trunk.norm_pre(trunk.patch_drop(trunk._pos_embed(x)))


def _run_block(block: Any, x: Tensor, packing: Packing, pooled_only: bool) -> Tensor:
    attended = block.attn(block.norm1(x), fast={"packing": packing, "pooled_only": pooled_only})
    x = (x.index_select(0, packing.pooled_indices) if pooled_only else x) + block.ls1(attended)
    fast = {} if pooled_only else {"packing": packing}
    return x + block.ls2(block.mlp(block.norm2(x), fast=fast))


def _run_attention(attn: Any, x: Tensor, packing: Packing, pooled_only: bool) -> Tensor:
    qkv = packing.unpack_tokens(attn.qkv(x, fast={"packing": packing}))
    q, k, v = blocks.split_heads(qkv, attn)
    output = blocks.compute_attention(q[:, :, :1] if pooled_only else q, k, v, is_causal=False)
    return attn.proj(output.flatten(0, 1), fast={} if pooled_only else {"packing": packing})


def _run_mlp(mlp: Any, x: Tensor, **fast: Packing) -> Tensor:
    return mlp.fc2(mlp.act(mlp.fc1(x, fast=fast)), fast=fast)
