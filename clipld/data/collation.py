"""Collates samples into tensors. These functions run in the decoding threads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from clipld.data.image_cache import DecodedImage, ImageCache, ImageRequest
from clipld.data.image_source import ImageSource
from clipld.data.index import DatasetIndex, Sample
from clipld.data.skipped import BadSample
from clipld.data.tokenization import Tokenizer, compute_caption_id
from clipld.data.transforms import ImageTransform

MAX_REPLACEMENTS = 100  # consecutive unusable samples for one row of a batch


class Microbatch(NamedTuple):
    images: Any  # (B, 3, H, W), uint8 unless the transform normalizes; or embeddings (B, E)
    tokens: Tensor  # (B, context length)
    ids: Tensor  # (B, 2): each row's image id, and its caption or class id
    names: list[str]


class ImageBatch(NamedTuple):
    images: ImageRequest
    image_ids: Tensor  # (B,), -1 for the placeholder of an unusable image


class LoadResult(NamedTuple):
    """A decoding task's result. An error is text, so that it can be sent to the other ranks."""

    batch: Any  # a Microbatch or ImageBatch; None on error
    bad_samples: list[BadSample]
    error: str = ""
    stream_bad_samples: Sequence[BadSample] = ()  # skipped while a stream filled its buffer
    stream_read_count: int = 0  # samples that the stream read meanwhile


@dataclass(frozen=True)
class Collator:
    image_source: ImageSource
    tokenizer: Tokenizer
    pin_memory: bool = False

    def collate_samples(
        self,
        step: int,
        samples: Iterable[tuple[Sample, Generator]],
        draw_replacement: Callable[[Generator], Sample],
    ) -> LoadResult:
        """Load each sample with its generator, which chooses its crop, caption and replacement."""
        images, captions, used = [], [], []
        bad_samples: list[BadSample] = []
        for sample, rng in samples:
            load = partial(self.image_source.load_image, step=step, rng=rng)
            candidates = chain([sample], map(draw_replacement, repeat(rng)))
            if not (loaded := load_first_usable(candidates, load, bad_samples)):
                return make_replacement_error(bad_samples)
            sample, image = loaded
            images.append(image.numpy())
            captions.append(sample.captions[rng.integers(len(sample.captions))])
            used.append(sample)
        tokens = self.tokenizer(captions)
        ids = [
            (s.image_id, compute_caption_id(row) if s.class_id is None else s.class_id)
            for s, row in zip(used, tokens.numpy(), strict=True)
        ]
        stacked, names = stack_images(images, self.pin_memory), [s.name for s in used]
        return LoadResult(Microbatch(stacked, tokens, torch.tensor(ids), names), bad_samples)


def load_first_usable[Loaded](
    samples: Iterable[Sample], load: Callable[[Sample], Loaded | str], bad_samples: list[BadSample]
) -> tuple[Sample, Loaded] | None:
    """Return the first sample that loads, with its image. Append the others to `bad_samples`."""
    for sample in islice(samples, MAX_REPLACEMENTS):
        if not isinstance(image := load(sample), str):
            return sample, image
        bad_samples.append(BadSample(sample.name, image))
    return None


def make_replacement_error(bad_samples: list[BadSample]) -> LoadResult:
    error = f"{MAX_REPLACEMENTS} consecutive images are unusable, such as {bad_samples[-1].name!r}."
    return LoadResult(None, bad_samples, f"{error} Repair the data.")


def collate_images(
    index: DatasetIndex, transform: ImageTransform, cache: ImageCache, rows: range, pin_memory: bool
) -> LoadResult:
    """Load distinct images for evaluation, with a placeholder for each unusable one."""
    request = cache.find_images(index, ids := np.array(rows))
    decoded, bad_samples = [], []
    for position in np.flatnonzero(~request.is_hit).tolist():
        name, source = index.get_image(rows[position])
        if isinstance(image := transform.decode_image(source), str):
            bad_samples.append(BadSample(name, image))
            image, ids[position], request.keys[position] = Image.new("RGB", (8, 8)), -1, 0
        decoded.append(DecodedImage(transform.apply(image).numpy()))
    cache.fill_request(request, decoded, pin_memory)
    return LoadResult(ImageBatch(request, torch.from_numpy(ids)), bad_samples)


def stack_images(images: list[np.ndarray], pin_memory: bool) -> Tensor:
    """Copy with NumPy, since torch.stack would start an OpenMP thread pool in each worker."""
    dtype = getattr(torch, images[0].dtype.name)
    batch = torch.empty(len(images), *images[0].shape, dtype=dtype, pin_memory=pin_memory)
    np.stack(images, out=batch.numpy())
    return batch
