"""Maps the trainer's options to the optimizer factory's keywords."""

import inspect
from typing import Any

import torch

from clipld.config.schema import LearningRateConfig, OptimizerConfig
from clipld.config.value_parsers import evaluate_assignments
from clipld.errors import InputError
from clipld.optim.factory import create_optimizer
from clipld.optim.optimizers import build_optimizer

# Their updates are elementwise, so each FSDP shard is independent of the others.
ELEMENTWISE_OPTIMIZERS = {
    *("adabelief", "adadelta", "adagrad", "adam", "adamax", "adamw", "adamwlegacy", "adan"),
    *("adanw", "adopt", "adoptw", "laprop", "lion", "madgrad", "madgradw", "momentum", "nadam"),
    *("nadamw", "nesterov", "radam", "radamw", "rmsprop", "rmsproptf", "sgd", "sgdw"),
}


def check_optimizer(config: OptimizerConfig, is_sharded: bool) -> None:
    """Build the optimizer on a dummy parameter, so that errors precede the model download."""
    if is_sharded and config.opt.removeprefix("timm/") not in ELEMENTWISE_OPTIMIZERS:
        raise InputError(
            f"--fsdp cannot shard --opt {config.opt}. Drop --fsdp, or choose an elementwise "
            "optimizer, such as adamw, timm/sgd or timm/lion."
        )
    keywords = evaluate_assignments(config.opt_kwargs)
    if reserved := sorted(keywords.keys() & inspect.signature(create_optimizer).parameters.keys()):
        raise InputError(
            f"--opt-kwargs cannot set {reserved[0]}. Use its flag, such as --lr or --wd."
        )
    groups = [{"params": [torch.zeros(2, 2, requires_grad=True)]}]
    optimizer = build_optimizer(config.opt, groups, lr=1.0, **_get_hyperparameters(config))
    if getattr(optimizer, "is_second_order", False):
        raise InputError(
            f"--opt {config.opt} needs second derivatives. Use another, such as adamw."
        )


def create_run_optimizer(
    clip: torch.nn.Module, rates: LearningRateConfig, config: OptimizerConfig
) -> torch.optim.Optimizer:
    # The option names equal the keywords, except that a final "wd" stands for "weight_decay".
    keywords = {
        name.removesuffix("wd") + "weight_decay" * name.endswith("wd"): value
        for name, value in vars(rates).items()
        if value is not None
    }
    return create_optimizer(clip, opt=config.opt, **keywords, **_get_hyperparameters(config))


def _get_hyperparameters(config: OptimizerConfig) -> dict[str, Any]:
    betas = None if config.beta1 is None else (config.beta1, config.beta2)
    values = {"betas": betas, "eps": config.eps, "momentum": config.momentum}
    values = {name: value for name, value in values.items() if value is not None}
    return values | evaluate_assignments(config.opt_kwargs)
