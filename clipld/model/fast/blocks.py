"""open_clip's transformer block on packed tokens."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipld.model.fast.backward_skip import apply_linear
from clipld.model.fast.packing import Packing
from clipld.model.forward_patches import Forward, Patch, set_forward_patch


def has_standard_blocks(tower: Any) -> bool:
    return all(isinstance(block, ResidualAttentionBlock) for block in tower.transformer.resblocks)


def patch_blocks(tower: Any) -> None:
    for block in tower.transformer.resblocks:
        add_fast_forward(block, _run_block)
        add_fast_forward(block.attn, _run_attention)
        add_fast_forward(block.mlp, _run_mlp)
        for layer in (block.attn.out_proj, block.mlp.c_fc, block.mlp.c_proj):
            add_fast_forward(layer, run_linear)


def add_fast_forward(module: nn.Module, function: Forward) -> None:
    """Make `module(x, fast=kwargs)` run `function`, so that hooks, sharding and patches apply."""
    set_forward_patch(module, Patch.FAST_PATH, lambda _: partial(_select_path, module, function))


def _select_path(module: Any, function: Any, *args: Any, fast: Any = None, **kwargs: Any) -> Any:
    if fast is None:
        return type(module).forward(module, *args, **kwargs)
    return function(module, *args, **fast)


def run_blocks(blocks: Any, x: Tensor, packing: Packing, pooled_only: bool) -> Tensor:
    """Map (N, D) to (N, D), or to the pooled tokens (B, D) if `pooled_only`."""
    for block in blocks:  # the keys of `fast` are stored in incidents
        x = block(x, fast={"packing": packing, "pooled_only": pooled_only and block is blocks[-1]})
    return x


def _run_block(block: Any, x: Tensor, packing: Packing, pooled_only: bool) -> Tensor:
    attended = block.attn(block.ln_1(x), fast={"packing": packing, "pooled_only": pooled_only})
    x = (x.index_select(0, packing.pooled_indices) if pooled_only else x) + block.ls_1(attended)
    fast = {} if pooled_only else {"packing": packing}
    return x + block.ls_2(block.mlp(block.ln_2(x), fast=fast))


def run_linear(layer: Any, x: Tensor, packing: Packing | None = None) -> Tensor:
    return apply_linear(x, layer.weight, layer.bias, packing)


def _run_attention(attn: Any, x: Tensor, packing: Packing, pooled_only: bool) -> Tensor:
    if pooled_only:
        return attn.out_proj(_compute_pooled_attention(attn, x, packing))
    qkv = apply_linear(x, attn.in_proj_weight, attn.in_proj_bias, packing)
    q, k, v = split_heads(packing.unpack_tokens(qkv), attn)
    # Padding follows the real tokens, so the causal mask excludes it.
    output = packing.pack_tokens(compute_attention(q, k, v, packing.is_causal))
    return attn.out_proj(output, fast={"packing": packing})


def compute_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    """Map (B, heads, T, head_dim) to (B, T, D)."""
    if is_faster_unfused(q.device, q.dtype, length := k.shape[2]):
        logits = (q * q.shape[-1] ** -0.5) @ k.mT  # (B, heads, T, T)
        if is_causal:
            logits += logits.new_full((length, length), -torch.inf).triu(1)
        output = logits.softmax(dim=-1) @ v
    else:
        output = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    return output.transpose(1, 2).flatten(2)


def is_faster_unfused(device: torch.device, dtype: torch.dtype, length: int) -> bool:
    # On a CPU in bf16, the backward pass of fused attention is several times slower. Long
    # sequences still use it, to save memory.
    return device.type == "cpu" and dtype == torch.bfloat16 and length <= 300


def _compute_pooled_attention(attn: Any, x: Tensor, packing: Packing) -> Tensor:
    """Map (N, D) to (B, D). All tokens are keys and values; only pooled tokens are queries."""
    sizes = [x.shape[1], 2 * x.shape[1]]
    q_weight, kv_weight = attn.in_proj_weight.split(sizes)
    q_bias, kv_bias = attn.in_proj_bias.split(sizes)
    pooled = x.index_select(0, packing.pooled_indices)
    (q,) = split_heads(F.linear(pooled, q_weight, q_bias)[:, None], attn)
    k, v = split_heads(packing.unpack_tokens(apply_linear(x, kv_weight, kv_bias, packing)), attn)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=packing.token_mask).flatten(1)


def split_heads(x: Tensor, attn: Any) -> list[Tensor]:
    """Split (B, T, n * D) into n tensors of shape (B, heads, T, head_dim)."""
    parts = x.unflatten(2, (-1, attn.num_heads, attn.head_dim)).unbind(2)
    return [part.transpose(1, 2) for part in parts]


def _run_mlp(mlp: Any, x: Tensor, packing: Packing | None = None) -> Tensor:
    is_autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    dtype = is_autocast and torch.get_autocast_dtype(x.device.type)
    # The rescaling below could overflow fp16.
    if type(mlp.gelu) is not QuickGELU or any(map(_is_intercepted, mlp)) or dtype == torch.float16:
        fast = {"packing": packing} if packing else {}
        return mlp.c_proj(mlp.gelu(mlp.c_fc(x, fast=fast)), fast=fast)
    # QuickGELU(h) = silu(1.702 h) / 1.702. With the constants moved outside the two matmuls, the
    # wide hidden tensor needs one kernel instead of three.
    hidden = apply_linear(x * 1.702, mlp.c_fc.weight, mlp.c_fc.bias * 1.702, packing)
    c_proj = mlp.c_proj.weight, mlp.c_proj.bias * 1.702
    if packing and packing.backward_token_count:  # a checkpoint would recompute this matmul
        return apply_linear(F.silu(hidden), *c_proj, packing) / 1.702
    # Save `hidden` once instead of three times: the backward pass recomputes the SiLU only.
    x = checkpoint(_project_silu, hidden, *c_proj, use_reentrant=False, preserve_rng_state=False)
    return x / 1.702


def _is_intercepted(layer: nn.Module) -> bool:
    """Return whether `layer` has a hook or another patch, such as fp32, and so must be called."""
    forward = vars(layer).get("forward")
    is_plain = forward is None or (isinstance(forward, partial) and forward.func is _select_path)
    return bool(layer._forward_hooks) or not is_plain


def _project_silu(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(F.silu(hidden), weight, bias)


def embed_patches(conv: Any, images: Tensor) -> Tensor:
    """Compute a convolution whose stride equals its kernel size as a matmul, which is faster."""
    height, width = conv.kernel_size
    patches = images.unfold(2, height, height).unfold(3, width, width)  # (B, 3, rows, cols, h, w)
    patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)  # (B, patches, 3 * h * w)
    return F.linear(patches, conv.weight.flatten(1), conv.bias)


def apply_projection(x: Tensor, projection: nn.Module | Tensor | None) -> Tensor:
    if projection is None:
        return x
    return projection(x) if isinstance(projection, nn.Module) else x @ projection
