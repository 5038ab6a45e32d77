"""Reads a run's training, validation, test and retained datasets."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from clipld.config.defaults import get_default_val_fraction
from clipld.config.schema import DEFAULT_PROMPTS, RetainConfig, SourceConfig, TrainConfig
from clipld.config.value_parsers import is_remote
from clipld.data.classes import add_model_classes, has_same_task
from clipld.data.combination import concatenate_indices
from clipld.data.discovery import Source, check_column_flags, find_sources
from clipld.data.duplicates import CopyFinder
from clipld.data.index import DatasetIndex
from clipld.data.indexing import Entry
from clipld.data.skipped import SkipLog
from clipld.data.sources import (
    build_index,
    check_distinct_samples,
    translate_source_errors,
)
from clipld.data.split_names import SCORED_SPLITS
from clipld.data.splits import (
    find_moved_images,
    omit_unscorable_splits,
    split_by_column,
    split_validation,
)
from clipld.data.stream import PREVIEW_SAMPLE_COUNT, Stream, open_stream
from clipld.data.stream_copies import find_copy_keys, read_first_images
from clipld.errors import InputError
from clipld.model.labels import ModelLabels, read_model_labels
from clipld.redaction import redact_source
from clipld.runtime.distributed import Ranks

logger = logging.getLogger(__name__)


@dataclass
class SplitRecord:
    """How a run divided its data. identity.json stores it, so a resume repeats no search."""

    is_legacy: bool = False  # 0.4.0 started the run, and ignored split columns and copies
    moved: list[int] | None = None  # image ids, or a stream's keys, that changed sides as copies
    overlap: dict[str, int] = field(default_factory=dict)  # images with a copy in training, by set

    def to_stored(self) -> dict[str, Any]:
        return {"legacy": self.is_legacy, "moved": self.moved, "overlap": self.overlap}

    @classmethod
    def from_identity(cls, identity: dict[str, Any]) -> Self:
        stored = identity.get("split", {"legacy": True, "moved": [], "overlap": {}})
        return cls(stored["legacy"], stored["moved"], dict(stored["overlap"]))


@dataclass
class RunData:
    train: DatasetIndex | Stream
    validation: DatasetIndex | None
    val_fraction: float | None  # resolved, if the validation set is held out
    source: SourceConfig  # with its prompts resolved
    split: SplitRecord
    skip_log: SkipLog
    test: DatasetIndex | None = None
    retained: DatasetIndex | None = None
    labels: ModelLabels = field(default_factory=ModelLabels)  # of the model that the run saves
    is_held_out: bool = True  # as opposed to given, by --val-data or a split column

    @property
    def train_index(self) -> DatasetIndex:
        """All training samples, or the first ones of a stream."""
        return self.train.preview if isinstance(self.train, Stream) else self.train

    @property
    def is_fully_indexed(self) -> bool:
        return not isinstance(self.train, Stream) or self.train.is_fully_previewed


def read_run_data(
    config: TrainConfig, run_sample_count: int, ranks: Ranks, identity: dict[str, Any] | None
) -> RunData:
    """Read the data, with the split and prompts in `identity` if that is given.

    `run_sample_count`, if not 0, is the epoch length of a stream whose size is unknown.
    """
    base = read_model_labels(config.model)
    prompts = tuple(identity["settings"]["prompt"]) if identity else base.prompts
    source = replace(config.source, prompt=config.source.prompt or prompts or DEFAULT_PROMPTS)
    split = SplitRecord.from_identity(identity) if identity else SplitRecord()
    with translate_source_errors("--train-data", config.data.train_data):
        factors = config.data.train_data_upsampling_factors or ""
        sources = find_sources(config.data.train_data, source, factors)
        check_column_flags(sources, source, source.val_data, config.retain.retain_data)
        has_remote_files = any(is_remote(part.files[0]) for part in sources)
        are_shards = all(part.kind == "shards" for part in sources)
        if are_shards and (config.data.train_num_samples or has_remote_files):
            data = _open_streamed_data(sources, config, source, split, ranks, run_sample_count)
        else:
            data = _read_indexed_data(sources, config, source, split, ranks)
    cache_dir = config.model.cache_dir
    classes = add_model_classes(data.train_index, base.classes).class_names or base.classes
    if source.val_data:
        data.validation = read_validation_data(
            source, data.skip_log, classes, split.is_legacy, cache_dir=cache_dir
        )
        data.val_fraction, data.is_held_out = config.data.val_fraction, False
        if data.test and source.val_data == config.data.train_data:
            # Test rows that select the model are the validation set, and no longer a test set.
            is_selecting = _get_image_names(data.validation) <= _get_image_names(data.test)
            data.test = None if is_selecting else data.test
    is_partial = isinstance(data.train, Stream) and (data.is_held_out or not data.is_fully_indexed)
    if is_partial and data.validation and data.train_index.is_labelled:  # it may lack some classes
        classes = tuple(dict.fromkeys(classes + data.validation.class_names))
    data.validation = data.validation and add_model_classes(
        data.validation, classes, is_same_task=not source.val_data
    )
    data.test = data.test and add_model_classes(data.test, classes, is_same_task=True)
    data.retained = _read_retained_data(config.retain.retain_data, data, base, cache_dir)
    uses_prompts = data.train_index.is_labelled or (data.validation and data.validation.is_labelled)
    data.labels = ModelLabels(classes, source.prompt) if uses_prompts else base
    split.overlap = split.overlap or ranks.run_on_main(_count_overlap, data)
    for message in _collect_config_warnings(config, data):
        logger.warning(message)
    return data


def _get_image_names(index: DatasetIndex) -> set[str]:
    return set(map(index.get_image_name, range(len(index.images))))


def _read_indexed_data(
    sources: list[Source],
    config: TrainConfig,
    source: SourceConfig,
    split: SplitRecord,
    ranks: Ranks,
) -> RunData:
    skip_log, fraction = SkipLog(source.max_skipped_fraction), config.data.val_fraction
    index = build_index(sources, source, skip_log, cache_dir=config.model.cache_dir)
    splits = {} if split.is_legacy else split_by_column(index)
    if splits and "train" not in splits:
        raise InputError(
            f"it has only {' and '.join(splits)} rows. Mark the training rows as train, or rename "
            "the split column or directories to train on all rows."
        )
    check_distinct_samples(index := splits.get("train", index))
    splits = omit_unscorable_splits(splits, skip_log)
    if source.val_data or "validation" in splits:
        validation = None if fraction == 0 else splits.get("validation")
        test = splits.get("test")
        return RunData(
            index, validation, fraction, source, split, skip_log, test, is_held_out=False
        )
    fraction = get_default_val_fraction(len(index.images)) if fraction is None else fraction
    if split.moved is None:
        split.moved = ranks.run_on_main(find_moved_images, index, fraction)
    train, validation = split_validation(index, fraction, split.moved)
    return RunData(train, validation, fraction, source, split, skip_log, splits.get("test"))


def _open_streamed_data(
    sources: list[Source],
    config: TrainConfig,
    source: SourceConfig,
    split: SplitRecord,
    ranks: Ranks,
    run_sample_count: int,
) -> RunData:
    def get_copy_keys(validation: list[Entry], train: list[Entry]) -> list[int]:
        if split.moved is None:
            split.moved = ranks.run_on_main(find_copy_keys, validation, train)
        return split.moved

    skip_log, length = SkipLog(source.max_skipped_fraction), config.data.train_num_samples
    scored: dict[str, DatasetIndex] = {}
    for name in () if split.is_legacy else SCORED_SPLITS:
        if parts := _select_split(sources, name):
            limit, cache_dir = source.val_num_samples, config.model.cache_dir
            index = build_index(parts, source, skip_log, limit, cache_dir)
            scored |= omit_unscorable_splits(split_by_column(index), skip_log)
    if not (split.is_legacy or (sources := _select_split(sources, "train", ""))):
        raise InputError("it has no training split. Pass the shards to train on as a pattern.")
    is_held_out = "validation" not in scored
    fraction = 0.0 if source.val_data or not is_held_out else config.data.val_fraction
    fraction = 0.1 if fraction is None else fraction
    train, validation = open_stream(sources, source, length, fraction, skip_log, get_copy_keys)
    if not (length or train.is_fully_previewed):
        train = _set_stream_length(train, run_sample_count)
    data = RunData(train, validation, fraction, source, split, skip_log, scored.get("test"))
    if not is_held_out:
        data.val_fraction, data.is_held_out = config.data.val_fraction, False
        data.validation = None if data.val_fraction == 0 else scored["validation"]
    return data


def _select_split(sources: list[Source], *names: str) -> list[Source]:
    """Return the sources' files of the splits `names`. Ignored files are counted for training."""
    return [
        replace(part, splits={"": files})
        if "train" in names
        else Source(part.kind, {name: files}, part.directory, images=part.images)
        for part in sources
        for name, files in part.splits.items()
        if name in names
    ]


