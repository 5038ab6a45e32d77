"""A run's progress. Sample order, learning rates and random state are all derived from it."""

from dataclasses import dataclass
from typing import Any, ClassVar


class StoredFields:
    """Saves the attributes in `STORED_KEYS`, which maps each to its fixed key in a checkpoint."""

    STORED_KEYS: ClassVar[dict[str, str]]

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in self.STORED_KEYS.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An attribute that an earlier release did not store keeps its initial value."""
        vars(self).update({n: state[key] for n, key in self.STORED_KEYS.items() if key in state})


@dataclass
class TrainState(StoredFields):
    STORED_KEYS: ClassVar = {
        **{"step": "step", "skipped_step_count": "skipped_steps", "rollback_count": "rollbacks"},
        **{"lr_scale": "lr_scale", "is_finished": "finished"},
    }
    step: int = 0  # completed steps, including skipped ones; a rollback decreases it
    skipped_step_count: int = 0
    rollback_count: int = 0
    lr_scale: float = 1.0  # the factor by which rollbacks have reduced the learning rates
    is_finished: bool = False
