"""Evaluates a model outside a training run."""

from dataclasses import replace

from clipld.config.schema import EvaluateConfig
from clipld.data.pixel_range import resolve_pixel_range
from clipld.data.skipped import SkipLog
from clipld.data.worker_pool import start_worker_pool
from clipld.errors import format_count
from clipld.evaluation.metrics import Metrics
from clipld.evaluation.validator import Validator
from clipld.inference.encoder import Encoder
from clipld.model.labels import read_model_labels
from clipld.model.loading import load_model, resolve_model
from clipld.model.prepare import build_encoder
from clipld.model.preprocessing import describe_activation, describe_preprocessing
from clipld.reporting.summary import describe_dataset, describe_truncation
from clipld.run.data_overview import describe_layouts
from clipld.run.datasets import read_validation_data
from clipld.runtime.device import select_hardware, translate_oom_errors
from clipld.runtime.distributed import init_distributed


def run_evaluation(config: EvaluateConfig) -> tuple[str, Metrics] | None:
    """Return a description of the inputs and the metrics on rank 0, and None on other ranks."""
    compute, skip_log = config.compute, SkipLog(config.source.max_skipped_fraction)
    hardware = select_hardware(compute.device, compute.precision, compute.workers)
    model_config = resolve_model(config.model)
    with (
        init_distributed(hardware.device, compute.dist_timeout) as ranks,
        translate_oom_errors("Lower --batch-size."),
    ):
        labels = read_model_labels(model_config)
        source = replace(config.source, prompt=config.source.prompt or labels.prompts)
        index = read_validation_data(
            source,
            skip_log,
            labels.classes,
            split=config.output.split,
            cache_dir=model_config.cache_dir,
        )
        pixel_range = resolve_pixel_range(index, model_config.pixel_range, labels.pixel_range)
        model = replace(load_model(model_config, for_training=False), pixel_range=pixel_range)
        if compute.precision == "auto":
            hardware = replace(hardware, precision="fp32")
        dual_encoder = build_encoder(model, hardware, compute.fast_path)
        with start_worker_pool(hardware, ranks, skip_log) as pool, hardware.enable_optimizations():
            validator = Validator(
                Encoder(model, dual_encoder, hardware, pool, is_exact=True), index
            )
            metrics = validator.evaluate_model(compute.batch_size).metrics
    skip_count = skip_log.sample_count
    skipped = f"; skipped {format_count(skip_count, 'unusable sample')}" if skip_count else ""
    description = describe_dataset(index) + describe_truncation(index, model.tokenizer) + skipped
    images = describe_preprocessing(model.preprocess, model.preprocess_source, model.pixel_range)
    description = f"{describe_activation(model.architecture)}; {images}\n{description}"
    description += "".join(f"\n{line}" for line in [describe_layouts(skip_log)] if line)
    return (description, metrics) if ranks.is_main else None
