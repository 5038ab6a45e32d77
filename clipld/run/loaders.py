"""Builds the training loader that suits a run's data source, augmentation and device."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from clipld.data.batch_crop import to_batch_crop
from clipld.data.collation import Collator
from clipld.data.crop_loader import CropLoader
from clipld.data.image_source import FeatureCache, FileDecoder
from clipld.data.limits import MB
from clipld.data.loader import BatchLoader, SampleLoader, StreamLoader
from clipld.data.sampler import ClassSampler, build_sampler
from clipld.data.stream import Stream
from clipld.data.tokenization import SynchronizedTokenizer
from clipld.data.transforms import build_transform
from clipld.data.worker_pool import WorkerPool
from clipld.model.resolution import get_low_resolution_size
from clipld.run.image_caches import ImageCacheBuilder
from clipld.run.plan import RunPlan

# Gradient accumulation makes two passes; decoded images beyond this budget are loaded twice.
# On a CPU the buffer competes with the model for memory, and saves little time.
BUFFER_BYTES, CPU_BUFFER_BYTES = 512 * MB, 40 * MB


def build_loader(
    plan: RunPlan,
    pool: WorkerPool,
    class_sampler: ClassSampler,
    caches: ImageCacheBuilder,
    encode_images: Callable[[], tuple[Tensor, Tensor]],
) -> BatchLoader:
    """`encode_images` fills the feature cache, if the plan uses it, before the first step."""
    config, model, train, shape = plan.config, plan.model, plan.data.train, plan.shape
    seed, device = config.schedule.seed, plan.hardware.device
    low_steps = plan.schedule.low_resolution_steps
    low_size = get_low_resolution_size(model.clip) or model.image_shape[1:]
    full, low = (
        build_transform(preprocess, config.data.augment, config.data.aug_cfg, model.pixel_range)
        for preprocess in (model.preprocess, model.preprocess | {"size": low_size})
    )

    @cache
    def get_collator() -> Collator:
        tokenizer = SynchronizedTokenizer(model.tokenizer)
        if not plan.uses_feature_cache:
            return Collator(FileDecoder(full, low, low_steps), tokenizer, pool.pin_memory)
        embeddings, is_readable = encode_images()
        features = FeatureCache(embeddings.cpu(), is_readable.cpu(), dict(pool.skip_log.reasons))
        return Collator(features, tokenizer, pool.pin_memory)

    if isinstance(train, Stream):  # it cannot seek back, so it buffers every microbatch
        count = shape.microbatch_count
        return StreamLoader(
            class_sampler, pool, shape, count, len(train), seed, train, get_collator()
        )
    embedding_bytes = 4 * model.architecture["embed_dim"]
    image_bytes = embedding_bytes if plan.uses_feature_cache else math.prod(model.image_shape)
    budget = CPU_BUFFER_BYTES if device.type == "cpu" else BUFFER_BYTES
    count = min(shape.microbatch_count, max(1, budget // (shape.microbatch_size * image_bytes)))
    sampler = build_sampler(train, shape.global_size, seed)
    common = class_sampler, pool, shape, count, len(train.images), seed, train, sampler
    crop = to_batch_crop(full, model.image_shape[1:], config.data.augment)
    # A run of 0.4.0 continues with its per-sample crops. A constant embedding must not depend on
    # whether it is cached.
    if not crop or plan.data.split.is_legacy or plan.has_constant_image_embeddings:
        return SampleLoader(*common, get_collator)
    image_cache = caches.get_cache("train", train, (*crop.reduced_size, 3))
    allocate = partial(caches.allocate_for_training, image_cache)
    crop_device = device if device.type == "cuda" else torch.device("cpu")
    return CropLoader(*common, crop, image_cache, allocate, crop_device, low_size, low_steps)
