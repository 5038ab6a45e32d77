"""The interface between a training step and its loss."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Embeddings(NamedTuple):
    """One rank's unit-length fp32 embeddings."""

    images: Tensor  # (B, E)
    texts: Tensor  # (B, E)
    classes: Tensor  # (C, E): extra negatives for the images; C may be 0


class Targets(NamedTuple):
    sample_ids: Tensor  # (B, 2): image id, and caption or class id; equal ids are positives
    class_ids: Tensor  # (C,)


class LossOutput(NamedTuple):
    """Scalars for the global batch, identical on all ranks."""

    loss: Tensor
    chance_loss: Tensor  # the minimum for a model that distinguishes no samples
    min_loss: Tensor  # the minimum for any model
    image_variance: Tensor  # of the embeddings: 0 if all are equal, and at most 1
    text_variance: Tensor


class Loss(Protocol):
    def compute_loss(self, embeddings: Embeddings, targets: Targets) -> LossOutput:
        """Return the global loss. Its backward pass must give this rank the global gradient."""
