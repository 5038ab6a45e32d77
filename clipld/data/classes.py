"""Relates a dataset's classes to the classes that a model was trained on."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from clipld.data.class_names import WORDNET_ID, read_imagenet_names
from clipld.data.index import DatasetIndex, TableView


def add_model_classes(
    index: DatasetIndex, model_classes: Sequence[str], is_same_task: bool = False
) -> DatasetIndex:
    """Make the model's other classes candidates too, unless `index` is for another task."""
    index = translate_wordnet_ids(index, model_classes)
    is_same_task = is_same_task or len(index.texts) == 1 or has_same_task(index, model_classes)
    if not (index.is_labelled and is_same_task):
        return index
    present = set(map(_normalize_name, index.class_names))
    absent = {key: name for name in model_classes if (key := _normalize_name(name)) not in present}
    return replace(index, extra_classes=(*index.extra_classes, *absent.values()))


def has_same_task(index: DatasetIndex, model_classes: Sequence[str]) -> bool:
    """Whether the model has half of the classes: unrelated datasets may share a few names."""
    known = set(map(_normalize_name, model_classes))
    known_count = sum(_normalize_name(name) in known for name in index.class_names)
    return known_count > 0 and 2 * known_count >= min(len(index.class_names), len(known))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def translate_wordnet_ids(index: DatasetIndex, model_classes: Sequence[str] = ()) -> DatasetIndex:
    """Name ImageNet's WordNet ids, such as n01440764: all 1,000, or those of `model_classes`."""
    labels = index.class_names
    if not (labels and all(map(WORDNET_ID.fullmatch, labels))):
        return index
    names = read_imagenet_names()
    if len(labels) == 1000:
        names = dict(zip(sorted(labels), names.values(), strict=True))
    if len(labels) != 1000 and not set(model_classes).issuperset(map(names.get, labels)):
        return index
    table = pa.table({"text": [names[label] for label in labels]})
    return replace(index, texts=TableView(table, np.arange(len(labels), dtype=np.int32)))