def read_validation_data(
    source: SourceConfig,
    skip_log: SkipLog,
    classes: tuple[str, ...],
    uses_all_rows: bool = False,
    split: str = "validation",
    cache_dir: Path | None = None,
) -> DatasetIndex:
    """Read --val-data, to be scored by a model that was trained on `classes`."""
    limit = source.val_num_samples
    with translate_source_errors("--val-data", source.val_data):
        index = _read_scored_rows(
            source.val_data, source, skip_log, uses_all_rows, cache_dir, limit, split
        )
        index = _prepare_for_scoring(index, classes)
    order = np.random.default_rng(0).permutation(len(index.images))
    return index.filter_images(order < limit) if limit else index


def _read_scored_rows(
    pattern: str | None,
    source: SourceConfig,
    skip_log: SkipLog,
    uses_all_rows: bool,
    cache_dir: Path | None,
    limit: int | None = None,
    split: str = "validation",
) -> DatasetIndex:
    """Of a source with splits, read the rows of `split`, or else the test rows."""
    sources = find_sources(pattern, source)
    if uses_all_rows:
        return build_index(sources, source, skip_log, limit, cache_dir)
    parts, has_splits = [], False
    for part in sources:
        # Other splits must not count towards `limit`.
        if name := next((name for name in (split, "test") if name in part.splits), None):
            part.splits = {name: part.splits[name]}
            part.description += f", of which {name} is scored"
        splits = split_by_column(index := build_index([part], source, skip_log, limit, cache_dir))
        name = next((name for name in (split, "test") if name in splits), None)
        if name and len(splits) > 1:
            names, location = ", ".join(splits), redact_source(str(pattern))
            logger.warning(f"Of the splits {names} in {location}, only {name} is scored.")
        parts.append(splits[name] if name else replace(index, split_names=None))
        has_splits |= bool(name)
    if split == "test" and not has_splits:
        raise InputError("it has no split column or directory with test rows. Remove --split test.")
    return concatenate_indices(parts, skip_log)


