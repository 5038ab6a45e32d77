"""Selection of a table's image column, and of its caption or label columns.

A flag decides. Otherwise a conventional name does, unless the column's content contradicts it.
Otherwise the content does. Two columns that fit equally are an error.
"""

import re
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import NamedTuple, NoReturn

from clipld.config.schema import SourceConfig
from clipld.data.readers.cells import TEMPLATE_FIELD, is_identifier, is_image_path, is_url
from clipld.data.readers.column_names import (
    CAPTION_NAMES,
    IMAGE_NAMES,
    LABEL_NAMES,
    find_caption_columns,
    find_columns,
    find_numbered_columns,
    normalize_name,
    split_words,
)
from clipld.data.readers.column_profile import ColumnProfile
from clipld.data.readers.raw_table import MissingTextError, RawTable
from clipld.data.readers.table_splits import find_split_columns
from clipld.errors import InputError, format_suggestions

_IMAGE_WORDS = {"image", "img", "photo", "picture", "file", "filename", "path"}
_CAPTION_WORDS = {*CAPTION_NAMES[0], *CAPTION_NAMES[1], "desc", "prompt", "alt"}
ONE_HOT_VALUES = ("1", "1.0")
_INDEX_NAME = re.compile(r"|unnamed:_\d+|index|level_0|__index_level_0__")
_TEXT_FLAGS = "--csv-caption-key (for classes, --csv-label-key)"


class Columns(NamedTuple):
    image: int
    texts: list[int]  # several, if `is_labelled`, are one-hot columns named after the classes
    is_labelled: bool = False
    split: int | None = None  # assigns rows to splits
    status: int | None = None  # img2dataset's download status

    @property
    def is_one_hot(self) -> bool:
        return self.is_labelled and len(self.texts) > 1


def list_template_fields(config: SourceConfig) -> list[str]:
    """Return the column names in all of --caption-template, in the order of `Columns.texts`."""
    return list(dict.fromkeys(TEMPLATE_FIELD.findall("{}".join(config.caption_template))))


def select_columns(
    table: RawTable, config: SourceConfig, is_image_id: Callable[[str], bool]
) -> Columns:
    """`is_image_id` returns whether a cell identifies an image file."""
    selector = _ColumnSelector(table, config)
    image = selector.select_image(is_image_id)
    texts, is_labelled = selector.select_texts(image)
    splits = [i for i in selector.split_columns if i not in (image, *texts)]
    statuses = find_columns(table.header, "status")
    return Columns(image, texts, is_labelled, next(iter(splits), None), next(iter(statuses), None))


def describe_columns(header: list[str], columns: Columns, config: SourceConfig) -> str:
    def format_names(indices: Iterable[int]) -> str:
        return ", ".join(repr(header[index][:100]) for index in indices)

    texts = ", ".join(map(repr, config.caption_template)) or format_names(columns.texts)
    line = f"images from {format_names([columns.image])}, "
    line += f"{'labels' if columns.is_labelled else 'captions'} from {texts}"
    return line if columns.split is None else f"{line}, splits from {format_names([columns.split])}"


