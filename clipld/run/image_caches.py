"""Creates a run's image caches, and allocates each when it is first needed."""

from dataclasses import dataclass, replace

from clipld.data.cache_storage import StorageAllocator
from clipld.data.image_cache import ImageCache
from clipld.data.index import DatasetIndex
from clipld.data.limits import GB
from clipld.run.plan import RunPlan
from clipld.runtime.distributed import Ranks
from clipld.training.events import Callback, ImageCacheEvent

# Per dataset. It is allocated before the memory that training needs is known.
MAX_VALIDATION_BYTES = 1 * GB


@dataclass
class ImageCacheBuilder:
    plan: RunPlan
    callback: Callback
    shared_caches: dict[str, ImageCache] | None  # by dataset; a sweep keeps them between trials

    def get_cache(self, name: str, index: DatasetIndex, shape: tuple[int, ...]) -> ImageCache:
        cache = ImageCache(len(index.images), shape)
        return cache if self.shared_caches is None else self.shared_caches.setdefault(name, cache)

    def allocate_for_training(self, cache: ImageCache) -> None:
        is_reused = self.plan.reuses_images or self.shared_caches is not None
        if (
            not cache.is_allocated
            and is_reused
            and (storage := cache.allocate_storage(self._get_allocator()))
        ):
            location, capacity, size = storage.location, len(storage.slots), storage.pixels.nbytes
            self.callback.handle_event(
                ImageCacheEvent(location, capacity, cache.image_count, size / 1e9)
            )

    def build_for_validation(self, name: str, index: DatasetIndex) -> ImageCache:
        """Each rank always evaluates the same images, so it has its own cache, on the host."""
        cache, allocator = (
            self.get_cache(name, index, self.plan.model.image_shape),
            self._get_allocator(),
        )
        mode = "host" if allocator.mode in ("auto", "device") else allocator.mode
        if not cache.is_allocated:
            cache.allocate_storage(
                replace(allocator, mode=mode, ranks=Ranks(), max_bytes=MAX_VALIDATION_BYTES)
            )
        return cache

    def _get_allocator(self) -> StorageAllocator:
        plan, directory = self.plan, self.plan.config.model.cache_dir
        return StorageAllocator(
            plan.config.gpu.image_cache,
            plan.hardware.device,
            plan.ranks,
            directory if directory and directory.is_dir() else None,
            sum(p.numel() for p in plan.model.clip.parameters()),
        )
