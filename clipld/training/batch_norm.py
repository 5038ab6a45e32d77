"""The running statistics of the BatchNorm layers that are in training mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from clipld.runtime.distributed import Ranks


class BatchNormState:
    """Every forward pass updates them, but a step may repeat its passes or be skipped."""

    def __init__(self, model: nn.Module, ranks: Ranks):
        self.ranks = ranks
        self.buffers = [
            buffer
            for module in model.train().modules()
            if module.training and isinstance(module, nn.modules.batchnorm._BatchNorm)
            for buffer in module.buffers(recurse=False)
        ]

    def take_snapshot(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self.buffers]

    def restore_snapshot(self, snapshot: list[Tensor]) -> None:
        for buffer, saved in zip(self.buffers, snapshot, strict=True):
            buffer.data.copy_(saved)  # bypasses autograd, which saves the buffer but never reads it

    @contextmanager
    def preserve_statistics(self) -> Iterator[None]:
        snapshot = self.take_snapshot()
        yield
        self.restore_snapshot(snapshot)

    def average_over_ranks(self) -> None:
        for buffer in self.buffers:
            if buffer.is_floating_point():
                self.ranks.all_reduce_sum(buffer.div_(self.ranks.world_size))
