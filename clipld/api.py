"""The trainer's Python API."""

import gc
from typing import TYPE_CHECKING, Any

from clipld.config.parsing import build_config
from clipld.config.schema import TrainConfig

if TYPE_CHECKING:
    from clipld.reporting.summary import RunResult


def finetune(**flags: Any) -> "RunResult | None":
    """Fine-tune a model, as `clipld train` does.

    Args:
        **flags: The flags of `clipld train`, with `_` for `-`, such as `train_data="pairs.csv"`.

    Returns:
        The run's summary and `model_path`, or None if `dry_run` is set.

    Raises:
        InputError: A flag, file or model is invalid.
        TrainingError: The run started and failed.
    """
    config = build_config(TrainConfig, flags)
    from clipld.data.precheck import precheck_sources

    precheck_sources(config)
    from clipld.run.runner import run_training  # imports torch, so the inputs are checked first

    try:
        return run_training(config)
    finally:
        gc.collect()  # the patched modules form reference cycles, which would keep GPU memory