class _ColumnSelector:
    def __init__(self, table: RawTable, config: SourceConfig):
        self.table, self.header, self.config = table, table.header, config
        is_inferred = config.infer_layout  # without content, only the names count
        self.profiles = [ColumnProfile(cells if is_inferred else []) for cells in table.samples]
        self.split_columns = find_split_columns(table, is_inferred)

    def select_image(self, is_image_id: Callable[[str], bool]) -> int:
        key, embedded = self.config.csv_img_key, self.table.embedded_columns
        matches = find_columns(self.header, key, IMAGE_NAMES)
        if embedded and not key:
            matches = list(embedded) if len(embedded) == 1 else matches or list(embedded)
        elif not key:
            matches = self._infer_image_columns(is_image_id)
        flag = "--csv-img-key" + ", or pass --image-root for a column of ids" * (
            not (key or matches)
        )
        image = self._require_one(matches, key or IMAGE_NAMES[0], flag)
        if self.profiles[image].has_values(is_url):
            raise InputError(
                f"the column {self.header[image]!r} holds URLs, and clipld downloads no images. "
                "Download them with img2dataset, and pass its output. For a column of local "
                "files, pass --csv-img-key."
            )
        return image

    def _infer_image_columns(self, is_image_id: Callable[[str], bool]) -> list[int]:
        def filter_columns(indices: Iterable[int], predicate: Callable[[str], bool]) -> list[int]:
            return [index for index in indices if self.profiles[index].has_values(predicate)]

        columns = range(len(self.header))
        paths, urls = filter_columns(columns, is_image_path), filter_columns(columns, is_url)
        groups = [find_columns(self.header, None, (names,)) for names in IMAGE_NAMES]
        candidates = (
            *([index for index in group if index in paths] for group in groups),
            *([index for index in group if index not in urls] for group in groups),
            self._filter_by_words(paths, _IMAGE_WORDS),
            paths,
        )
        if matches := next(filter(None, candidates), None):
            return matches
        varied = (i for i in columns if i not in urls and len(set(self.profiles[i].values)) > 1)
        ids = filter_columns((i for i in varied if not self._is_row_index(i)), is_image_id)
        return self._filter_by_words(ids, {*_IMAGE_WORDS, "id", "key"}) or ids or urls[:1]

    def _is_row_index(self, index: int) -> bool:
        """Return whether the column is the row number that pandas (from 0) or R (from 1) writes."""
        values = self.profiles[index].values
        return bool(_INDEX_NAME.fullmatch(normalize_name(self.header[index]))) and any(
            values == list(map(str, range(start, start + len(values)))) for start in (0, 1)
        )

    def select_texts(self, image: int) -> tuple[list[int], bool]:
        """Return (text columns, is_labelled)."""
        config = self.config
        if config.caption_template:
            return self._select_template_columns(), False
        if key := config.csv_label_key:
            return [self._require_one(find_columns(self.header, key), key, "--csv-label-key")], True
        if key := config.csv_caption_key:
            return [self._require_one(find_columns(self.header, key), key, _TEXT_FLAGS)], False
        matches, is_labelled = self._infer_text_columns(image)
        if is_labelled and self._is_one_hot(matches):
            return matches, True
        text = self._require_one(matches, CAPTION_NAMES[0], _TEXT_FLAGS)
        return [text] if is_labelled else self._find_siblings(text), is_labelled

    def _select_template_columns(self) -> list[int]:
        if self.config.csv_caption_key or self.config.csv_label_key:
            raise InputError(
                "--caption-template replaces --csv-caption-key and --csv-label-key. Pass only one."
            )
        for template in self.config.caption_template:
            if not TEMPLATE_FIELD.search(template):
                raise InputError(
                    f"--caption-template {template!r} names no column. Put column names in "
                    f"braces. The header is {str(self.header)[:300]}."
                )
        return [
            self._require_one(find_columns(self.header, name), name, "--caption-template")
            for name in list_template_fields(self.config)
        ]

    def _infer_text_columns(self, image: int) -> tuple[list[int], bool]:
        header, profiles = self.header, self.profiles
        named, labels = find_caption_columns(header, None), find_columns(header, None, LABEL_NAMES)
        excluded = {image, *self.split_columns}
        others = [i for i, profile in enumerate(profiles) if profile.values and i not in excluded]
        others = [i for i in others if i not in labels and i == self._find_siblings(i)[0]]
        caption_named = self._filter_by_words(others, _CAPTION_WORDS)
        prose = [i for i in others if profiles[i].is_prose(1.5 if i in caption_named else 2.5)]
        named_prose = self._filter_by_words(prose, {*_CAPTION_WORDS, "name"})

        informative = [index for index in named if profiles[index].is_informative]
        if self._has_name(
            informative or named, "title"
        ):  # a title is often not the only description
            fallbacks = find_columns(header, None, CAPTION_NAMES[1:])
            alternatives = (
                prose if informative else [i for i in others if profiles[i].is_informative]
            )
            informative += [index for index in fallbacks if index in alternatives]
        if informative:
            return informative, False
        if named and not named_prose:
            if not (
                self._has_name(named, "title") and profiles[named[0]].has_values(is_identifier)
            ):
                return named, False
            if not (prose or labels):
                self._raise_selection_error(
                    f"{self._format_name(named[0])} holds identifiers", _TEXT_FLAGS
                )
        captions = [index for index in named_prose if index in caption_named] or named_prose
        if self._has_name(labels, "category"):  # a catalogue's category is coarser than its titles
            return (captions, False) if captions else (labels + prose, True)
        if labels:
            return labels + captions, True
        if prose:
            return captions or prose, False
        words = [index for index in others if not profiles[index].has_values(is_identifier)]
        if len(matches := words or others) == 1 and profiles[matches[0]].is_prose(1.5):
            return matches, False
        if not words and self._is_one_hot(binary := list(filter(self._is_binary, others))):
            return binary, True
        # Distinct numbers, such as a row index, are not classes.
        repeated = [i for i in others if len(set(profiles[i].values)) < len(profiles[i].values)]
        return words or [i for i in repeated if profiles[i].has_values(str.isdecimal)], True

    def _is_binary(self, index: int) -> bool:
        values = set(self.profiles[index].values)
        return bool(values) and values <= {"0", "0.0", *ONE_HOT_VALUES}

    def _is_one_hot(self, indices: list[int]) -> bool:
        """Return whether the columns are named, hold 0 or 1, and give nearly every row a class."""
        names = [self.header[index] for index in indices]
        if (
            len(names) < 2
            or not all(map(split_words, names))
            or not all(map(self._is_binary, indices))
        ):
            return False
        rows = zip(*(self.table.samples[index] for index in indices), strict=True)
        return fmean(any(cell.strip() in ONE_HOT_VALUES for cell in row) for row in rows) >= 0.95

    def _find_siblings(self, index: int) -> list[int]:
        """Return `index` and the columns that number the same name, such as caption_2."""
        stem = re.sub(r"_?\d+$", "", normalize_name(self.header[index]))
        is_caption = split_words(stem) & _CAPTION_WORDS
        return sorted({index, *(find_numbered_columns(self.header, stem) if is_caption else ())})

    def _filter_by_words(self, indices: list[int], words: set[str]) -> list[int]:
        return [index for index in indices if split_words(self.header[index]) & words]

    def _has_name(self, indices: list[int], name: str) -> bool:
        return [normalize_name(self.header[index]) for index in indices] == [name]

    def _require_one(self, matches: list[int], key: str | tuple[str, ...], flag: str) -> int:
        """Columns with the same cells count as one. `key` is the flag's value, or the defaults."""
        samples = self.table.samples
        if matches and all(
            any(samples[i]) and samples[i] == samples[matches[0]] for i in matches[1:]
        ):
            return matches[0]
        if matches:
            problem = f"several columns fit: {', '.join(map(self._format_name, matches[:6]))}"
        elif isinstance(key, str):
            problem = f"no column is named {key}.{format_suggestions(key, self.header)}".rstrip(".")
        else:
            problem = f"no column is named {' or '.join(key)}, and none fits by its content"
        lacks_texts = not matches and not flag.startswith("--csv-img-key")
        self._raise_selection_error(problem, flag, MissingTextError if lacks_texts else InputError)

    def _format_name(self, index: int) -> str:
        examples = [f" ({value[:40]!r})" for value in self.profiles[index].values[:1]]
        return "".join([repr(self.header[index][:100]), *examples])

    def _raise_selection_error(
        self, problem: str, flag: str, error_type: type[InputError] = InputError
    ) -> NoReturn:
        problem += "" if problem.endswith("?") else "."
        header = str(self.header)[:300]
        if len(self.header) == 1 and " " in self.header[0]:
            flag += ". If spaces separate the columns, pass --csv-separator ' '"
        raise error_type(f"{problem} The header is {header}. Select one with {flag}.")
