"""The command table. Handlers import lazily, so `--help` and flag errors do not wait for torch."""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

from clipld.config import schema
from clipld.errors import InputError


class Command(NamedTuple):
    config_class: type
    handler: Callable[[Any], None]  # its docstring is the command's description in --help
    usage: str


def _precheck_sources(config: schema.TrainConfig | schema.EvaluateConfig) -> None:
    from clipld.data.precheck import precheck_sources

    precheck_sources(config)


def _run_train(config: schema.TrainConfig) -> None:
    """Fine-tune a pretrained CLIP on images with captions or class labels."""
    _precheck_sources(config)
    from clipld.run.runner import run_training

    run_training(config)


def _run_evaluate(config: schema.EvaluateConfig) -> None:
    """Compute a model's zero-shot accuracy or retrieval recall, as the trainer does."""
    _precheck_sources(config)
    from clipld.reporting.summary import format_metrics_table
    from clipld.run.evaluation import run_evaluation

    if result := run_evaluation(config):
        data_description, metrics = result
        print(data_description, file=sys.stderr if config.output.json else sys.stdout)
        table = f"\n{format_metrics_table(percent=metrics)}"
        print(json.dumps(metrics) if config.output.json else table)


def _run_export(config: schema.ExportConfig) -> None:
    """Convert a run's model for transformers and sentence-transformers."""
    from clipld.exporters.huggingface import export_to_transformers

    print(export_to_transformers(config.export.run, config.export.out))


def _run_sweep(config: schema.SweepConfig) -> None:
    """Search the towers' learning rates and layer decays, and write the best to best.yaml."""
    if not find_spec("optuna"):
        raise InputError("clipld sweep requires Optuna: pip install optuna")
    _precheck_sources(config)
    from clipld.tuning.sweep import run_sweep

    run_sweep(config)


def _run_replay(config: schema.ReplayConfig) -> None:
    """Reproduce a NaN or infinite step from a directory in a run's incidents/."""
    from clipld.training.recovery.replay import replay_incident

    for finding in replay_incident(config.replay.incident, config.replay.device):
        print(finding)


_MODEL = "--model NAME [--pretrained TAG]"
COMMANDS = {
    "train": Command(schema.TrainConfig, _run_train, f"{_MODEL} --train-data PATH [flags]"),
    "evaluate": Command(schema.EvaluateConfig, _run_evaluate, f"{_MODEL} --val-data PATH [flags]"),
    "export": Command(schema.ExportConfig, _run_export, "RUN [--format transformers] --out DIR"),
    "sweep": Command(schema.SweepConfig, _run_sweep, f"{_MODEL} --train-data PATH [flags]"),
    "replay": Command(schema.ReplayConfig, _run_replay, "INCIDENT [--device DEVICE]"),
}
