from pathlib import Path

import numpy as np
import pytest

from clipld.data.indexing import index_blocks, make_blocks
from clipld.data.skipped import SkipLog
from clipld.data.splits import split_validation


def make_index(rows, prompts=()):
    blocks = make_blocks(({"name": name}, [text]) for name, text in rows)
    return index_blocks(blocks, Path(), prompts, SkipLog(0))


def get_rows(index):
    ids = zip(index.image_ids, index.text_ids, strict=True)
    return [(index.get_image_name(image_id), index.get_text(text_id)) for image_id, text_id in ids]


@pytest.mark.parametrize("seed", range(10))
def test_validation_split_partitions_rows_by_image(seed):
    rng = np.random.default_rng(seed)
    rows = [(f"{i}.png", f"caption {t}") for i, t in rng.integers(60, size=(200, 2))]
    index, fraction = make_index(rows), rng.uniform(0.05, 0.9)
    train, val = split_validation(index, fraction)
    assert sorted(get_rows(train) + get_rows(val)) == sorted(rows)
    assert set(dict(get_rows(train))).isdisjoint(dict(get_rows(val)))
    assert len(val.images) == round(fraction * len(index.images))
    assert set(map(val.get_text, range(len(val.texts)))) == {text for _, text in get_rows(val)}


def test_validation_split_is_stratified_and_leaves_one_image_per_class():
    sizes = {"large": 100, "small": 10, "single": 1}
    rows = [(f"{name}/{i}", name) for name, size in sizes.items() for i in range(size)]
    _, val = split_validation(make_index(rows, ("{}",)), 0.2)
    assert np.bincount(val.text_ids, minlength=len(val.texts)).tolist() == [20, 2, 0]


def test_only_class_names_are_split_into_words():
    names = ["AnnualCrop", "golden_retriever", "iPhone", "t-shirt"]
    rows = [(f"{name}.png", name) for name in names]
    class_captions = [make_index(rows, ("a {}",)).get_captions(i)[0] for i in range(4)]
    assert class_captions == ["a Annual Crop", "a golden retriever", "a iPhone", "a t-shirt"]
    assert [make_index(rows).get_captions(i)[0] for i in range(4)] == names
