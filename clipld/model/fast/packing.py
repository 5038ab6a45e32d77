"""Token packing: which tokens of a batch are computed, and how they map back to sequences."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The key of each field of Packing, in field order, in a stored incident.
_STORED_KEYS = ("sequences", "pooled", "causal", "slots", "homes", "real", "followed")


class Packing(NamedTuple):
    """Maps N packed tokens to and from B sequences of length T. Images need no indices."""

    sequence_count: int  # B
    pooled_indices: Tensor  # (B,) the packed index of each sequence's pooled token
    is_causal: bool = False
    unpack_indices: Tensor | None = None  # (B * T,) each position's packed index; any for padding
    pack_indices: Tensor | None = None  # (N,) one position of each packed token
    token_mask: Tensor | None = None  # (B, 1, 1, T) False for padding
    backward_token_count: int | None = None  # tokens per sequence in the backward pass; None: all

    def to_stored(self) -> dict[str, Any]:
        return dict(zip(_STORED_KEYS, self, strict=True))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Packing":
        return cls(*(stored[key] for key in _STORED_KEYS if key in stored))

    def unpack_tokens(self, x: Tensor) -> Tensor:
        """Map (N, D) to (B, T, D), via fp32: a shared token's gradients are summed in 32 bits."""
        if self.unpack_indices is not None:
            x = x.float().index_select(0, self.unpack_indices).to(x.dtype)
        return x.unflatten(0, (self.sequence_count, -1))

    def pack_tokens(self, x: Tensor) -> Tensor:
        """Map (B, T, D) to (N, D)."""
        x = x.flatten(0, 1)
        return x if self.pack_indices is None else x.index_select(0, self.pack_indices)


class TextShape(NamedTuple):
    token_count: int  # N; 0 for a tower that does not pack its tokens
    sequence_count: int  # B
    length: int  # T


class TextInputs(NamedTuple):
    """A text tower's inputs, after all data-dependent work. That is done on the host."""

    tokens: Tensor  # (B, T), or (N,) if packed
    rows: Tensor | None = None  # (rows,) each caption's sequence; None if they are the same
    positions: Tensor | None = None  # (N,)
    packing: Packing | None = None

    @property
    def shape(self) -> TextShape:
        if self.packing is None or self.packing.token_mask is None:
            return TextShape(0, *self.tokens.shape)
        return TextShape(len(self.tokens), *self.packing.token_mask.shape[::3])

    def pad_to(self, shape: TextShape, pad_id: int) -> "TextInputs":
        """Append tokens and sequences that no row reads, so embeddings and gradients are equal."""
        tokens, sequences, length = (new - old for new, old in zip(shape, self.shape, strict=True))
        if self.packing is None:
            padded = F.pad(self.tokens, (0, length), value=pad_id)
            return self._replace(tokens=torch.cat([padded, padded[:1].expand(sequences, -1)]))
        packing: Any = self.packing
        old_length, pack_indices = self.shape.length, packing.pack_indices
        unpack_indices = F.pad(
            packing.unpack_indices.view(-1, old_length), (0, length, 0, sequences)
        )
        token_mask = F.pad(packing.token_mask[:, 0, 0], (0, length, 0, sequences))
        token_mask[:, 0] = True  # attention over no key would be NaN
        packing = packing._replace(
            sequence_count=shape.sequence_count,
            pooled_indices=F.pad(packing.pooled_indices, (0, sequences)),
            unpack_indices=unpack_indices.flatten(),
            pack_indices=F.pad(pack_indices + pack_indices // old_length * length, (0, tokens)),
            token_mask=token_mask[:, None, None],
        )
        assert self.positions is not None
        padded_tokens, positions = (F.pad(x, (0, tokens)) for x in (self.tokens, self.positions))
        return TextInputs(padded_tokens, self.rows, positions, packing)


def find_unique_rows(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct rows, and each row's index among them. `unique` is far slower."""
    order = np.lexsort(tokens.T[::-1])
    is_first = np.append(True, np.diff(tokens[order], axis=0).any(axis=1))
    return tokens[order[is_first]], (is_first.cumsum() - 1)[order.argsort()]


def pack_captions(tokens: np.ndarray, end_indices: np.ndarray) -> TextInputs:
    """Pack `tokens` (rows, context) for a causal tower that pools at `end_indices` (rows,).

    There a token's state depends only on its prefix. So tokens after the end are dropped, and a
    repeated caption or a common prefix such as "a photo of a" is computed once.
    """
    length = int(end_indices.max()) + 1
    tokens = np.where(np.arange(length) > end_indices[:, None], -1, tokens[:, :length])
    tokens, rows = find_unique_rows(tokens)  # (B, T)
    mask = tokens >= 0
    # Sorting made captions with a common prefix adjacent, so each is compared to the previous row.
    is_new = mask.copy()
    is_new[1:] &= (tokens[1:] != tokens[:-1]).cumsum(axis=1) > 0
    pack_indices = np.flatnonzero(is_new)
    new_indices = is_new.cumsum().reshape(tokens.shape) - 1
    unpack_indices = np.maximum.accumulate(new_indices * is_new)  # shared: the previous row's
    pooled_indices = unpack_indices[np.arange(len(tokens)), mask.sum(axis=1) - 1]
    arrays = pooled_indices, unpack_indices.ravel(), pack_indices, mask[:, None, None]
    pooled, unpack, pack, token_mask = map(torch.from_numpy, arrays)
    packing = Packing(len(tokens), pooled, True, unpack, pack, token_mask)
    ids, positions = tokens.ravel()[pack_indices], pack_indices % length
    return TextInputs(torch.tensor(ids), torch.tensor(rows), torch.tensor(positions), packing)
