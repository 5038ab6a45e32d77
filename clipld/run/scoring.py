"""Builds a run's evaluations: cheap ones for model selection, and exact ones for its results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from clipld.data.index import DatasetIndex
from clipld.data.worker_pool import WorkerPool
from clipld.evaluation.validator import ValidationResult, Validator
from clipld.inference.encoder import Encoder
from clipld.model.encoder import DualEncoder
from clipld.run.image_caches import ImageCacheBuilder
from clipld.run.plan import RunPlan
from clipld.training.final_scores import FinalScorer
from clipld.training.selection import ModelSelector, can_rank_models

type Evaluation = Callable[[], ValidationResult]


@dataclass
class EvaluationBuilder:
    plan: RunPlan
    dual_encoder: DualEncoder
    pool: WorkerPool
    caches: ImageCacheBuilder
    on_batch_end: Callable[[], None]
    run_phase: Callable[[str, Callable[[int], Any]], Any]  # supplies the batch size

    def build_encoder(self, index: DatasetIndex, is_exact: bool = False) -> Encoder:
        model = self.plan.model
        hardware = self.plan.hardware.with_evaluation_precision(len(index.images), model.clip)
        hardware = replace(hardware, precision="fp32") if is_exact else hardware
        common = model, self.dual_encoder, hardware, self.pool, self.on_batch_end
        return Encoder(*common, is_exact=is_exact)

    def build_for_selection(self, name: str, index: DatasetIndex | None) -> Evaluation | None:
        """Return the evaluation that ranks candidates, or interpolations, on `index`."""
        if index is None:
            return None
        validator = self._build_validator(index, self._is_selection_exact(index))
        if "visual" not in validator.frozen_towers:  # else the validator keeps the embeddings
            cache = self.caches.build_for_validation(name, index)
            validator.encoder = replace(validator.encoder, image_cache=cache)
        if self.plan.data.split.is_legacy:  # new scores are compared with its checkpoint's
            validator.index, validator.merges_equal_tokens = replace(index, extra_classes=()), True
        return self._bind_validator(validator)

    def build_final_scorer(self, selector: ModelSelector) -> FinalScorer:
        """Score the test split, and again each dataset that selection only approximates."""
        data, initial, saved = self.plan.data, {}, {}
        for prefix, index in (("", data.validation), ("retained_", data.retained)):
            if index and self.plan.ranks.run_on_main(self._is_selection_approximate, index):
                evaluate = self._bind_validator(self._build_validator(index, is_exact=True))
                initial[f"{prefix}before"] = saved[f"{prefix}after"] = evaluate
        if data.test:
            saved["test"] = self._bind_validator(self._build_validator(data.test, is_exact=True))
        return FinalScorer(selector, initial, saved)

    def _is_selection_exact(self, index: DatasetIndex) -> bool:
        """--retain-allowance bounds the reported scores, so the search for alpha is exact."""
        return index is self.plan.data.retained and not self.plan.data.split.is_legacy

    def _is_selection_approximate(self, index: DatasetIndex) -> bool:
        if self._is_selection_exact(index):
            return False
        return self.plan.data.split.is_legacy or self.build_encoder(index).is_approximate(index)

    def _build_validator(self, index: DatasetIndex, is_exact: bool) -> Validator:
        plan, config = self.plan, self.plan.config
        # A sigmoid model's scale and bias are only meaningful together, as they were trained.
        calibrates = config.schedule.select == "best" and plan.model.clip.logit_bias is None
        calibrates &= index is plan.data.validation and can_rank_models(index)
        encoder = self.build_encoder(index, is_exact)
        return Validator(encoder, index, config.freeze.locked_towers, calibrates)

    def _bind_validator(self, validator: Validator) -> Evaluation:
        return partial(self.run_phase, "validating", validator.evaluate_model)
