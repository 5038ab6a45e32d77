"""Reads any list of sources into a `DatasetIndex`. Importing it does not import torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipld.config.schema import DEFAULT_PROMPTS, SourceConfig
from clipld.data.class_names import find_class_namer
from clipld.data.classes import translate_wordnet_ids
from clipld.data.combination import concatenate_indices, rename_texts, repeat_text
from clipld.data.discovery import Source, find_sources
from clipld.data.index import DatasetIndex
from clipld.data.indexing import index_blocks
from clipld.data.readers.directory import read_directory
from clipld.data.readers.shard_tables import convert_to_blocks, read_shard_tables
from clipld.data.readers.tables import read_tables
from clipld.data.skipped import SkipLog
from clipld.data.split_names import parse_split_name
from clipld.data.splits import assign_listed_splits, omit_placeholder_labels
from clipld.errors import InputError, format_count, summarize_error
from clipld.redaction import redact_source


def read_dataset(
    pattern: str | None, flag: str, config: SourceConfig, skips: SkipLog, limit: int | None = None
) -> DatasetIndex:
    """Index `pattern`, the value of `flag`. `limit` caps the shard samples loaded into memory."""
    with translate_source_errors(flag, pattern):
        index = build_index(find_sources(pattern, config), config, skips, limit)
        check_distinct_samples(index)
        return index


@contextmanager
def translate_source_errors(flag: str, pattern: str | None) -> Iterator[None]:
    """Re-raise read errors as an InputError whose message starts with `flag` and `pattern`."""
    try:
        yield
    except UnicodeEncodeError as error:
        problem = f"{error.object[:200]!r} is not valid Unicode. Rename it, or repair the caption."
    except UnicodeDecodeError as error:
        problem = f"{summarize_error(error)}. Check --encoding."
    except OSError as error:
        problem = f"{error.strerror or summarize_error(error)}."
    except pa.ArrowException as error:
        problem = f"cannot read the file ({summarize_error(error)}). Check that it is complete."
    except InputError as error:
        problem = str(error)
    else:
        return
    pattern = pattern and redact_source(pattern)
    raise InputError(f"{flag} {pattern}: {problem}" if pattern else f"{flag} {problem}") from None


def build_index(
    sources: Sequence[Source],
    config: SourceConfig,
    skips: SkipLog,
    limit: int | None = None,
    cache_dir: Path | None = None,
) -> DatasetIndex:
    """Index a result of `find_sources`. `limit` caps the shard samples loaded into memory."""
    # All shards are read together, so that a truncated one is compared with the others.
    shards = [file for source in sources if source.kind == "shards" for file in source.files]
    splits = {
        f: split
        for source in sources
        for split, files in source.splits.items()
        for f in files
        if source.kind == "shards"
    }
    shard_tables = iter(read_shard_tables(shards, splits, config, skips, limit, cache_dir))
    indices, has_weights = [], len({source.weight for source in sources}) > 1
    for source in sources:
        report_source(source, skips)
        index = _read_source(source, config, skips, shard_tables)
        if has_weights:
            index = replace(index, row_weights=np.full(len(index), source.weight, np.float32))
        indices.append(index)
    if len({index.is_labelled for index in indices}) > 1:
        skips.layouts.append("classes as captions, since another source has captions")
    index = concatenate_indices(indices, skips)
    pa.default_memory_pool().release_unused()
    return index


def report_source(source: Source, skips: SkipLog) -> None:
    """Record the layout and the ignored files of `source`, for the plan."""
    weight = f"sampling weight {source.weight:g}" * (source.weight != 1)
    name = source.description or (weight and redact_source(source.files[0]).rpartition("/")[2])
    if description := ", ".join(filter(None, [name, weight])):
        skips.layouts.append(description)
    skips.ignored_counts.update(source.ignored_counts)


def _read_source(
    source: Source, config: SourceConfig, skips: SkipLog, shard_tables: Iterator[pa.Table]
) -> DatasetIndex:
    parts = []
    for split, files in source.splits.items():
        root = Path(source.directory)
        if source.images:
            blocks = read_directory(source.images, files, config)
            is_labelled = bool(source.images.labels)
        elif source.kind == "shards":
            blocks, is_labelled = convert_to_blocks(list(islice(shard_tables, len(files))), config)
        else:
            with _name_failed_split(split, files[0]):
                blocks, is_labelled, root = read_tables(files, config, skips, source.directory)
        prompts = (config.prompt or DEFAULT_PROMPTS) if is_labelled else ()
        index = index_blocks(blocks, root, prompts, skips, split if config.infer_layout else None)
        parts.append(_assign_split(index, split))
    index = concatenate_indices(parts, skips)
    if source.split_lists and index.split_names is None and len(index):
        skips.layouts.append(f"splits from {', '.join(source.split_lists)}")
        index = assign_listed_splits(index, source.split_lists)
    index = omit_placeholder_labels(index, skips) if config.infer_layout else index
    # The naming rule depends on the whole label set, of which a validation set may have a part.
    labels = set(index.class_names)
    labels |= set() if labels.isdisjoint(skips.labels) else skips.labels
    skips.labels |= labels
    namer = find_class_namer(labels, source.directory, config)
    if len(index.texts) == 1000 and (named := translate_wordnet_ids(index)) is not index:
        is_imagenet = config.class_names in ("auto", "none") and not namer.description
        if is_imagenet or named.class_names == tuple(map(namer.get_name, index.class_names)):
            return named  # ImageNet has two pairs of classes with one name, which stay distinct
    if not namer.description:
        return index
    skips.layouts.append(namer.description)
    return rename_texts(index, namer.get_name)


@contextmanager
def _name_failed_split(split: str, file: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if split in ("", "train"):
            raise
        note = "To omit that split, pass the training files instead of their directory."
        raise InputError(f"{file.rpartition('/')[2]}: {error} {note}") from None


def _assign_split(index: DatasetIndex, split: str) -> DatasetIndex:
    """A training file's own split column has priority, since it may mark validation rows."""
    values = pc.unique(index.split_names).to_pylist() if split and index.split_names else []
    if not split or (split == "train" and any(map(parse_split_name, values))):
        return index
    return replace(index, split_names=repeat_text(split, len(index)))


def check_distinct_samples(index: DatasetIndex, min_image_count: int = 2) -> None:
    """Raise unless there are enough images and two texts, and each class has a unique caption."""
    text_count = len(index.texts) + len(index.extra_classes)
    if len(index.images) < min_image_count or text_count < 2:
        texts = format_count(text_count, "class" if index.is_labelled else "distinct caption")
        images = format_count(len(index.images), "image")
        raise InputError(f"found {images} and {texts}. Provide at least 2 of each.")
    class_by_caption: dict[str, str] = {}
    for text_id in range(len(index.texts) if index.is_labelled else 0):
        name, caption = index.get_text(text_id), index.get_captions(text_id)[0].lower()
        if (other := class_by_caption.setdefault(caption, name)) != name:
            raise InputError(f"classes {other!r} and {name!r} have the same caption. Rename one.")
