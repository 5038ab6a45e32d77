"""Allocates the image cache on the device, in host memory or on disk.

Its file has no name, so the operating system frees it even after a kill. The other ranks of a node
map the same file through /proc.
"""

import math
import mmap
import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipld.runtime import memory
from clipld.runtime.distributed import Ranks

SLOT_DTYPE = np.dtype([("key", np.int64), ("aspect_ratio", np.float64)])  # a key of 0: empty
# Left free per model parameter, for saving a checkpoint and for storing three of them.
RESERVED_BYTES = {"host": 16, "disk": 64}
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


class Storage(NamedTuple):
    location: str  # "device", "host" or "disk"
    slots: np.ndarray  # (capacity,) of SLOT_DTYPE, on the host
    pixels: Tensor  # (capacity, H, W, 3), uint8


@dataclass(frozen=True)
class StorageAllocator:
    mode: str  # the value of --image-cache
    device: torch.device
    ranks: Ranks  # those that share the storage, within each node; all of them must allocate
    directory: Path | None = None  # for disk storage; by default the temporary directory
    parameter_count: int = 0
    max_bytes: float = math.inf

    def allocate_storage(self, image_count: int, shape: tuple[int, ...]) -> Storage | None:
        """Use the first location that holds all images, or else the one that holds the most."""
        image_bytes, location, capacity = math.prod(shape) + SLOT_DTYPE.itemsize, "", 0
        for candidate in self._list_locations():
            with suppress(OSError):
                count = int(min(self._get_budget(candidate), self.max_bytes)) // image_bytes
                if capacity < min(image_count, count):
                    location, capacity = candidate, min(image_count, count)
        if self._list_locations() == ["device"] or location == "device":  # no collective follows
            with suppress(torch.OutOfMemoryError):
                pixels = torch.empty(capacity, *shape, dtype=torch.uint8, device=self.device)
                return (
                    Storage(location, np.zeros(capacity, SLOT_DTYPE), pixels) if capacity else None
                )
            return None
        location, buffer = self._map_shared_buffer(location, capacity * image_bytes)
        if not buffer:
            return None
        slots = np.frombuffer(buffer, SLOT_DTYPE, len(buffer) // image_bytes)
        array = np.frombuffer(buffer, np.uint8, offset=slots.nbytes).reshape(-1, *shape)
        return Storage(location, slots, torch.from_numpy(array))

    def _list_locations(self) -> list[str]:
        is_gpu = self.device.type == "cuda"
        if self.mode == "auto":  # each rank sees other images in each epoch, so ranks must share
            return ["device"] * (is_gpu and self.ranks.world_size == 1) + ["host", "disk"]
        return {"off": [], "device": ["device" if is_gpu else "host"]}.get(self.mode, [self.mode])

    def _get_directory(self, location: str) -> Path | None:
        """Return None for host memory that no other rank shares, which needs no file."""
        if location == "disk":
            return self.directory or Path(tempfile.gettempdir())
        return SHARED_MEMORY_DIRECTORY if self.ranks.world_size > 1 else None

    def _get_budget(self, location: str) -> int:
        if location == "device":
            return memory.compute_budget(*torch.cuda.mem_get_info(self.device))
        reserved_bytes = RESERVED_BYTES[location] * self.parameter_count
        if directory := self._get_directory(location):
            return memory.get_disk_budget(directory, reserved_bytes)
        return memory.get_host_budget(reserved_bytes)

    def _map_shared_buffer(self, location: str, size: int) -> tuple[str, mmap.mmap | None]:
        """Return the location and the buffer that the node's first rank chose and created."""
        hosts = self.ranks.all_gather_object(socket.gethostname())
        owner, buffer, handle = hosts.index(hosts[self.ranks.rank]), None, None
        with ExitStack() as stack:
            with suppress(OSError):  # the run continues without a cache
                if size and owner == self.ranks.rank:
                    buffer, handle = self._create_buffer(location, size, stack)
            location, handle = self.ranks.all_gather_object((location, handle))[owner]
            # In another PID namespace, the path names another file.
            with suppress(OSError):
                if not buffer and handle and os.path.samestat(Path(handle[0]).stat(), handle[1]):
                    buffer = mmap.mmap(stack.enter_context(Path(handle[0]).open("r+b")).fileno(), 0)
            self.ranks.all_gather_object(None)  # the owner's descriptor stays open until here
        return location, buffer

    def _create_buffer(
        self, location: str, size: int, stack: ExitStack
    ) -> tuple[mmap.mmap, tuple[str, os.stat_result] | None]:
        """Also return the path and status of its file, which stays open until `stack` exits."""
        if not (directory := self._get_directory(location)):
            buffer = mmap.mmap(-1, size)
            np.frombuffer(buffer, np.uint8)[:: mmap.PAGESIZE] = 0  # so other runs' budgets count it
            return buffer, None
        descriptor = stack.enter_context(tempfile.TemporaryFile(dir=directory)).fileno()  # noqa: SIM115
        if hasattr(os, "posix_fallocate"):  # else a full file system raises SIGBUS on a write
            os.posix_fallocate(descriptor, 0, size)
        os.ftruncate(descriptor, size)
        handle = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor)
        return mmap.mmap(descriptor, size), handle
