"""Keeps decoded images as uint8, so that each is decoded once in a run or a sweep."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipld.data.cache_storage import Storage, StorageAllocator
from clipld.data.image_files import stat_file
from clipld.data.index import DatasetIndex
from clipld.runtime.device import copy_to_device


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # uint8
    aspect_ratio: float = 1.0  # of the region of the original that it shows


@dataclass
class ImageRequest:
    """A cache lookup for one batch. A worker fills it; the training thread loads it."""

    image_ids: np.ndarray  # (B,)
    names: list[str]
    keys: np.ndarray  # (B,) changes with the image's content; 0 for a missing file
    is_hit: np.ndarray  # (B,)
    aspect_ratios: np.ndarray  # (B,)
    storage: Storage | None  # a host storage, until its hits are gathered
    pixels: Tensor | None = None  # all B images or, if the hits are on the device, the others

    def __len__(self) -> int:
        return len(self.image_ids)


class ImageCache:
    """Holds the images whose ids are below its capacity. Only the training thread modifies it."""

    def __init__(self, image_count: int, shape: tuple[int, ...]):
        self.image_count, self.shape = image_count, shape
        self.storage: Storage | None = None
        self.is_allocated = False  # it stays True if the budget was 0, and after a release

    def allocate_storage(self, allocator: StorageAllocator) -> Storage | None:
        self.storage = allocator.allocate_storage(self.image_count, self.shape)
        self.is_allocated = True
        return self.storage

    def release_memory(self, device: torch.device) -> bool:
        """Evict every image permanently, if that frees memory on `device`."""
        storage = self.storage
        if not storage or storage.location == "disk" or storage.pixels.device.type != device.type:
            return False
        self.storage = None
        return True

    def find_images(self, index: DatasetIndex, image_ids: np.ndarray) -> ImageRequest:
        names, storage = list(map(index.get_image_name, image_ids.tolist())), self.storage
        keys = _read_keys(index, image_ids, names)
        is_hit, aspect_ratios = np.zeros(len(keys), bool), np.ones(len(keys))
        if storage:
            slots = storage.slots.take(image_ids, mode="clip")
            is_hit = (image_ids < len(storage.slots)) & (slots["key"] == keys) & (keys != 0)
            aspect_ratios = slots["aspect_ratio"].copy()
        on_host = storage if storage and storage.location != "device" else None
        return ImageRequest(image_ids.copy(), names, keys, is_hit, aspect_ratios, on_host)

    def fill_request(
        self, request: ImageRequest, decoded: Iterable[DecodedImage], pin_memory: bool
    ) -> None:
        """Gather the hits on the host, and `decoded`, which has an image for each miss."""
        storage, request.storage = request.storage, None
        misses = np.flatnonzero(~request.is_hit)
        count = len(request) if storage else len(misses)
        request.pixels = torch.empty(count, *self.shape, dtype=torch.uint8, pin_memory=pin_memory)
        pixels = request.pixels.numpy()  # torch would start an OpenMP pool in each worker
        if storage and len(misses) < count:
            ids = np.where(request.is_hit, request.image_ids, 0)
            storage.pixels.numpy().take(ids, axis=0, out=pixels, mode="clip")
        for number, (position, image) in enumerate(zip(misses, decoded, strict=True)):
            pixels[position if storage else number], request.aspect_ratios[position] = image

    def is_evicted(self, request: ImageRequest) -> bool:
        """Whether `request` relies on device storage that has been released since."""
        return not self.storage and len(request.pixels) < len(request)  # type: ignore[arg-type]

    def load_images(self, request: ImageRequest, device: torch.device) -> Tensor:
        """Store the decoded images of `request`, and return all its images on `device`."""
        assert request.pixels is not None
        storage, images = self.storage, copy_to_device(request.pixels, device)
        if not storage:
            return images
        if len(images) < len(request):
            hits = storage.pixels[_to_tensor(request.image_ids * request.is_hit, device)]
            images = hits.index_copy_(
                0, _to_tensor(np.flatnonzero(~request.is_hit), device), images
            )
        is_new = ~request.is_hit & (request.image_ids < len(storage.slots)) & (request.keys != 0)
        if len(rows := np.flatnonzero(is_new)):
            ids, source = request.image_ids[rows], storage.pixels.device
            storage.slots["key"][ids] = 0  # until the pixels are complete: other ranks read them
            new = images if storage.location == "device" else request.pixels
            storage.pixels[_to_tensor(ids, source)] = new[_to_tensor(rows, source)]
            storage.slots["aspect_ratio"][ids] = request.aspect_ratios[rows]
            storage.slots["key"][ids] = request.keys[rows]
        return images


def _read_keys(index: DatasetIndex, image_ids: np.ndarray, names: list[str]) -> np.ndarray:
    if index.has_embedded_images:
        return np.array([index.images.get_value(i, "key") for i in image_ids.tolist()], np.int64)
    return np.fromiter((stat_file(name)[1] for name in names), np.int64)


def _to_tensor(indices: np.ndarray, device: torch.device) -> Tensor:
    return copy_to_device(torch.from_numpy(indices.astype(np.int64)), device)
