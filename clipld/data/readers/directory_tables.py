"""Selects, among the files of a directory, the tables or shards that hold its samples."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pyarrow as pa

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data import limits
from clipld.data.file_listing import join_location, read_file
from clipld.data.readers.column_profile import ColumnProfile
from clipld.data.readers.columns import select_columns
from clipld.data.readers.image_search import ImageSearch, split_path
from clipld.data.readers.raw_table import MissingTextError
from clipld.data.readers.shards import has_tar_suffix
from clipld.data.readers.table_files import TableFile
from clipld.data.readers.tables import is_large_document, is_table_name, open_table
from clipld.data.split_names import SCORED_SPLITS, find_split_name, sort_by_split
from clipld.errors import InputError

COLUMNAR_SUFFIXES = (".parquet", ".arrow")
_MAX_PROBE_COUNT = 100
# Files that accompany a dataset, and may list its images, but do not hold its texts.
_AUXILIARY_FILE = re.compile(
    r"readme|licen[sc]es?\.|classnames\.|sample_?submission|cache-.*\.arrow"
    r"|(state|sizes|dataset_(infos?|dict)|.*_stats)\.json",
    re.I,
)


@dataclass
class _TableProbe:
    """What the first rows of a table show. The defaults stand for an undecided table."""

    header: set[str] = field(default_factory=set)
    text_names: set[str] = field(default_factory=set)
    lacks_texts: bool = False
    has_captions: bool = False
    has_split_column: bool = False


class DirectoryTables:
    """All names are relative to `root`."""

    def __init__(self, root: str, images: list[str], config: SourceConfig):
        self._root, self._images, self._config = root, images, config
        self._search = ImageSearch(config.image_root or Path(root))
        self._probe_table = cache(self._read_probe)
        self.image_tables: list[str] = []  # that name the directory's images
        self.textless_tables = set[str]()  # that were omitted

    def find_data_files(self, names: list[str]) -> list[str]:
        """Return the first that exist: tables that name images, shards, Parquet, Arrow, tables."""
        image_names = {image.rpartition("/")[2] for image in self._images}
        image_names |= {name.rpartition(".")[0] for name in image_names}
        tables = [
            name
            for name in names
            if is_table_name(name)
            and (file_name := name.rpartition("/")[2]).rpartition(".")[0] not in image_names
            and not (self._config.infer_layout and _AUXILIARY_FILE.match(file_name))
        ]
        parquet, arrow = ([n for n in tables if n.endswith(end)] for end in COLUMNAR_SUFFIXES)
        texts = [name for name in tables if not name.endswith(COLUMNAR_SUFFIXES)]
        probed = texts if self._images and len(texts) <= _MAX_PROBE_COUNT else []
        named = [n for n in probed if _has_image_rows(join_location(self._root, n), image_names)]
        if named and all(self._probe_table(name).lacks_texts for name in named):
            self.textless_tables.update(named)
            named = self._find_readable(probed) or named  # short ids, or lists of paths
        elif not named:
            named = self._find_readable([n for n in probed if _is_split_list(n)])
        self.image_tables = self.omit_textless(named)
        return (
            self.image_tables
            or list(filter(has_tar_suffix, names))  # img2dataset writes Parquet beside each shard
            or self.omit_textless(parquet or arrow)
            or self.omit_textless([name for name in texts if not name.lower().endswith(".txt")])
        )

    def _find_readable(self, names: list[str]) -> list[str]:
        return [name for name in names if self._probe_table(name).text_names]

    def omit_textless(self, names: list[str]) -> list[str]:
        """Omit the tables without captions or labels, unless no training table would remain."""
        if not 1 < len(names) <= _MAX_PROBE_COUNT:
            return names
        training = [self._probe_table(name) for name in names if find_split_name(name) == "train"]

        def lacks_texts(name: str) -> bool:
            probe = self._probe_table(name)
            # A competition's test table is its training table without the label column.
            return probe.lacks_texts or (
                find_split_name(name) in SCORED_SPLITS
                and any(
                    probe.header
                    and other.text_names
                    and probe.header <= other.header - other.text_names
                    for other in training
                )
            )

        kept = [name for name in names if not lacks_texts(name)]
        if not any(find_split_name(name) in ("train", None) for name in kept):
            return names
        self.textless_tables.update(set(names).difference(kept))
        return kept

    def check_class_directories(self, has_split_directories: bool) -> None:
        """Raise if reading the class directories would discard the tables' captions or splits."""
        tables = sort_by_split(self._find_readable(self.image_tables))
        probes = list(map(self._probe_table, tables))
        has_splits = len(set(map(find_split_name, tables)) - {None}) > 1
        has_splits |= any(probe.has_split_column for probe in probes)
        has_captions = any(probe.has_captions for probe in probes)
        if has_captions or (has_splits and not has_split_directories):
            content = "captions" if has_captions else "splits"
            raise InputError(
                f"the directory has class directories, and {content} in {', '.join(tables[:3])}. "
                "Pass --dataset-type csv to read the tables, or --dataset-type classes to ignore "
                "them."
            )

    def read_split_lists(self, names: list[str]) -> dict[str, set[str]]:
        """Return the image stems of each file, such as testImages.txt, that lists a split."""
        files = list(filter(_is_split_list, names)) if self._config.infer_layout else []
        if len(files) > _MAX_PROBE_COUNT or not self._images or not files:
            return {}
        stems, lists = {split_path(image)[1] for image in self._images}, {}
        for name in files:
            data = read_file(join_location(self._root, name), 256 * limits.MB, is_truncated=True)
            lines = list(filter(None, map(str.strip, data.decode(errors="replace").splitlines())))
            listed = {split_path(line)[1] for line in lines if "/" not in line} & stems
            if 2 * len(listed) > len(lines):
                lists[name] = listed
        splits = {find_split_name(name) for name in lists}
        return lists if "train" in splits and len(splits) > 1 else {}

    def _read_probe(self, name: str) -> _TableProbe:
        probe, config, search = _TableProbe(), self._config, self._search
        if is_remote(self._root) or not config.infer_layout:
            return probe
        # Any other error is raised again if the table is read.
        with suppress(InputError, OSError, UnicodeError, pa.ArrowException):
            if is_large_document(file := TableFile(join_location(self._root, name)), config):
                return probe
            try:
                table = open_table(file, config, search)
                probe.header = set(table.header)
                columns = select_columns(table, config, search.has_stem)
            except MissingTextError:
                probe.lacks_texts = True
                return probe
            paths = ColumnProfile(table.samples[columns.image]).values
            if (
                self._images
                and paths
                and not any(search.find_stem(p.replace("\\", "/")) for p in paths)
            ):
                probe.lacks_texts = columns.image not in table.embedded_columns
                return probe
            probe.text_names = {table.header[index] for index in columns.texts}
            is_prose = ColumnProfile(table.samples[columns.texts[0]]).is_prose(1.5)
            probe.has_captions = not columns.is_labelled and is_prose
            probe.has_split_column = columns.split is not None
        return probe


def _is_split_list(name: str) -> bool:
    return name.endswith(".txt") and bool(find_split_name(name.rpartition("/")[2]))


def _has_image_rows(file: str, image_names: set[str]) -> bool:
    """Whether a first line has an image's name and more, unlike in a list of a split's images."""
    head = read_file(file, 256 * limits.KB, is_truncated=True).replace(b"\0", b"")  # for UTF-16
    lines = head.decode(errors="replace").splitlines()
    rows = (line for line in lines if re.search(r"\S[\s,;|]+\S", line))
    words = (word for row in rows for word in re.split(r"""[\s,;:|"'/\\#]+""", row))
    return any(word in image_names and (len(word) > 3 or not word.isdigit()) for word in words)
