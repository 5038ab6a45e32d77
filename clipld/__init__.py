"""Fine-tune a pretrained CLIP, with a learning rate and layer decay for each tower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clipld.errors import InputError, TrainingError, UnsupportedTowerWarning

if TYPE_CHECKING:
    from clipld.api import finetune
    from clipld.optim.factory import create_optimizer
    from clipld.optim.plan import show_plan
    from clipld.optim.schedule import Schedule
    from clipld.stability.clipping import AutoClip
    from clipld.stability.diagnosis import diagnose
    from clipld.stability.guard import Guard
    from clipld.towers.allowlist import register_tower
    from clipld.towers.freezing import lock_tower

__version__ = "0.5.0"

__all__ = [
    "AutoClip",
    "Guard",
    "InputError",
    "Schedule",
    "TrainingError",
    "UnsupportedTowerWarning",
    "create_optimizer",
    "diagnose",
    "finetune",
    "lock_tower",
    "register_tower",
    "show_plan",
]

# Imported lazily, so that `--help` does not import torch, nor `create_optimizer` the trainer.
_EXPORT_MODULES = {
    "create_optimizer": "clipld.optim.factory",
    "show_plan": "clipld.optim.plan",
    "Schedule": "clipld.optim.schedule",
    "register_tower": "clipld.towers.allowlist",
    "lock_tower": "clipld.towers.freezing",
    "Guard": "clipld.stability.guard",
    "AutoClip": "clipld.stability.clipping",
    "diagnose": "clipld.stability.diagnosis",
    "finetune": "clipld.api",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'clipld' has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
