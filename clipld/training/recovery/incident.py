"""Stores the module, weights, inputs and output gradient of a non-finite step, for replay."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from clipld.model.fast.packing import Packing
from clipld.model.prepare import PreparedModel
from clipld.runtime.distributed import Ranks, gather_to_main
from clipld.runtime.serialization import save_state
from clipld.stability.diagnosis import Diagnosis

FORMAT_NAME, FORMAT_VERSION = "clipld incident", 1
MAX_INCIDENTS = 3  # the first, and the most recent others


@dataclass(frozen=True)
class IncidentStore:
    directory: Path
    model: PreparedModel
    architecture: dict[str, Any]
    ranks: Ranks

    def save_incident(self, step: int, diagnosis: Diagnosis, call: dict[str, Any]) -> str:
        """Return the incident's path, relative to the run directory."""
        incident, encoder = {"step": step, "diagnosis": diagnosis.to_stored()}, self.model.encoder
        if call:
            inputs = tree_map(_to_stored, call["inputs"], is_leaf=lambda v: isinstance(v, Packing))
            training = [name for name, module in encoder.clip.named_modules() if module.training]
            weights = {
                n: w for n, w in encoder.clip.state_dict().items() if _is_inside(n, diagnosis)
            }
            incident |= {
                "call": call | {"inputs": inputs, "in_training_mode": training},
                "weights": gather_to_main(weights, self.ranks),
                "architecture": self.architecture,
                "fast_towers": encoder.fast_towers,
                "fp32_modules": self.model.fp32.names,
            }
        return self.ranks.run_on_main(self._write_incident, step, incident)

    def _write_incident(self, step: int, incident: dict[str, Any]) -> str:
        existing = sorted(self.directory.glob("[0-9][0-9][0-9][0-9]-step-*"))
        name = f"{int(existing[-1].name[:4]) % 9999 + 1 if existing else 1:04}-step-{step}"
        save_state(incident, self.directory / name, FORMAT_NAME, FORMAT_VERSION)
        for obsolete in existing[1 : len(existing) - (MAX_INCIDENTS - 2)]:
            shutil.rmtree(obsolete)
        return f"{self.directory.name}/{name}"


def _is_inside(weight_name: str, diagnosis: Diagnosis) -> bool:
    if diagnosis.module == f"{diagnosis.tower} tower":
        return weight_name.startswith("visual.") == (diagnosis.tower == "visual")
    return weight_name.startswith(diagnosis.module + ".")


def _to_stored(value: Any) -> Any:
    if isinstance(value, Packing):
        return {"packed": value.to_stored()}
    return value if isinstance(value, Tensor | int | float | str) else None  # drops an HF cache
