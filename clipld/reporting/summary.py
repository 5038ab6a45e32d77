"""A run's result, and the plain-text descriptions of results and datasets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipld.data.index import DatasetIndex
from clipld.data.inspection import count_truncated_captions
from clipld.errors import format_count
from clipld.evaluation.metrics import Metrics
from clipld.training.model_store import ModelStore
from clipld.training.recovery.rollback import LR_DIVISOR


@dataclass(frozen=True)
class RunResult:
    """The result of `finetune`. Its public fields are also the keys of summary.json."""

    folder: Path  # the run directory; not in summary.json
    model_path: Path  # its model/; not in summary.json
    status: str  # "completed", "interrupted" or "failed"; a sweep's trial may be "pruned"
    error: str | None  # why it failed
    steps: int
    skipped_steps: int
    skipped_samples: int
    rollbacks: int
    selected_step: int | None  # of the weights in model/; 0 is the initial model
    selected_weights: str | None  # "raw", or "average" for the EMA
    selected_share: float | None  # their interpolation coefficient (alpha)
    before: Metrics | None  # on the validation set, of the initial model
    after: Metrics | None  # of model/
    last: Metrics | None  # of the last validated raw weights
    retained_before: Metrics | None  # on --retain-data
    retained_after: Metrics | None
    test: Metrics | None = None  # of model/, on the test rows of --train-data
    validation_overlap: int | None = None  # images that have a copy in the training set, if any
    test_overlap: int | None = None
    retained_overlap: int | None = None

    def to_stored(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not (v is None or isinstance(v, Path))}


def describe_weights(result: RunResult) -> str:
    text = f"step {result.selected_step} of {result.steps}"
    if result.selected_weights == "average":
        text = f"the EMA at {text}"
    if result.selected_share is not None and result.selected_share < 1:
        text += f", interpolated with {1 - result.selected_share:.0%} of the initial weights"
    return text


def describe_dataset(index: DatasetIndex) -> str:
    images, text_count = format_count(len(index.images), "image"), len(index.texts)
    if index.is_labelled:
        line = (
            f"{images} in {format_count(text_count, 'class')}, such as {index.get_captions(0)[0]!r}"
        )
        return line + f", scored against {len(index.class_names):,} classes" * bool(
            index.extra_classes
        )
    captions = format_count(text_count, "distinct caption")
    return f"{format_count(len(index), 'pair')} of {images} and {captions}"


def describe_truncation(index: DatasetIndex, tokenizer: Any, max_count: int | None = None) -> str:
    """Return a clause on the truncated ones of at most `max_count` captions, or "" for none."""
    count, checked_count = count_truncated_captions(index, tokenizer, max_count)
    sample = f" of {checked_count:,} sampled" * (checked_count < len(index.texts))
    captions = format_count(count, "caption") + sample
    return f"; {captions} truncated to {tokenizer.context_length} tokens" * bool(count)


def describe_overlap(result: RunResult) -> list[str]:
    """Return a sentence for each scored set that shares images with the training set."""
    counts = {
        name: getattr(result, f"{name}_overlap") for name in ("validation", "test", "retained")
    }
    return [
        f"The {name} score is inflated: the training set has a copy of {count:,} of its images."
        for name, count in counts.items()
        if count
    ]


def format_metrics_table(**columns: Metrics) -> str:
    lines = [f"{'':20}" + "".join(f"{title:>8}" for title in columns)]
    for name in next(iter(columns.values())):
        lines.append(f"{name:20}" + "".join(f"{values[name]:8.2f}" for values in columns.values()))
    return "\n".join(lines)


def describe_result(result: RunResult, store: ModelStore) -> str:
    parts = []
    if result.before and result.after:
        parts.append(format_metrics_table(before=result.before, after=result.after))
    if result.test:
        parts.append(format_metrics_table(test=result.test))
    parts += describe_overlap(result)
    if result.retained_before and result.retained_after:
        before, after = result.retained_before["score"], result.retained_after["score"]
        parts.append(f"The score on the retained data went from {before:.2f} to {after:.2f}.")
    if result.selected_share == 0:
        parts.append(
            "No interpolation improved the score within --retain-allowance, so model/ holds the "
            f"initial weights. The fine-tuned weights are in {store.uninterpolated_directory}."
        )
    if result.skipped_steps or result.skipped_samples:
        parts.append(
            f"Skipped {format_count(result.skipped_samples, 'unusable sample')} and "
            f"{format_count(result.skipped_steps, 'non-finite step')}; events.jsonl lists them."
        )
    if result.rollbacks:
        parts.append(
            f"After {format_count(result.rollbacks, 'rollback')}, the run ended at "
            f"{1 / LR_DIVISOR**result.rollbacks:g} times the requested learning rates. Lower --lr."
        )
    if result.selected_step == 0 and result.last:
        parts.append(
            "Fine-tuning did not improve on the initial model, so model/ holds the initial "
            f"weights.\nThe last weights (score {result.last['score']:.2f}) are in "
            f"{store.last_directory}. Try a lower --lr."
        )
    name = f"local-dir:{result.model_path}"
    parts.append(
        f"The model ({describe_weights(result)}) is in {result.model_path}, next to report.html. "
        "To load it:\n\n    import open_clip\n"
        f"    model, _, preprocess = open_clip.create_model_and_transforms({name!r})\n"
        f"    tokenizer = open_clip.get_tokenizer({name!r})"
    )
    return "\n\n".join(parts)
