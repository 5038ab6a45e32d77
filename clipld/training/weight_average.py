"""A power-function EMA of the weights, which is one more candidate for the saved model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from clipld.runtime.distributed import get_local_shard, shard_like

POWER = 4  # step t has weight t ** POWER, so the average lags by a sixth of a run of any length


class WeightAverage:
    def __init__(self, model: nn.Module, enabled: bool):
        self.weights = {n: p for n, p in model.named_parameters() if p.requires_grad and enabled}
        self.reset_to_model()

    def reset_to_model(self) -> None:
        self.averages = {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Add the weights after `step`, which counts from 1."""
        if self.averages:
            torch._foreach_lerp_(*self._get_local_shards(), 1 - (1 - 1 / step) ** (POWER + 1))

    @contextmanager
    def swap_into_model(self) -> Iterator[None]:
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    @torch.no_grad()
    def _swap_weights(self) -> None:
        for average, weight in zip(*self._get_local_shards(), strict=True):
            original = weight.clone()
            weight.copy_(average)
            average.copy_(original)

    def _get_local_shards(self) -> tuple[list[Tensor], list[Tensor]]:
        weights = [get_local_shard(self.weights[name]) for name in self.averages]
        return list(map(get_local_shard, self.averages.values())), weights

    def state_dict(self) -> dict[str, Tensor]:
        return self.averages

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.averages = {
            name: self.averages[name].copy_(shard_like(self.averages[name], average))
            for name, average in state.items()
        }
