"""Finds the files of each data source, their kind and their splits. It does not import torch."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data.class_names import CLASS_NAMES_FILE
from clipld.data.file_listing import is_directory, join_location, list_directory
from clipld.data.images import is_image_name
from clipld.data.patterns import expand_sources
from clipld.data.readers.directory import (
    ImageDirectory,
    count_unread_files,
    describe_unread_file,
    inspect_directory,
)
from clipld.data.readers.directory_tables import COLUMNAR_SUFFIXES, DirectoryTables
from clipld.data.readers.shards import has_tar_suffix, is_shard
from clipld.data.readers.tables import is_table_name
from clipld.data.split_names import find_split_name, sort_by_split
from clipld.errors import InputError, format_count

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


@dataclass
class Source:
    """One element of a `::`-separated list."""

    kind: str  # "shards", "tables" or "directory"
    splits: dict[str, list[str]]  # files, or a directory's images, by split; "" if there are none
    directory: str  # the one that was given, or that of the first file
    description: str = ""  # for the plan; a table's reader describes a file that was given
    images: ImageDirectory | None = None
    ignored_counts: Counter[str] = field(default_factory=Counter)
    weight: float = 1.0  # the relative frequency of each of its samples in training
    split_lists: dict[str, set[str]] = field(default_factory=dict)  # image stems, by file name

    @property
    def files(self) -> list[str]:
        return list(chain.from_iterable(self.splits.values()))


def find_sources(pattern: str | None, config: SourceConfig, factors: str = "") -> list[Source]:
    """Resolve `pattern`. `factors` is the value of --train-data-upsampling-factors."""
    if not pattern:
        raise InputError("is required: a table of images and captions, a directory, or shards.")
    sources = [_find_source(files, config) for files in expand_sources(pattern)]
    weights = list(map(float, factors.split("::"))) if factors else [1.0] * len(sources)
    if len(weights) != len(sources):
        raise InputError(
            f"it has {format_count(len(sources), 'source')}, but --train-data-upsampling-factors "
            f"has {len(weights)}. Give one factor for each source, as in 1::3."
        )
    for source, weight in zip(sources, weights, strict=True):
        source.weight = weight
        if source.kind == "shards":
            shards = format_count(len(source.files), "webdataset shard")
            source.description = shards + source.description
        if "" not in source.splits:
            source.description += f", with the splits {', '.join(source.splits)}"
    return sources


def _find_source(files: list[str], config: SourceConfig) -> Source:
    is_remote_file = is_remote(files[0]) and (has_tar_suffix(files[0]) or is_table_name(files[0]))
    if len(files) == 1 and not is_remote_file and is_directory(files[0]):
        return _find_directory_source(files[0], config)
    if directory := next((f for f in files[:100] if not is_remote(f) and is_directory(f)), None):
        raise InputError(f"the pattern matches the directory {directory}. Join directories by ::.")
    return Source(_detect_kind(files, config), {"": files}, files[0].rpartition("/")[0])


def _detect_kind(files: list[str], config: SourceConfig) -> str:
    def is_table(file: str) -> bool:
        is_url = is_remote(file) and not file.startswith("pipe:")
        return is_table_name(file.partition("?")[0]) if is_url else not is_shard(file)

    is_webdataset = config.dataset_type == "webdataset" and not all(map(is_table_name, files))
    return "tables" if not is_webdataset and any(map(is_table, files[:100])) else "shards"


def _find_directory_source(root: str, config: SourceConfig) -> Source:
    ignored = Counter[str]()
    names = [name for name in list_directory(root, ignored) if name != CLASS_NAMES_FILE]
    images = list(filter(is_image_name, names))
    is_forced = config.dataset_type in ("classes", "captions")
    selected = [name for name in METADATA_FILES if name in names][:1]
    selected = selected or [name for name in names if name.rpartition("/")[2] in METADATA_FILES]
    tables = DirectoryTables(root, images, config)
    if selected and not is_forced:
        selected = tables.omit_textless(selected)
    else:
        directory = inspect_directory(root, images, names, config)
        is_searched = not is_forced and (config.infer_layout or not images)
        selected = tables.find_data_files(names) if is_searched else []
        has_columns = tables.image_tables or (
            directory.labels and any(name.endswith(COLUMNAR_SUFFIXES) for name in selected)
        )
        is_table_requested = config.dataset_type != "auto" or (
            has_columns and _list_column_flags(config)
        )
        if not selected or (directory.overrides_tables and not is_table_requested):
            if directory.problem:
                raise InputError(directory.problem)
            if directory.labels:
                tables.check_class_directories("" not in directory.splits)
            reason = f"tables or shards beside {directory.description}, read only if passed"
            directory.ignored |= dict.fromkeys(selected, f"{reason} ({''.join(selected[:1])})")
            ignored += count_unread_files(directory, names)
            description = directory.description
            return Source("directory", directory.splits, root, description, directory, ignored)

    splits = _group_by_split(selected) if config.infer_layout else {"": selected}
    files = {
        split: [join_location(root, name) for name in group] for split, group in splits.items()
    }
    source = Source("", files, root, ignored_counts=ignored)
    source.kind = _detect_kind(source.files, config)
    read_names = list(chain(*splits.values()))
    if source.kind == "tables":
        if config.infer_layout:
            _check_single_table(splits)
        more = f" and {len(read_names) - 2:,} more" * (len(read_names) > 2)
        source.description = f"a directory read by {', '.join(read_names[:2])}{more}"
    unread = set(names).difference(read_names, images if source.kind == "tables" else ())
    if source.kind == "tables" and "" in splits:
        source.split_lists = tables.read_split_lists(sorted(unread))
        unread -= source.split_lists.keys()
    ignored.update(
        f"table without captions or labels for the images ({name})"
        if name in tables.textless_tables
        else describe_unread_file(name)
        for name in sorted(unread)
    )
    return source


def _list_column_flags(config: SourceConfig) -> list[str]:
    names = ("csv_img_key", "csv_caption_key", "csv_label_key", "caption_template")
    return [f"--{n.replace('_', '-')}" for n in names if config.infer_layout and getattr(config, n)]


def check_column_flags(sources: list[Source], config: SourceConfig, *patterns: str | None) -> None:
    """Raise if a column flag applies to none of `sources`, and to no source in `patterns`."""
    if not (flags := _list_column_flags(config)) or not all(part.images for part in sources):
        return
    try:
        others = [part for pattern in patterns if pattern for part in find_sources(pattern, config)]
    except (InputError, OSError):  # raised again, with its flag, when that source is read
        return
    if all(part.images for part in others):
        raise InputError(
            f"{flags[0]} selects columns of a table, but the directory is read by "
            f"{sources[0].description}. Pass the table, or remove {flags[0]}."
        )


def _group_by_split(names: list[str]) -> dict[str, list[str]]:
    """With two or more splits, omit the files that are in none, such as "unlabeled-0.tar"."""
    splits: dict[str, list[str]] = {}
    for name in names:
        if split := find_split_name(name):
            splits.setdefault(split, []).append(name)
    return splits if len(splits) > 1 else {"": names}


def _check_single_table(splits: dict[str, list[str]]) -> None:
    """Several tables are one dataset only if they are numbered parts, or have the same name."""
    for names in splits.values():
        if all(name.endswith(COLUMNAR_SUFFIXES) for name in names):
            continue
        if len({re.sub(r"\d+", "", name.rpartition("/")[2]) for name in names}) > 1:
            tables = ", ".join(sort_by_split(list(chain(*splits.values())))[:8])
            remedy = "Pass one of them, or select the one that has a column with --csv-caption-key"
            raise InputError(
                f"the directory has several tables: {tables}. {remedy} or --csv-label-key."
            )
