"""`--backward-skip`: linear layers that backpropagate only the tokens with the largest gradients.

In a ViT that pools its class token, most of the gradient is concentrated in a few tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clipld.model.fast.packing import Packing


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor, packing: Packing | None) -> Tensor:
    """Apply `F.linear` to packed tokens, (N, D). Skipping does not change the output."""
    if packing is None or packing.backward_token_count is None:
        return F.linear(x, weight, bias)
    return _TopKLinear.apply(x, weight, bias, packing.sequence_count, packing.backward_token_count)


class _TopKLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, images: int, k: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.image_count, ctx.k = images, k
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # Select per image, so the result is independent of microbatches and ranks, and no shape
        # needs a GPU sync. topk ranks NaN highest, so Guard still detects it.
        norms = torch.linalg.vector_norm(gradient, dim=1).view(ctx.image_count, -1)  # (B, T)
        offsets = torch.arange(ctx.image_count, device=x.device)[:, None] * norms.shape[1]
        rows = (offsets + norms.topk(ctx.k).indices).flatten()
        top = gradient.index_select(0, rows)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = top.new_zeros(x.shape).index_copy_(0, rows, top @ weight.to(top.dtype))
        if ctx.needs_input_grad[1]:
            grad_weight = top.T @ x.index_select(0, rows).to(top.dtype)
        grad_bias = gradient.sum(dim=0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, None
