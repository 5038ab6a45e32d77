"""Collectives for the ranks of a torchrun or srun job. With one rank, they are no-ops."""

import atexit
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from clipld.errors import TrainingError
from clipld.runtime.launch import read_launch
from clipld.runtime.network import select_gloo_interface


@dataclass(frozen=True)
class Ranks:
    """This process's view of the default group. All ranks must call its methods in one order."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def get_current(cls) -> "Ranks":
        is_distributed = dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if is_distributed else cls()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only one that prints and writes files."""
        return self.rank == 0

    def all_gather(self, rows: Tensor) -> Tensor:
        """Concatenate each rank's (B, ...) into (world_size * B, ...)."""
        if self.world_size == 1 or not len(rows):
            return rows
        parts = [torch.empty_like(rows) for _ in range(self.world_size)]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    def all_reduce_sum(self, *tensors: Tensor) -> None:
        for tensor in tensors if self.world_size > 1 else ():
            dist.all_reduce(tensor)

    def all_reduce_max(self, number: int) -> int:
        """Reduce on the CPU, so that the call does not synchronize with a GPU."""
        if self.world_size == 1:
            return int(number)
        dist.all_reduce(maximum := torch.tensor(number), dist.ReduceOp.MAX)
        return int(maximum)

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_main[Value](self, function: Callable[..., Value], *args: Any) -> Value:
        """Call `function` on rank 0, and return its result on every rank."""
        result: Any = function(*args) if self.is_main else None
        return self.all_gather_object(result)[0]


def is_sharded(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, without the second that importing the class takes."""
    return hasattr(tensor, "full_tensor")


def get_local_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_to_main[Tree](tree: Tree, ranks: Ranks) -> Tree:
    """Replace each sharded tensor in `tree` by the full tensor, in rank 0's host memory."""

    def gather_tensor(tensor: Any) -> Tensor | None:
        if not is_sharded(tensor):
            return tensor
        full_tensor = tensor.full_tensor()  # one at a time, to bound device memory
        return full_tensor.cpu() if ranks.is_main else None

    return tree_map_only(Tensor, gather_tensor, tree)


def shard_like(reference: Any, tensor: Tensor) -> Tensor:
    """Shard a full `tensor` like `reference`, if that is sharded and has the same shape."""
    if is_sharded(tensor) or not (is_sharded(reference) and tensor.shape == reference.shape):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = reference.device_mesh, reference.placements
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def get_world_size() -> int:
    return read_launch().world_size


@contextmanager
def init_distributed(device: torch.device, timeout_minutes: float) -> Iterator[Ranks]:
    """Join the job's process group, if any, and silence warnings on the ranks other than 0."""
    if (launch := read_launch()).world_size == 1:
        yield Ranks()
        return
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        rank, size, timeout = launch.rank, launch.world_size, timedelta(minutes=timeout_minutes)
        store = next(dist.rendezvous(launch.init_method, rank, size, timeout=timeout))[0]
        store = dist.PrefixStore(f"clipld/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        master_host = urlsplit(launch.init_method).hostname or os.environ["MASTER_ADDR"]
        select_gloo_interface(store, master_host, rank, size)
        dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    atexit.unregister(_destroy_process_group)
    ranks, logger = Ranks.get_current(), logging.getLogger("clipld")
    level = logger.level
    logger.setLevel(level if ranks.is_main else logging.ERROR)
    try:
        yield ranks
    except RuntimeError as error:
        if re.search(r"Connection (closed|reset) by peer|Broken pipe", str(error)):
            message = f"Another rank disconnected from rank {ranks.rank}. See that rank's error."
            raise TrainingError(message) from None
        if "Timed out waiting" in str(error):
            raise TrainingError(
                f"Rank {ranks.rank} waited {timeout_minutes:g} minutes for another rank. If that "
                "rank is slow and not stuck, raise --dist-timeout."
            ) from None
        raise
    finally:
        logger.setLevel(level)
    atexit.register(_destroy_process_group)  # a failed rank must exit without waiting for others


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