def _prepare_for_scoring(index: DatasetIndex, classes: tuple[str, ...]) -> DatasetIndex:
    index = add_model_classes(index, classes)
    check_distinct_samples(index, min_image_count=1 if index.is_labelled else 2)
    return index


def _read_retained_data(
    pattern: str | None, data: RunData, base: ModelLabels, cache_dir: Path | None
) -> DatasetIndex | None:
    """Ignore --prompt, a --class-names file, and column flags that fail: it is another dataset."""
    if not pattern:
        return None
    data.skip_log.labels.clear()

    def read_index(source: SourceConfig) -> DatasetIndex:
        with translate_source_errors("--retain-data", pattern):
            index = _read_scored_rows(
                pattern, source, data.skip_log, data.split.is_legacy, cache_dir
            )
            index = _prepare_for_scoring(index, base.classes)
        is_base_task = base.prompts and has_same_task(index, base.classes)
        return replace(index, prompts=base.prompts) if is_base_task else index

    class_names = "none" if data.source.class_names == "none" else "auto"
    with suppress(InputError):
        return read_index(replace(data.source, prompt=(), class_names=class_names))
    return read_index(SourceConfig(class_names=class_names, infer_layout=data.source.infer_layout))


def _count_overlap(data: RunData) -> dict[str, int]:
    """Count each scored set's images that have a copy in training. A held-out set has none."""
    validation = None if data.is_held_out and not data.split.is_legacy else data.validation
    scored = {"validation": validation, "test": data.test, "retained": data.retained}
    if not any(scored.values()):
        return {}
    finder = CopyFinder(
        read_first_images(data.train) if isinstance(data.train, Stream) else data.train
    )
    counts = {name: finder.count_shared_images(index) for name, index in scored.items() if index}
    if data.test and data.validation:  # validation images select the model, so they count too
        counts["test"] += CopyFinder(data.validation).count_shared_images(data.test)
        counts["test"] = min(counts["test"], len(data.test.images))
    return counts


def _set_stream_length(stream: Stream, length: int) -> Stream:
    if not length:
        raise InputError(
            f"it is a stream too long to count (over {PREVIEW_SAMPLE_COUNT:,} samples or 1 GB). "
            "Set the epoch length with --train-num-samples, or the run length with --max-steps."
        )
    return replace(stream, length=length)


def _collect_config_warnings(config: TrainConfig, run_data: RunData) -> Iterator[str]:
    data, source, retain, train = config.data, run_data.source, config.retain, run_data.train_index
    if source.prompt not in (DEFAULT_PROMPTS, run_data.labels.prompts):
        yield f"--prompt {source.prompt[0]!r} applies to classes, but --train-data has captions."
    if train.is_labelled and all(train.get_text(i).isdigit() for i in range(len(train.texts))):
        yield f"The classes are numbers, as in {train.get_captions(0)[0]!r}. Pass --class-names."
    if data.train_num_samples and not isinstance(run_data.train, Stream):
        yield f"--train-num-samples {data.train_num_samples} is ignored: it applies only to shards."
    if data.val_fraction and not run_data.is_held_out:
        reason = "--val-data is given" if source.val_data else "the data has validation rows"
        yield f"--val-fraction {data.val_fraction:g} is ignored, because {reason}."
    if retain.retain_allowance != RetainConfig.retain_allowance and not retain.retain_data:
        yield f"--retain-allowance {retain.retain_allowance:g} is ignored without --retain-data."
