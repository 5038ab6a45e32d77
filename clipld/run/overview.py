"""Describes a run's plan, as the plain text that is printed before training."""

from typing import Any

from clipld.data.index import DatasetIndex
from clipld.data.inspection import MAX_TOKENIZED_CAPTIONS
from clipld.data.stream import Stream
from clipld.errors import format_count
from clipld.losses.contrastive import compute_logit_scale_offset
from clipld.model.loading import get_random_init_parts
from clipld.model.preprocessing import describe_activation, describe_preprocessing
from clipld.model.resolution import get_low_resolution_size
from clipld.reporting.summary import describe_dataset, describe_truncation
from clipld.run.data_overview import describe_examples, describe_layouts, describe_omissions
from clipld.run.plan import RunPlan
from clipld.training.selection import MIN_IMAGES_TO_RANK, can_rank_models, compute_score_tolerance


def describe_plan(plan: RunPlan, fast_towers: list[str]) -> str:
    skip = plan.schedule.backward_skip * ("visual" in fast_towers)
    validation = _describe_evaluation_set(plan, plan.data.validation, "validation")
    lines = {
        "Model": _describe_model(plan),
        "Images": describe_preprocessing(
            plan.model.preprocess, plan.model.preprocess_source, plan.model.pixel_range
        ),
        "Layout": describe_layouts(plan.data.skip_log),
        "Training": _describe_training_set(plan),
        "Examples": describe_examples(plan.data.train_index),
        "Left out": describe_omissions(plan.data.skip_log),
        "Validation": validation or "none",
        "Test": _describe_evaluation_set(plan, plan.data.test, "test"),
        "Run": _describe_schedule(plan),
        "Loss": _describe_loss(plan),
        "Hardware": _describe_hardware(plan, fast_towers),
        "Result": _describe_selection(plan),
        "Frozen": _describe_frozen_layers(plan),
        "Backward": skip and f"skips the {skip:.0%} of image tokens with the smallest gradients",
        "Retained": _describe_evaluation_set(plan, plan.data.retained, "retained"),
    }
    entries = (f"{label:12}{text}" for label, text in lines.items() if text)
    return "\n".join(entry.replace("\n", "\n" + " " * 12) for entry in entries)


def _describe_model(plan: RunPlan) -> str:
    config, architecture = plan.config.model, plan.model.architecture
    weights = "random weights" if config.from_scratch else config.pretrained
    if (random_parts := get_random_init_parts(config, architecture)) and not config.from_scratch:
        image = "random" if "visual" in random_parts else "timm"
        text = "random" if "text" in random_parts else "HF"
        weights = f"{image} image weights, {text} text weights, new projections"
    return ", ".join(filter(None, [config.model, weights, describe_activation(architecture)]))


def _describe_training_set(plan: RunPlan) -> str:
    train, index, tokenizer = plan.data.train, plan.data.train_index, plan.model.tokenizer
    line = describe_dataset(index)
    if isinstance(train, Stream):
        shards = format_count(len(train.shards), "shard")
        line = f"{len(train):,} samples per epoch, streamed from {shards}; the first hold {line}"
    return line + describe_truncation(index, tokenizer, MAX_TOKENIZED_CAPTIONS)


def _describe_evaluation_set(plan: RunPlan, index: DatasetIndex | None, name: str) -> str:
    if index is None:
        return ""
    line = describe_dataset(index) + ", held out" * (name == "validation" and plan.data.is_held_out)
    line += describe_truncation(index, plan.model.tokenizer)
    count = plan.data.split.overlap.get(name, 0)
    overlap = f"; {format_count(count, 'image')} also in the training set, which inflates the score"
    return line + overlap * bool(count)


