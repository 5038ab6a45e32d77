"""Evaluates a model's current weights on a dataset."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.tokenizer import get_clean_fn
from torch import Tensor

from clipld.data.index import DatasetIndex, apply_prompts
from clipld.evaluation.calibration import calibrate_logit_scale
from clipld.evaluation.metrics import Metrics, compute_accuracy_metrics, compute_retrieval_metrics
from clipld.inference.encoder import Encoder

EXAMPLE_TEXT_COUNT, EXAMPLE_IMAGE_COUNT = 6, 5


class ValidationResult(NamedTuple):
    metrics: Metrics
    examples: list[dict[str, Any]]  # a few text ids, each with the ids of its nearest images
    logit_scale: float | None = None  # the logarithm of the best calibrated scale, if requested


@dataclass
class Validator:
    """Computes the same metrics on every rank, and caches the embeddings of frozen towers."""

    encoder: Encoder
    index: DatasetIndex
    frozen_towers: Collection[str] = ()
    calibrates: bool = False
    merges_equal_tokens: bool = False  # as 0.4.0 did, for comparison with a resumed run's scores
    _cache: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def _distinct_tokens(self) -> tuple[Tensor, Tensor]:
        """The distinct token rows, sorted to share prefixes; their indices as (texts, prompts)."""
        index = self.index
        texts = index.class_names or list(map(index.get_text, range(len(index.texts))))
        captions = [caption for text in texts for caption in apply_prompts(text, index.prompts)]
        tokens = self.encoder.tokenize_texts(captions).numpy()
        distinct, rows = np.unique(tokens, axis=0, return_inverse=True)
        return torch.tensor(distinct), torch.tensor(rows).view(len(texts), -1)

    @cached_property
    def _canonical_ids(self) -> Tensor:
        """Map each caption to the first that differs only in case, spacing or punctuation.

        Equal tokens are not enough: truncation and unknown words also make tokens equal.
        """
        rows, clean = self._distinct_tokens[1].flatten(), get_clean_fn("canonicalize")
        ids, first_ids = torch.arange(len(rows)), dict[tuple[int, str], int]()
        for i in ids[rows.bincount()[rows] > 1].tolist():
            text = "" if self.merges_equal_tokens else clean(self.index.get_text(i))
            ids[i] = first_ids.setdefault((int(rows[i]), text.replace(" ", "")), i)
        return ids

    def evaluate_model(self, batch_size: int) -> ValidationResult:
        """Compute accuracy for class labels, or recall for captions, on the decodable images."""
        with self.encoder.set_matmul_precision():
            result = self._compute_result(batch_size)
        return self.encoder.pool.ranks.all_gather_object(result)[0]

    def _compute_result(self, batch_size: int) -> ValidationResult:
        index, encoder, (tokens, token_rows) = self.index, self.encoder, self._distinct_tokens
        images, mask = self._encode_cached("visual", encoder.encode_images, index, batch_size)
        captions = self._encode_cached("text", encoder.encode_tokens, tokens, 4 * batch_size)
        # One embedding per caption, or per class the mean over its prompts.
        prompt_rows, rows = token_rows.unique(dim=0, return_inverse=True)
        texts = F.normalize(captions[prompt_rows].mean(1), dim=-1)
        examples = _retrieve_examples(images.nan_to_num(), texts[rows[: len(index.texts)]])

        usable = index.filter_images(mask.cpu().numpy())
        image_ids, text_ids = torch.tensor(usable.image_ids), torch.tensor(usable.text_ids)
        if not index.is_labelled:
            usable_texts = torch.tensor(index.texts.rows.searchsorted(usable.texts.rows))
            used, merged_ids = self._canonical_ids[usable_texts].unique(return_inverse=True)
            rows, text_ids = rows[used], merged_ids[text_ids]
        compute = compute_accuracy_metrics if index.is_labelled else compute_retrieval_metrics
        images, scale = images[mask], None
        if self.calibrates:
            scale = calibrate_logit_scale(images, texts[rows], image_ids, text_ids)
        return ValidationResult(compute(images, texts, image_ids, text_ids, rows), examples, scale)

    def _encode_cached(self, tower: str, encode: Callable[..., Any], *args: Any) -> Any:
        if tower in self.frozen_towers and tower not in self._cache:
            self._cache[tower] = encode(*args)
        return self._cache[tower] if tower in self._cache else encode(*args)


def _retrieve_examples(images: Tensor, texts: Tensor) -> list[dict[str, Any]]:
    ids = torch.linspace(0, len(texts) - 1, min(len(texts), EXAMPLE_TEXT_COUNT)).round().long()
    nearest = (texts[ids] @ images.T).topk(min(len(images), EXAMPLE_IMAGE_COUNT)).indices
    pairs = zip(ids.tolist(), nearest.tolist(), strict=True)
    return [{"text": text_id, "images": image_ids} for text_id, image_ids in pairs]
