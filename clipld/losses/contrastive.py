"""CLIP's and SigLIP's losses, with multiple positives. Without repeats, they equal open_clip's."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clipld.losses.base import Embeddings, Loss, LossOutput, Targets
from clipld.runtime.distributed import Ranks

MAX_BLOCK_ELEMENTS = 1 << 22  # logits in memory at once


def build_contrastive_loss(clip: Any, min_temperature: float, ranks: Ranks) -> Loss:
    """Return the sigmoid loss for a model with a logit bias, and otherwise the softmax loss."""
    if clip.logit_bias is not None:
        return SigmoidLoss((clip.logit_scale, clip.logit_bias), ranks)
    return SoftmaxLoss(
        (clip.logit_scale,), ranks, compute_logit_scale_offset(clip, min_temperature)
    )


def compute_logit_scale_offset(clip: Any, min_temperature: float) -> float:
    """Return what the loss subtracts from the log scale to start at `min_temperature`.

    At CLIP's temperature of 0.01, a barely correct pair has almost no gradient. A sigmoid model's
    bias is calibrated to its scale, so its offset is 0.
    """
    if clip.logit_bias is not None or not min_temperature:
        return 0.0
    return max(0.0, clip.logit_scale.item() + math.log(min_temperature))


@dataclass(frozen=True)
class _BlockedLoss(ABC):
    """Each rank computes only its own rows of the logits, and backpropagates a block at a time."""

    parameters: tuple[Tensor, ...]  # the log scale, and any bias
    ranks: Ranks
    logit_scale_offset: float = 0.0

    def compute_loss(self, embeddings: Embeddings, targets: Targets) -> LossOutput:
        ranks, local_size = self.ranks, len(targets.sample_ids)
        ids, class_ids = map(ranks.all_gather, targets)
        images, texts, classes = (ranks.all_gather(part.detach()) for part in embeddings)
        scalars = (self.parameters[0] - self.logit_scale_offset, *self.parameters[1:])
        leaves = [
            x.detach().requires_grad_() for x in (images, torch.cat([texts, classes]), *scalars)
        ]
        weights, size = _compute_column_weights(ids[:, 1], class_ids), len(ids)
        means = images.new_zeros(3)  # of the loss, the count of positives, and its logarithm
        block_size, stop = max(1, MAX_BLOCK_ELEMENTS // len(weights)), (ranks.rank + 1) * local_size
        with torch.enable_grad():
            for start in range(stop - local_size, stop, block_size):
                rows = slice(start, min(start + block_size, stop))
                is_positive = (ids[rows, :1] == ids[:, 0]) | (ids[rows, 1:] == ids[:, 1])
                counts = is_positive.sum(dim=1, keepdim=True).float()
                loss = self._compute_block_loss(rows, is_positive, weights, *leaves)
                (loss / size).backward()
                means += torch.stack([loss.detach(), counts.sum(), counts.log().sum()]) / size
        gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        ranks.all_reduce_sum(means, *gradients)

        by_embedding = [gradients[0], *gradients[1].split([size, len(classes)])]
        local = [gradient.tensor_split(ranks.world_size)[ranks.rank] for gradient in by_embedding]
        loss = _AttachGradients.apply(means[0], [*local, *gradients[2:]], *embeddings, *scalars)
        bounds = self._compute_loss_bounds(size, size + weights[size:].sum(), *means[1:])
        return LossOutput(
            loss, *bounds, *(x.var(dim=0, correction=0).sum() for x in (images, texts))
        )

    @abstractmethod
    def _compute_block_loss(
        self, rows: slice, is_positive: Tensor, weights: Tensor, *leaves: Tensor
    ) -> Tensor:
        """Return the sum over `rows`. `leaves` are the images, the columns and the parameters."""

    @abstractmethod
    def _compute_loss_bounds(
        self, batch_size: int, column_count: Tensor, positives: Tensor, log_positives: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the chance loss and the minimum loss, from the mean (log) count of positives."""


class SoftmaxLoss(_BlockedLoss):
    def _compute_block_loss(
        self, rows: slice, is_positive: Tensor, weights: Tensor, *leaves: Tensor
    ) -> Tensor:
        images, columns, scale = leaves
        targets = is_positive / is_positive.sum(dim=1, keepdim=True).float()
        log_weights = weights.log().clamp(min=-1e4)  # a target of 0 times -inf would be NaN
        to_texts = torch.addmm(log_weights, scale.exp() * images[rows], columns.T)
        to_images = scale.exp() * columns[rows] @ images.T
        text_loss, image_loss = (
            -(logits.log_softmax(dim=1)[:, : len(images)] * targets).sum() / 2
            for logits in (to_texts, to_images)
        )
        return text_loss + image_loss

    def _compute_loss_bounds(
        self, batch_size: int, column_count: Tensor, positives: Tensor, log_positives: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (column_count.log() + math.log(batch_size)) / 2, log_positives


class SigmoidLoss(_BlockedLoss):
    def _compute_block_loss(
        self, rows: slice, is_positive: Tensor, weights: Tensor, *leaves: Tensor
    ) -> Tensor:
        images, columns, scale, bias = leaves
        logits = scale.exp() * images[rows] @ columns.T + bias
        text_logits, class_logits = logits[:, : len(images)], logits[:, len(images) :]
        text_terms = F.logsigmoid(text_logits.where(is_positive, -text_logits)).sum()
        return -text_terms - (F.logsigmoid(-class_logits) * weights[len(images) :]).sum()

    def _compute_loss_bounds(
        self, batch_size: int, column_count: Tensor, positives: Tensor, log_positives: Tensor
    ) -> tuple[Tensor, Tensor]:
        prior = (positives / column_count).clamp(max=1)
        return column_count * F.binary_cross_entropy(prior, prior), 0 * prior


class _AttachGradients(torch.autograd.Function):
    """Makes `loss` differentiable with respect to `inputs`, given its precomputed gradients."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * output_gradient for gradient in ctx.gradients)


def _compute_column_weights(text_ids: Tensor, class_ids: Tensor) -> Tensor:
    """Weight the texts and extra classes so that each class counts once, as in a classifier."""
    if not len(class_ids):
        return torch.ones(len(text_ids), device=text_ids.device)
    is_absent = _count_occurrences(class_ids, text_ids) == 0
    class_weights = is_absent / _count_occurrences(class_ids, class_ids)
    return torch.cat([1 / _count_occurrences(text_ids, text_ids), class_weights])


def _count_occurrences(values: Tensor, sequence: Tensor) -> Tensor:
    """Count each of `values` in `sequence`, without the GPU synchronization of `unique`."""
    ordered, values = sequence.sort().values, values.contiguous()
    return torch.searchsorted(ordered, values, right=True) - torch.searchsorted(ordered, values)