def _describe_schedule(plan: RunPlan) -> str:
    schedule, batch_size = plan.schedule, plan.shape.global_size
    epochs = float(f"{schedule.max_steps / (len(plan.data.train) // batch_size):.3g}")
    line = (
        f"{format_count(schedule.max_steps, 'step')} at batch size {batch_size:,} "
        f"({format_count(epochs, 'epoch')}), {plan.config.optimizer.opt}, "
        f"{format_count(schedule.warmup, 'warmup step')}, then {schedule.lr_scheduler}"
    )
    if schedule.low_resolution_steps:
        size = " x ".join(map(str, get_low_resolution_size(plan.model.clip) or ()))
        line += f"; the first {schedule.low_resolution_steps:,} on images of {size}"
    if unfreeze_steps := plan.config.schedule.unfreeze_steps:
        line += f"; the lowest layers unfreeze at step {unfreeze_steps}"
    return line


def _describe_loss(plan: RunPlan) -> str:
    clip: Any = plan.model.clip
    config, index = plan.config.loss, plan.data.train_index
    line = "softmax" if clip.logit_bias is None else "sigmoid"
    if compute_logit_scale_offset(clip, config.min_temperature):
        temperature = 1 / clip.logit_scale.exp().item()
        line += f", at temperature {config.min_temperature:g} (the model's is {temperature:.2g})"
    if index.is_labelled and config.max_classes:
        extra = format_count(config.max_classes, "extra class")
        line += f", against {extra if len(index.texts) > config.max_classes else 'every class'}"
    return line


def _describe_hardware(plan: RunPlan, fast_towers: list[str]) -> str:
    compute, scale, (size, count, world_size) = plan.config.compute, plan.config.scale, plan.shape
    fast_path = ", ".join(fast_towers) or "off"
    clauses = {
        f"{compute.device}, {compute.precision}, fast path: {fast_path}": True,
        format_count(plan.hardware.workers, "decoding thread"): plan.hardware.workers,
        "CUDA graphs": plan.uses_cuda_graphs,
        "the first step compiles the blocks, which may take minutes": scale.torchcompile,
        f"gradient accumulation over {count:,} microbatches of {size}": count > 1,
        f"{world_size} ranks, {'FSDP' if scale.fsdp else 'DDP'}": world_size > 1,
    }
    return "; ".join(clause for clause, applies in clauses.items() if applies)


def _describe_selection(plan: RunPlan) -> str:
    retain, selects_best = plan.config.retain, plan.config.schedule.select == "best"
    line = "the last weights"
    if selects_best and can_rank_models(plan.data.validation):
        interval = format_count(plan.schedule.eval_interval, "step")
        line = f"the best on validation, at intervals of {interval}"
    elif selects_best and plan.data.validation is not None:
        line += f", unless over {compute_score_tolerance(plan.data.validation):.0f} points worse"
        line += f" (ranking models needs {MIN_IMAGES_TO_RANK} validation images)"
    if retain.mix is None and retain.retain_data:
        allowance = format_count(retain.retain_allowance, "point")
        line += f", interpolated (WiSE-FT) to lose at most {allowance} of the retained score"
    elif retain.mix is not None and retain.mix < 1:
        line += f", interpolated (WiSE-FT) with {1 - retain.mix:.0%} of the initial weights"
    return line


def _describe_frozen_layers(plan: RunPlan) -> str:
    config, parts = plan.config.freeze, []
    for tower, is_locked, unlocked_count in (
        (plan.layout.visual, config.lock_image, config.lock_image_unlocked_groups),
        (plan.layout.text, config.lock_text, config.lock_text_unlocked_layers),
    ):
        names = [layer.name for layer in tower.get_layers_below_top(unlocked_count or 0)]
        if is_locked and names:
            span = " to ".join(dict.fromkeys([names[0], names[-1]])) if unlocked_count else "tower"
            parts.append(f"{tower.name} {span}")
    count = sum(p.numel() for p in plan.model.clip.parameters() if not p.requires_grad)
    line = ", ".join([*parts, f"{count:,} frozen parameters in total"]) if count else ""
    line += "; each caption is encoded once" * plan.uses_text_cache
    return line + "; each image is encoded once" * plan.uses_feature_cache
