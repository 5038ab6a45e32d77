"""Validates a run's inputs and resolves its defaults, before anything is written."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from clipld.config import defaults, presets
from clipld.config.provenance import finish_derivation
from clipld.config.schema import TrainConfig
from clipld.data.limits import MB
from clipld.data.loader import BatchShape
from clipld.data.pixel_range import find_pixel_range, resolve_pixel_range
from clipld.data.pixel_values import PixelRange
from clipld.data.stream import Stream
from clipld.data.transforms import check_augmentation
from clipld.errors import InputError
from clipld.model.fast.images import can_skip_backward
from clipld.model.freezing import check_locks, check_unlocked_counts
from clipld.model.labels import read_model_labels
from clipld.model.loading import (
    LoadedModel,
    get_random_init_parts,
    has_hf_text,
    load_model,
    resolve_model,
)
from clipld.model.reload_check import ensure_reloadable
from clipld.model.resolution import get_low_resolution_size
from clipld.model.saving import restore_training_scale
from clipld.reporting.trackers import check_trackers
from clipld.run import resume
from clipld.run.datasets import RunData, read_run_data
from clipld.run.directory import check_run_directory
from clipld.run.optimizer import check_optimizer
from clipld.runtime.device import Hardware
from clipld.runtime.distributed import Ranks
from clipld.towers.layout import ModelLayout, find_layout

logger = logging.getLogger(__name__)

MAX_FEATURE_CACHE_BYTES = 512 * MB  # 262,144 images at an embedding size of 512


@dataclass(frozen=True)
class RunPlan:
    config: TrainConfig  # with its defaults resolved
    hardware: Hardware
    ranks: Ranks
    data: RunData
    model: LoadedModel
    layout: ModelLayout  # of the model as loaded, without adapters
    shape: BatchShape
    identity: resume.Identity

    @property
    def schedule(self) -> defaults.ResolvedSchedule:
        return defaults.ResolvedSchedule.from_config(self.config.schedule)

    @property
    def uses_cuda_graphs(self) -> bool:
        """An HF text tower is excluded: padding would change its dropout masks."""
        return (
            self.config.gpu.cuda_graphs
            and self.hardware.device.type == "cuda"
            and self.shape.global_size == self.shape.microbatch_size
            and not has_hf_text(self.model.architecture)
        )

    @property
    def reuses_images(self) -> bool:
        return len(self.data.train_index.images) < self.schedule.max_steps * self.shape.global_size

    @property
    def has_constant_image_embeddings(self) -> bool:
        return "visual" in self.config.freeze.locked_towers and not self.config.data.augment

    @property
    def uses_feature_cache(self) -> bool:
        """Whether the image embeddings are constant, used more than once, and fit in memory."""
        config, count = self.config, len(self.data.train_index.images)
        return (
            config.compute.fast_path
            and self.has_constant_image_embeddings
            and not isinstance(self.data.train, Stream)
            and self.reuses_images
            and count * 4 * self.model.architecture["embed_dim"] <= MAX_FEATURE_CACHE_BYTES
        )

    @property
    def uses_text_cache(self) -> bool:
        """Whether the text embeddings are constant, used more than once, and fit in memory."""
        index, model = self.data.train_index, self.model
        count = len(index.texts) * max(1, len(index.prompts))
        row_size = model.architecture["embed_dim"] + model.tokenizer.context_length
        return (
            self.config.compute.fast_path
            and "text" in self.config.freeze.locked_towers
            and not getattr(model.tokenizer, "reduction_fn", None)  # it drops tokens at random
            and not isinstance(self.data.train, Stream)
            and count < self.schedule.max_steps * self.shape.global_size
            and count * 4 * row_size <= MAX_FEATURE_CACHE_BYTES
        )


def plan_run(
    config: TrainConfig,
    hardware: Hardware,
    ranks: Ranks,
    is_sweep: bool = False,
    sweep_identity: resume.Identity | None = None,
) -> RunPlan:
    """Check the flags, then read the data, then load the model: the fastest failures first.

    `config` is a result of `resume.resolve_resume`, or for a trial that of its sweep's plan.
    """
    output, is_resuming = config.output, bool(config.checkpoint.resume)
    check_run_directory(output, is_resuming, is_sweep)
    path, requested = output.logs / str(output.name), config
    if stored := resume.read_identity(path) if is_resuming else None:
        config = resume.restore_settings(config, stored)
        if config.compute.workers is None and stored["workers"]:  # it fixes a stream's order
            hardware = replace(hardware, workers=stored["workers"])
    config = _check_flags(config, ranks)
    if requested.retain.imagenet_val:  # an alias, and not a derivation
        requested = replace(requested, retain=config.retain)

    shape = BatchShape(config.compute.batch_size, config.scale.accum_freq, ranks.world_size)
    sample_count = (config.schedule.max_steps or 0) * shape.global_size
    data = read_run_data(config, sample_count, ranks, stored or sweep_identity)
    shape = fit_batch_to_data(shape, len(data.train))
    shape = resume.restore_global_batch(shape, stored) if stored else shape
    data_properties = _get_data_properties(data, shape)
    config = _resolve_data_defaults(config, hardware, data, shape, data_properties)

    pixel_range = ranks.run_on_main(_resolve_pixel_range, config, data)
    data.labels = data.labels._replace(pixel_range=pixel_range)

    torch.manual_seed(config.schedule.seed)  # so that random weights are equal on all ranks
    model = restore_training_scale(load_model(config.model, for_training=True), config.model)
    model = replace(model, pixel_range=pixel_range)
    layout = find_layout(model.clip)
    model_properties = _get_model_properties(config, model, layout)
    config = _resolve_model_defaults(config, model_properties, shape.global_size)
    if not (stored or sweep_identity):
        check_unlocked_counts(config.freeze, layout)
        inputs = data_properties, model_properties, shape.global_size
        config = finish_derivation(requested, config, inputs)
    ensure_reloadable(model, is_resized=bool(config.model.force_image_size))
    identity = ranks.run_on_main(resume.compute_identity, config, shape, data, model)
    if stored:
        resume.check_same_identity(stored, identity, requested.compute.precision == "auto")
        resume.restore_preprocessing(model, path)
    return RunPlan(config, hardware, ranks, data, model, layout, shape, identity)


def fit_batch_to_data(requested: BatchShape, row_count: int) -> BatchShape:
    """Reduce a batch that is larger than the dataset."""
    if requested.global_size < 2:
        raise InputError("--batch-size must be 2 or more, not 1: the loss needs negative samples.")
    if row_count < requested.world_size:
        raise InputError(f"{row_count} samples are too few for {requested.world_size} ranks.")
    if requested.global_size <= row_count:
        return requested
    per_rank = row_count // requested.world_size
    count = -(-per_rank // requested.microbatch_size)
    return BatchShape(per_rank // count, count, requested.world_size)


def _check_flags(config: TrainConfig, ranks: Ranks) -> TrainConfig:
    if config.scale.fsdp and ranks.world_size == 1:
        logger.warning("--fsdp has no effect on one device. Start the run with torchrun.")
    freeze = presets.infer_quick_locks(config.freeze) if config.schedule.quick else config.freeze
    check_locks(freeze)
    check_augmentation(config.data.augment, config.data.aug_cfg)
    check_trackers(config.output)
    model = resolve_model(config.model, bool(freeze.lock_text))
    retain = defaults.resolve_retention(config.retain, model.has_checkpoint, config.schedule.select)
    optimizer = defaults.resolve_optimizer(config.optimizer, steps=1)
    check_optimizer(optimizer, is_sharded=config.scale.fsdp and ranks.world_size > 1)
    return replace(config, model=model, retain=retain, freeze=freeze)


def _resolve_pixel_range(config: TrainConfig, data: RunData) -> PixelRange | None:
    if not data.split.is_legacy:
        stored = read_model_labels(config.model).pixel_range
        return resolve_pixel_range(data.train, config.model.pixel_range, stored)
    with suppress(InputError):  # a run of 0.4.0 continues, and keeps its scaling of integers
        if not (found := find_pixel_range(data.train)) or found[1] <= 255:
            return found
    return 0.0, 65535.0


def _get_data_properties(data: RunData, shape: BatchShape) -> defaults.DataProperties:
    return defaults.DataProperties(
        steps_per_epoch=len(data.train) // shape.global_size,
        image_count=len(data.train_index.images if data.is_fully_indexed else data.train),
        validation_image_count=len(data.validation.images) if data.validation else 0,
        is_labelled=data.train_index.is_labelled,
    )


def _resolve_data_defaults(
    config: TrainConfig,
    hardware: Hardware,
    data: RunData,
    shape: BatchShape,
    properties: defaults.DataProperties,
) -> TrainConfig:
    schedule = defaults.resolve_schedule(config.schedule, properties, shape.global_size)
    save_interval = config.checkpoint.save_frequency * properties.steps_per_epoch or None
    return replace(
        config,
        data=replace(config.data, val_fraction=data.val_fraction),
        source=data.source,
        schedule=schedule,
        # Extra negatives from only a stream's first classes would bias the loss against those.
        loss=config.loss if data.is_fully_indexed else replace(config.loss, max_classes=0),
        optimizer=defaults.resolve_optimizer(config.optimizer, schedule.max_steps or 1),
        compute=replace(
            config.compute,
            batch_size=shape.microbatch_size,
            device=str(hardware.device) if shape.world_size == 1 else hardware.device.type,
            precision=hardware.precision,
            workers=hardware.workers,
        ),
        scale=replace(config.scale, accum_freq=shape.microbatch_count),
        checkpoint=defaults.fill_unset(config.checkpoint, save_every_n_steps=save_interval),
    )


def _get_model_properties(
    config: TrainConfig, model: LoadedModel, layout: ModelLayout
) -> defaults.ModelProperties:
    towers = layout.visual, layout.text
    return defaults.ModelProperties(
        sum(p.numel() for layer in layout.visual.layers for p in layer.parameters.values()),
        block_counts={tower.name: len(tower.block_layers) for tower in towers},
        random_init_parts=get_random_init_parts(config.model, model.architecture),
        has_lora=bool(config.freeze.lora_rank),
        towers_with_head=[tower.name for tower in towers if tower.layers[-1].name == "head"],
        supports_low_resolution=get_low_resolution_size(model.clip) is not None,
        supports_backward_skip=config.compute.fast_path and can_skip_backward(model.clip),
    )


def _resolve_model_defaults(
    config: TrainConfig, properties: defaults.ModelProperties, batch_size: int
) -> TrainConfig:
    quick = config.schedule.quick
    rates = defaults.resolve_learning_rates(config.rates, properties, batch_size, quick)
    freeze = presets.apply_quick_locks(config.freeze, properties) if quick else config.freeze
    is_frozen = "visual" in freeze.locked_towers
    schedule = presets.resolve_approximations(config.schedule, config.model, properties, is_frozen)
    return replace(config, rates=rates, freeze=freeze, schedule=schedule)
