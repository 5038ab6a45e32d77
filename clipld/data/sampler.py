"""Chooses each step's rows and extra classes, as a function of the seed and the step."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from clipld.data.index import DatasetIndex
from clipld.data.tokenization import TokenCache
from clipld.runtime.distributed import Ranks


class Sampler(Protocol):
    def get_row_indices(self, step: int) -> np.ndarray:
        """Return the rows of the global batch at `step`, identically on every rank."""


def build_sampler(index: DatasetIndex, batch_size: int, seed: int) -> Sampler:
    """Return the sampler of `index`. An epoch has `len(index) // batch_size` steps."""
    sampler_class = StratifiedSampler if index.row_weights is None else WeightedSourceSampler
    return sampler_class(index, batch_size, seed)


class StratifiedSampler:
    """Draws batches from `compute_epoch_order`, dropping each epoch's last partial batch."""

    def __init__(self, index: DatasetIndex, batch_size: int, seed: int):
        self.batch_size, self.steps_per_epoch = batch_size, len(index) // batch_size
        # Two epochs, since prefetching may be an epoch ahead of the current step.
        self._get_order = lru_cache(maxsize=2)(partial(self._compute_order, index, seed))

    def get_row_indices(self, step: int) -> np.ndarray:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        return self._get_order(epoch)[batch_index * self.batch_size :][: self.batch_size]

    @staticmethod
    def _compute_order(index: DatasetIndex, seed: int, epoch: int) -> np.ndarray:
        return compute_epoch_order(index, seed, epoch)


class WeightedSourceSampler(StratifiedSampler):
    """Draws each row in proportion to its weight, and spreads each source over the epoch.

    A source continues its shuffled passes across epochs, so no row repeats before all were drawn.
    """

    @staticmethod
    def _compute_order(index: DatasetIndex, seed: int, epoch: int) -> np.ndarray:
        weights, source_ids = np.unique(np.asarray(index.row_weights), return_inverse=True)
        totals = np.cumsum(weights * np.bincount(source_ids))
        bounds = np.round(np.r_[0, totals] / totals[-1] * len(index)).astype(int)
        rng, orders, positions = np.random.default_rng([seed, epoch, 5]), [], []
        for source_id, count in enumerate(np.diff(bounds).tolist()):
            rows = np.flatnonzero(source_ids == source_id)
            groups = np.unique(_get_groups(index)[rows], return_inverse=True)[1]
            first_pass, start = divmod(epoch * count, len(rows))
            passes = [
                _shuffle_evenly(groups, np.random.default_rng([seed, number, source_id, 6]))
                for number in range(first_pass, first_pass + (start + count) // len(rows) + 1)
            ]
            orders.append(rows[np.concatenate(passes)[start : start + count]])
            positions.append((np.arange(count) + rng.random(count)) / max(1, count))
        return np.concatenate(orders)[np.concatenate(positions).argsort(kind="stable")]


def compute_epoch_order(index: DatasetIndex, seed: int, epoch: int) -> np.ndarray:
    """Shuffle the rows, spreading each class, or each image's captions, evenly over the epoch.

    Batches are then balanced, and a run shorter than an epoch sees the most distinct images.
    """
    return _shuffle_evenly(_get_groups(index), np.random.default_rng([seed, epoch]))


def _get_groups(index: DatasetIndex) -> np.ndarray:
    return index.text_ids if index.is_labelled else index.image_ids


def _shuffle_evenly(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows = rng.permutation(np.arange(len(groups), dtype=np.int32))
    sizes = np.bincount(groups).astype(np.int32)
    if sizes.max() == 1:
        return rows
    rows = rows[groups[rows].argsort(kind="stable")]
    group_starts = (sizes.cumsum(dtype=np.int32) - sizes).repeat(sizes)
    # Row k of a group of n gets a uniform position in [k / n, (k + 1) / n).
    offsets = np.arange(len(rows), dtype=np.int32) - group_starts + rng.random(len(rows))[rows]
    return rows[(offsets / sizes.repeat(sizes)).argsort(kind="stable")]


class ClassPrompts(NamedTuple):
    tokens: Tensor  # (C, context length)
    ids: Tensor  # (C,)

    def split_evenly(self, count: int) -> list["ClassPrompts"]:
        return list(
            map(ClassPrompts, self.tokens.tensor_split(count), self.ids.tensor_split(count))
        )


@dataclass(frozen=True)
class ClassSampler:
    """Draws up to `max_classes` classes per step as extra negatives; none for captioned data."""

    token_cache: TokenCache
    max_classes: int
    seed: int
    ranks: Ranks

    def sample_classes(self, step: int) -> ClassPrompts:
        """Return this rank's partition. Partitions have equal sizes, so a class may repeat."""
        index, rng = self.token_cache.index, np.random.default_rng([self.seed, step, 4])
        count = min(self.max_classes, len(index.texts)) if index.is_labelled else 0
        text_ids = rng.choice(len(index.texts), count, replace=False)
        prompts = rng.integers(len(index.prompts) or 1, size=count)
        rank, world_size = self.ranks.rank, self.ranks.world_size
        local = np.arange(rank, count + -count % world_size, world_size) % max(1, count)
        return ClassPrompts(*self.token_cache.get_tokens(text_ids[local], prompts[local]))
