"""Temperature scaling: finds the logit scale whose probabilities fit a dataset best."""

import math

import torch
from torch import Tensor

MAX_SIMILARITIES = 1 << 22  # a larger dataset is calibrated on a subset of its images
MAX_LOGIT_SCALE = 100  # CLIP's limit; without errors, the likelihood rises at any scale
BISECTION_STEPS = 12


def calibrate_logit_scale(
    images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor
) -> float | None:
    """Return the log scale that maximizes the likelihood of each image's matching texts.

    Returns None if an embedding is not finite, or if there is no wrong text to choose.
    """
    stride = math.ceil(len(images) * len(texts) / MAX_SIMILARITIES)
    similarity, is_used = images[::stride] @ texts.T, image_ids % stride == 0
    is_match = torch.zeros_like(similarity, dtype=torch.bool)
    is_match[image_ids[is_used].long() // stride, text_ids[is_used].long()] = True
    if is_match.all() or not similarity.isfinite().all():
        return None
    low, high = 0.0, math.log(MAX_LOGIT_SCALE)
    for _ in range(BISECTION_STEPS):
        logits = math.exp(middle := (low + high) / 2) * similarity
        # The log likelihood's derivative is the expected similarity among matches, minus overall.
        weights = logits.masked_fill(~is_match, -torch.inf).softmax(1) - logits.softmax(1)
        low, high = (middle, high) if (weights * similarity).sum() >= 0 else (low, middle)
    return high
