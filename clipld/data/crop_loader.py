"""The default loader: workers decode only uncached images, and whole batches are cropped."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipld.data import collation
from clipld.data.batch_crop import RANDOM_COUNT, BatchCrop
from clipld.data.collation import LoadResult, Microbatch
from clipld.data.image_cache import ImageCache, ImageRequest
from clipld.data.index import Sample
from clipld.data.loader import Batch, IndexedLoader
from clipld.data.skipped import BadSample
from clipld.data.worker_pool import LoadTask
from clipld.runtime.device import is_out_of_memory


@dataclass(frozen=True)
class _CropRequest:
    step: int
    rows: np.ndarray  # (B,) as sampled, before any replacement
    images: ImageRequest
    boxes: Tensor  # (B, 4)

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class CropLoader(IndexedLoader):
    """Cached and uncached images are cropped from the same reduced image, so results are equal."""

    crop: BatchCrop
    cache: ImageCache
    allocate_cache: Callable[[], Any]
    device: torch.device  # that crops
    low_resolution_size: tuple[int, ...]
    low_resolution_steps: int

    def iter_batches(self, steps: range) -> Generator[Batch]:
        with closing(super().iter_batches(steps)) as batches:
            for batch in batches:
                yield batch
                self.allocate_cache()  # after a step, to take only memory that training leaves

    def release_memory(self) -> bool:
        return self.cache.release_memory(self.device)

    def _make_tasks(self, steps: range, positions: range) -> Iterator[LoadTask]:
        return (partial(self._load_rows, *task) for task in self._iter_rows(steps, positions))

    def _load_microbatches(self, steps: range, positions: range) -> Generator[Microbatch]:
        with closing(super()._load_microbatches(steps, positions)) as microbatches:
            for microbatch in microbatches:
                yield self._crop_with_retry(microbatch)

    def _crop_with_retry(self, microbatch: Microbatch) -> Microbatch:
        """Cropping precedes the step, so the step's out-of-memory handler does not cover it."""
        try:
            return self._crop_images(microbatch)
        except Exception as error:
            if not (is_out_of_memory(error) and self.release_memory()):
                raise
        return self._crop_images(microbatch)

    def _crop_images(self, microbatch: Microbatch) -> Microbatch:
        if self.cache.is_evicted((request := microbatch.images).images):
            request = (microbatch := self._load_rows(request.step, request.rows).batch).images
        is_low_resolution = request.step < self.low_resolution_steps
        size = self.low_resolution_size if is_low_resolution else self.crop.size
        images = self.cache.load_images(request.images, self.device)
        return microbatch._replace(images=self.crop.crop_images(images, request.boxes, size))

    def _load_rows(self, step: int, sampled: np.ndarray) -> LoadResult:
        index, epoch, rows = self.index, self._get_pass_number(step), sampled.copy()
        request = self.cache.find_images(index, index.image_ids[rows])
        decoded, bad_samples = [], list[BadSample]()

        def draw_replacement(position: int, attempt: int) -> Sample:
            rng = np.random.default_rng([self.seed, epoch, sampled[position], attempt])
            rows[position] = rng.integers(len(index))
            sample, request.keys[position] = index[rows[position]], 0  # it is not stored
            request.image_ids[position], request.names[position] = sample.image_id, sample.name
            return sample

        for position in np.flatnonzero(~request.is_hit).tolist():
            replacements = map(partial(draw_replacement, position), count())
            samples = chain([index[rows[position]]], replacements)
            loaded = collation.load_first_usable(samples, self.crop.decode_sample, bad_samples)
            if not loaded:
                return collation.make_replacement_error(bad_samples)
            decoded.append(loaded[1])
        self.cache.fill_request(request, decoded, self.pool.pin_memory)

        uniform = _hash_to_uniform([self.seed, epoch], sampled, RANDOM_COUNT + 1)
        prompts = (uniform[:, -1] * max(1, len(index.prompts))).astype(int)
        tokens, text_ids = self.class_sampler.token_cache.get_tokens(index.text_ids[rows], prompts)
        boxes = torch.from_numpy(self.crop.sample_boxes(request.aspect_ratios, uniform[:, :-1]))
        ids = torch.from_numpy(np.stack([request.image_ids, text_ids.numpy()], axis=1))
        images = _CropRequest(step, sampled, request, boxes)
        return LoadResult(Microbatch(images, tokens, ids, request.names), bad_samples)


def _hash_to_uniform(entropy: list[int], rows: np.ndarray, count: int) -> np.ndarray:
    """Return (rows, count) numbers in [0, 1) by SplitMix64. A generator per row is too slow."""
    counters = rows.astype(np.uint64)[:, None] * count + np.arange(count, dtype=np.uint64)
    x = counters * 0x9E3779B97F4A7C15 + np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return ((x ^ x >> 31) >> 11) / 2**53
