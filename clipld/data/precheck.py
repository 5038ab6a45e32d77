"""Reports a wrong path or column before torch is imported, which takes seconds.

The check is partial: it raises only what reading the data would, and omits what is slow.
"""

from itertools import islice
from pathlib import Path

import pyarrow as pa

from clipld.config.schema import EvaluateConfig, SourceConfig, TrainConfig
from clipld.config.value_parsers import is_remote
from clipld.data.discovery import check_column_flags, find_sources
from clipld.data.limits import MB
from clipld.data.patterns import expand_sources
from clipld.data.readers.columns import select_columns
from clipld.data.readers.image_paths import normalize_paths, select_probes, select_root
from clipld.data.readers.image_search import ImageSearch, split_path, walk_images
from clipld.data.readers.table_files import TableFile
from clipld.data.readers.tables import (
    is_large_document,
    list_image_roots,
    open_table,
    read_tables,
    select_search_root,
)
from clipld.data.skipped import SkipLog
from clipld.data.sources import translate_source_errors
from clipld.redaction import split_sources

MAX_LISTED_IMAGES = 20_000  # of a directory that is given as a source


def precheck_sources(config: TrainConfig | EvaluateConfig) -> None:
    """Check the local sources, unless a stored run supplies some of the flags."""
    patterns = {"--val-data": config.source.val_data}
    if isinstance(config, TrainConfig):
        resume, output = config.checkpoint.resume, config.output
        if resume and (resume != "latest" or (output.logs / str(output.name)).exists()):
            return
        patterns = {"--train-data": config.data.train_data, **patterns}
    retain_data = config.retain.retain_data if isinstance(config, TrainConfig) else None
    for flag, pattern in (patterns | {"--retain-data": retain_data}).items():
        parts = split_sources(pattern) if pattern else []
        if any(map(is_remote, parts)) or any(map(_is_large_directory, parts)):
            continue
        with translate_source_errors(flag, pattern):
            if flag == "--retain-data":  # it is read with the source flags, or else without
                for part in parts:
                    expand_sources(part)
                continue
            sources = [source for part in parts for source in find_sources(part, config.source)]
            if sources and flag == "--train-data" and not (retain_data or config.source.val_data):
                check_column_flags(sources, config.source)
            for source in sources:
                if source.kind == "tables":
                    first_file = source.splits.get("train", source.files)[0]
                    _check_table(first_file, config.source, source.directory)


def _is_large_directory(path: Path | str) -> bool:
    return any(islice(walk_images(Path(path)), MAX_LISTED_IMAGES, None))


def _check_table(path: str, config: SourceConfig, directory: str) -> None:
    file = TableFile(path)
    if is_large_document(file, config):
        return
    search = ImageSearch(select_search_root(file, config, directory))
    table = open_table(file, config, search)
    image = select_columns(table, config, search.has_stem).image
    if image in table.embedded_columns:
        return
    probes = select_probes(normalize_paths(pa.array(table.samples[image], pa.string())))
    _, missing = select_root(probes, list_image_roots(file, table, config))
    stems = {split_path(path)[1] for path in missing}
    has_none = len(missing) == len(probes) and stems.isdisjoint(
        s for _, s, _ in walk_images(search.root)
    )
    # Later rows may have images, so only the entire table decides.
    if has_none or (missing and file.size < MB and not _is_large_directory(search.root)):
        read_tables([path], config, SkipLog(config.max_skipped_fraction), directory)
