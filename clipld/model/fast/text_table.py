"""A frozen text tower's embeddings of every training caption, computed once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipld.model.fast.packing import TextInputs
from clipld.model.fast.text import TextForward


def build_text_lookup(clip: Any, tokens: Tensor, embeddings: Tensor) -> TextForward:
    """Return a forward function that maps each row of `tokens` to its embedding."""
    keys = _to_keys(tokens)
    order = keys.argsort()

    def find_rows(batch: Tensor) -> TextInputs:
        rows = order.take(keys.searchsorted(expected := _to_keys(batch), sorter=order), mode="clip")
        assert (keys[rows] == expected).all(), "the tokenizer is not deterministic"
        return TextInputs(torch.from_numpy(rows[:, None]))

    return TextForward(clip, find_rows, lambda inputs: embeddings[inputs.tokens[:, 0]])


def _to_keys(tokens: Tensor) -> np.ndarray:
    """View each row as one opaque value, so that it can be sorted and searched."""
    rows = np.ascontiguousarray(tokens.numpy(), np.int32)
    return rows.view(f"V{rows.shape[1] * 4}").ravel()
