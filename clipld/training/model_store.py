"""A run's models on disk, where they use no memory and survive a crash."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from clipld.evaluation.metrics import Metrics
from clipld.model import saving
from clipld.model.labels import ModelLabels
from clipld.model.loading import LoadedModel
from clipld.model.lora import merge_lora_weights
from clipld.runtime.atomic_write import translate_write_errors
from clipld.runtime.distributed import Ranks, gather_to_main
from clipld.runtime.file_system import is_present
from clipld.runtime.serialization import write_tensors
from clipld.towers.layout import ModelLayout

_CANDIDATE_KEYS = ("step", "metrics", "weights", "share", "retained", "scale")  # in field order


class Candidate(NamedTuple):
    step: int
    metrics: Metrics | None
    weights: str = "raw"  # or "average"
    alpha: float | None = None  # of these weights, once interpolated with the initial ones
    retained_metrics: Metrics | None = None  # of that interpolation, on --retain-data
    logit_scale: float | None = None  # the logarithm of the scale calibrated on validation

    @property
    def score(self) -> float:
        return self.metrics["score"] if self.metrics else 0.0

    def to_stored(self) -> dict[str, Any]:
        return dict(zip(_CANDIDATE_KEYS, self, strict=True))

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Candidate":
        return cls(*(stored[key] for key in _CANDIDATE_KEYS if key in stored))


@dataclass(frozen=True)
class ModelStore:
    """Saves and loads weights for model selection, rollback and interpolation."""

    model: LoadedModel
    ranks: Ranks
    best_directory: Path
    last_directory: Path
    uninterpolated_directory: Path
    initial_file: Path
    labels: ModelLabels | None = None
    logit_scale_offset: float = 0.0  # what the loss subtracts from the parameter

    @contextmanager
    def store_initial_weights(self) -> Iterator[None]:
        """Keep the current weights in `initial_file`. Enter this before restoring a checkpoint."""

        def write_weights(weights: Any) -> None:
            with translate_write_errors(self.initial_file):
                write_tensors(merge_lora_weights(weights), self.initial_file)

        try:
            state_dict = self.model.clip.state_dict
            self.ranks.run_on_main(write_weights, gather_to_main(state_dict(), self.ranks))
            yield
        finally:
            if self.ranks.is_main:
                self.initial_file.unlink(missing_ok=True)

    def save_candidate(self, candidate: Candidate, directory: Path) -> None:
        """Save the model's current weights, with `candidate` as their metadata.

        The logit scale is the calibrated one, or else the loss's. Initial weights keep theirs.
        """
        clip: Any = self.model.clip
        alpha, scale = 1.0 if candidate.alpha is None else candidate.alpha, candidate.logit_scale
        if not (candidate.step and alpha):
            scale = self.model.calibrated_logit_scale
        elif scale is None:
            scale = clip.logit_scale.item() - alpha * self.logit_scale_offset
        metadata = candidate.to_stored()
        saving.save_model(self.model, directory, metadata, self.ranks, self.labels, scale)

    def has_legacy_format(self) -> bool:
        """Whether 0.4.0 saved the best weights, without labels and with the parameter's scale."""
        return self.ranks.run_on_main(saving.read_training_scale, self.best_directory) is None

    def read_best_candidate(self) -> Candidate | None:
        if not is_present(self.best_directory / saving.WEIGHTS_FILE):
            return None
        return Candidate.from_stored(saving.read_model_metadata(self.best_directory))

    def load_best_weights(self, alpha: float = 1.0) -> None:
        """Load `alpha` * best + (1 - `alpha`) * initial into the model."""
        weights = saving.read_training_weights(self.best_directory)
        for name, initial in load_file(self.initial_file).items() if alpha < 1 else ():
            if initial.is_floating_point():
                weights[name] = torch.lerp(initial, weights[name], alpha)
        saving.load_merged_weights(self.model.clip, weights)

    def compute_layer_drift(self, layout: ModelLayout) -> list[dict[str, Any]]:
        """Return |best - initial| / |initial| for each layer."""
        initial = load_file(self.initial_file)
        best, rows = load_file(self.best_directory / saving.WEIGHTS_FILE), []
        for tower in (layout.visual, layout.text):
            for layer in tower.layers:
                names = [name for name in layer.parameters if name in initial]
                squares = [(initial[n].dist(best[n]) ** 2, initial[n].norm() ** 2) for n in names]
                distance, norm = torch.tensor(squares).view(-1, 2).sum(dim=0).sqrt()
                drift = float((distance / norm).nan_to_num())
                rows.append({"tower": tower.name, "layer": layer.name, "moved": drift})
        return rows
