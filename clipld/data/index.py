"""`DatasetIndex`, the random-access form of every data source."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from clipld.data.image_records import EmbeddedImageReader, hash_content

# Class names come from file names: "sea_lake" and "SeaLake" are two words each; "iPhone" is one.
_WORD_BOUNDARY = re.compile(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])")


class Sample(NamedTuple):
    name: str
    image: Path | bytes
    captions: list[str]  # training samples one at random
    image_id: int
    class_id: int | None  # None unless the data is labelled


class TableView:
    """A subset of the rows of an Arrow table, which shares the table's buffers."""

    def __init__(self, table: pa.Table, rows: np.ndarray):
        self.table, self.rows = table, rows
        self.columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return len(self.rows)

    def get_value(self, index: int, column: str) -> Any:
        return self.columns[column][self.rows[index]].as_py()


@dataclass(frozen=True)
class DatasetIndex:
    """Rows of (image, text) pairs. Reading it is thread-safe."""

    root: Path  # base directory of relative image paths
    images: TableView  # distinct images; image_records.py describes the columns
    texts: TableView  # distinct captions or class names, in the column "text"
    image_ids: np.ndarray  # (rows,) indices into `images`
    text_ids: np.ndarray  # (rows,) indices into `texts`
    prompts: tuple[str, ...] = ()  # templates for class names; empty for captions
    extra_classes: tuple[str, ...] = ()  # further candidates in evaluation, which have no rows
    split_names: pa.ChunkedArray | None = None  # (rows,) the cells of a table's split column
    row_weights: np.ndarray | None = None  # (rows,) relative frequencies in training, if unequal
    _reader: EmbeddedImageReader = field(default_factory=EmbeddedImageReader, repr=False)

    def __len__(self) -> int:
        return len(self.image_ids)

    def __getitem__(self, row: int) -> Sample:
        image_id, text = int(self.image_ids[row]), self.get_text(self.text_ids[row])
        label = compute_class_id(text) if self.prompts else None
        return Sample(*self.get_image(image_id), apply_prompts(text, self.prompts), image_id, label)

    @property
    def is_labelled(self) -> bool:
        return bool(self.prompts)

    @property
    def class_names(self) -> tuple[str, ...]:
        """All classes that an image is scored against; none for captions."""
        own = map(self.get_text, range(len(self.texts) if self.is_labelled else 0))
        return *own, *self.extra_classes

    @property
    def has_embedded_images(self) -> bool:
        """Whether the images are located by records: some are in shards or Parquet files."""
        return "key" in self.images.columns

    def get_image_name(self, image_id: int) -> str:
        name = self.images.get_value(image_id, "name")
        return name if self.has_embedded_images else str(self.root / name)

    def get_image(self, image_id: int) -> tuple[str, Path | bytes]:
        """Return the image's name, and its path or encoded bytes."""
        name = self.images.get_value(image_id, "name")
        if self.has_embedded_images:
            return name, self._reader.read_image(partial(self.images.get_value, image_id))
        return str(path := self.root / name), path

    def get_text(self, text_id: int) -> str:
        return self.texts.get_value(text_id, "text")

    def get_captions(self, text_id: int) -> list[str]:
        return apply_prompts(self.get_text(text_id), self.prompts)

    def filter_images(self, mask: np.ndarray) -> Self:
        """Return the rows of the images that `mask` selects. Classes without rows are retained."""
        row_mask = mask[self.image_ids]
        text_mask = np.full(len(self.texts), self.is_labelled)
        text_mask[self.text_ids[row_mask]] = True
        return replace(
            self,
            images=TableView(self.images.table, self.images.rows[mask]),
            texts=TableView(self.texts.table, self.texts.rows[text_mask]),
            image_ids=(np.cumsum(mask, dtype=np.int32) - 1)[self.image_ids[row_mask]],
            text_ids=(np.cumsum(text_mask, dtype=np.int32) - 1)[self.text_ids[row_mask]],
            split_names=None,
            row_weights=None if self.row_weights is None else self.row_weights[row_mask],
        )


def compute_class_id(name: str) -> int:
    """Hash the class name. An index would not work, because a stream's classes are unknown."""
    return hash_content(name.strip().encode())


def apply_prompts(text: str, prompts: tuple[str, ...]) -> list[str]:
    """Return each of `prompts` filled with the class name `text`, or `[text]` if there are none."""
    return [prompt.replace("{}", _WORD_BOUNDARY.sub(" ", text)) for prompt in prompts] or [text]
