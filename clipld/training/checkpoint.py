"""Saves and restores the state that a run resumes from. docs/recovery.md describes the format."""

import logging
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from clipld.config.schema import CheckpointConfig
from clipld.errors import InputError
from clipld.model.saving import load_weights
from clipld.runtime.distributed import Ranks, gather_to_main, shard_like
from clipld.runtime.file_system import is_present
from clipld.runtime.serialization import (
    CorruptCheckpointError,
    UnreadableCheckpointError,
    load_state,
    save_state,
)

logger = logging.getLogger(__name__)

FORMAT_NAME, FORMAT_VERSION = "clipld checkpoint", 1
MAX_CHECKPOINTS = 2


@runtime_checkable
class WeightDependent(Protocol):
    """A component whose initial state is derived from the model's weights."""

    def reset_to_model(self) -> None: ...


@dataclass
class CheckpointManager:
    """Checkpoints hold unsharded tensors by name, so any world size can load them."""

    directory: Path
    config: CheckpointConfig
    clip: nn.Module
    optimizer: Optimizer
    components: dict[str, Any]  # the remaining state, by stored key; each has a `state_dict`
    ranks: Ranks
    _last_save_time: float = field(default_factory=time.monotonic)
    _corrupt: list[Path] = field(default_factory=list)

    def is_save_due(self, step: int) -> bool:
        interval = self.config.save_every_n_steps
        has_expired = time.monotonic() - self._last_save_time > 60 * self.config.save_every_minutes
        return bool(self.ranks.all_reduce_max(has_expired) or (interval and step % interval == 0))

    def save_checkpoint(self, step: int, include_optimizer: bool = True) -> Path:
        state = {
            "weights": self.clip.state_dict(),
            "optimizer": self._get_optimizer_state() if include_optimizer else None,
            **{key: component.state_dict() for key, component in self.components.items()},
        }
        path = self.ranks.run_on_main(self._write_state, step, gather_to_main(state, self.ranks))
        self._last_save_time = time.monotonic()
        return path

    def restore_latest(self) -> Path | None:
        """Restore the latest intact checkpoint, and return it, or None if the run has none."""
        for path in reversed(self.ranks.run_on_main(self._list_checkpoints)):
            if (state := self._read_state(path)) is None:
                self._corrupt.append(path)
                continue
            load_weights(self.clip, state["weights"])
            if state["optimizer"]:
                self._load_optimizer_state(state["optimizer"])
            for key, component in self.components.items():
                if key in state:  # a checkpoint of an earlier release may lack it
                    component.load_state_dict(state[key])
                elif isinstance(component, WeightDependent):
                    component.reset_to_model()
            return path
        if self._corrupt:
            raise InputError(
                f"Every checkpoint in {self.directory} is corrupt, and the run is unchanged. "
                "Restore one from a backup, or start another run with a new --name."
            )
        return None

    def _read_state(self, path: Path) -> dict[str, Any] | None:
        """Return None if every rank finds `path` corrupt. Raise if only some can read it."""
        state, error = None, None
        try:
            state = load_state(path, FORMAT_NAME, FORMAT_VERSION)
        except (CorruptCheckpointError, UnreadableCheckpointError) as load_error:
            error = load_error
        errors = self.ranks.all_gather_object(error)
        if all(isinstance(other, CorruptCheckpointError) for other in errors):
            logger.warning("%s Falling back to the previous checkpoint, if any.", error)
        elif failures := [(rank, other) for rank, other in enumerate(errors) if other]:
            rank, error = failures[0]
            subject = f"Rank {rank} of {len(errors)} failed to resume. " * (len(errors) > 1)
            raise UnreadableCheckpointError(
                f"{subject}{error} The checkpoints are unchanged. Check the file system and its "
                "permissions, then resume again."
            )
        return state

    def _list_checkpoints(self) -> list[Path]:
        """Sort by sequence number, not by step, since a rollback decreases the step."""
        entries = self.directory.iterdir() if is_present(self.directory) else ()  # glob hides EIO
        paths = [p for p in entries if re.fullmatch(r"\d+-step-\d+", p.name)]
        return sorted(paths, key=_get_sequence_number)

    def _write_state(self, step: int, state: dict[str, Any]) -> Path:
        existing = self._list_checkpoints()
        number = _get_sequence_number(existing[-1]) + 1 if existing else 1
        path = self.directory / f"{number:06}-step-{step}"
        save_state(state, path, FORMAT_NAME, FORMAT_VERSION)
        valid = [other for other in existing if other not in self._corrupt]
        for obsolete in valid[: -(MAX_CHECKPOINTS - 1)]:
            shutil.rmtree(obsolete, ignore_errors=True)
        for corrupt in set(existing).difference(valid):  # it may be repairable
            with suppress(OSError):
                (quarantine := self.directory.with_suffix(".corrupt")).mkdir(exist_ok=True)
                corrupt.rename(quarantine / corrupt.name)
        return path

    # torch.distributed.checkpoint.state_dict also keys by name, but it takes a step on an
    # optimizer that has no state yet, which advances the step counts and changes later updates.
    def _get_optimizer_state(self) -> dict[str, Any]:
        by_index, names = self.optimizer.state_dict(), list(self._get_named_parameters())
        return {
            "state": {names[index]: state for index, state in by_index["state"].items()},
            "groups": {  # some optimizers keep their step count in the groups
                group["name"]: {key: value for key, value in group.items() if key != "params"}
                for group in by_index["param_groups"]
            },
        }

    def _load_optimizer_state(self, stored: dict[str, Any]) -> None:
        def restore_state(state: Any, parameter: Tensor) -> Any:
            # Cloned, so that the checkpoint file does not stay memory-mapped.
            return tree_map_only(Tensor, lambda t: shard_like(parameter, t.clone()), state)

        state = {
            index: restore_state(stored["state"][name], parameter)
            for index, (name, parameter) in enumerate(self._get_named_parameters().items())
            if name in stored["state"]
        }
        groups = self.optimizer.state_dict()["param_groups"]
        groups = [group | stored["groups"].get(group["name"], {}) for group in groups]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _get_named_parameters(self) -> dict[str, Tensor]:
        """Return the optimizer's parameters, in the order of its `state_dict` indices."""
        names = {parameter: name for name, parameter in self.clip.named_parameters()}
        return {names[p]: p for group in self.optimizer.param_groups for p in group["params"]}


def _get_sequence_number(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])
