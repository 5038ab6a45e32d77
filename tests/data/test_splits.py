"""Split columns, and copies of an image across the validation split."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from PIL import Image

import clipld
from clipld.config.parsing import build_config
from clipld.config.schema import SourceConfig, TrainConfig
from clipld.data import duplicates
from clipld.data.duplicates import CopyFinder
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset
from clipld.data.splits import find_moved_images
from clipld.run.datasets import read_run_data
from clipld.runtime.distributed import Ranks

COPY_WRITERS = {
    "identical": lambda file, stem: shutil.copy(file, f"{stem}.png"),
    "re-encoded": lambda file, stem: Image.open(file).save(f"{stem}.jpg", quality=75),
    "resized": lambda file, stem: Image.open(file).resize((36, 30)).save(f"{stem}.png"),
}


@pytest.fixture
def root(class_directory, tmp_path):
    return shutil.copytree(
        class_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv")
    )


def read_index(source):
    return read_dataset(str(source), "--train-data", SourceConfig(), SkipLog(0.05))


def read_data(train_data, **flags):
    return read_run_data(
        build_config(TrainConfig, {"train_data": train_data} | flags), 0, Ranks(), None
    )


def get_texts(index):
    return set(map(index.get_text, index.text_ids))


def write_copies(root, kind):
    """Add a copy of each image. Return rows whose captions are equal for an image and its copy."""
    for file in list(root.glob("*/*.png")):
        COPY_WRITERS[kind](file, file.with_name(f"{file.stem}-copy"))
    files = sorted(root.glob("*/*"))
    return [(str(f), f"{f.parent.name} {f.stem.partition('-')[0]}") for f in files]


@pytest.mark.parametrize("kind", COPY_WRITERS)
@pytest.mark.parametrize("source", ["table", "shards", "stream"])
def test_copies_fall_on_one_side(root, tmp_path, kind, source):
    rows = write_copies(root, kind)
    if source == "table":
        path = tiny.write_table(tmp_path / "t.csv", rows)
    else:
        path = tiny.write_shards(tmp_path / "s", root, rows)
    data = read_data(path, val_fraction=0.2, train_num_samples=99 if source == "stream" else None)
    assert get_texts(data.validation).isdisjoint(get_texts(data.train_index))
    assert len(get_texts(data.validation) | get_texts(data.train_index)) == 80
    assert source == "stream" or len(get_texts(data.validation)) == 16


@pytest.mark.parametrize("kind", ["identical", "resized"])
def test_large_set_is_searched_without_decoding_all_images(root, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(duplicates, "MAX_DECODED_IMAGES", 1 if kind == "identical" else 40)
    data = read_data(tiny.write_table(tmp_path / "t.csv", write_copies(root, kind)))
    assert get_texts(data.validation).isdisjoint(get_texts(data.train))


def test_similar_images_keep_default_split(root):
    rng, template = np.random.default_rng(0), np.asarray(Image.open(root / "red/0.png"))
    for index in range(40):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(root / f"red/flat{index}.png")
        pixels = 255 - template
        pixels[index, rng.integers(48)] = 0
        Image.fromarray(pixels).save(root / f"blue/form{index}.png")
    assert find_moved_images(read_index(root), 0.5) == []


def test_placeholder_with_many_copies_stays_in_training(root):
    for index in range(40):
        shutil.copy(root / "red/0.png", root / f"red/placeholder{index}.png")
    validation = read_data(root, val_fraction=0.2).validation
    names = [Path(validation.get_image_name(i)).name for i in range(len(validation.images))]
    assert len(names) == 24
    assert not any("placeholder" in name for name in names)


def test_shared_images_are_counted_across_source_types(root, tmp_path):
    rows = tiny.make_caption_rows(root)
    finder = CopyFinder(read_index(tiny.write_table(root / "t.csv", rows[:10])))
    shards = read_index(tiny.write_shards(tmp_path / "s", root, rows[2:]))
    write_copies(root, "re-encoded")
    assert [finder.count_shared_images(other) for other in (shards, read_index(root))] == [4, 10]


def test_overlap_of_stream_with_val_data_is_counted(root, tmp_path):
    shards = tiny.write_shards(tmp_path / "s", root, tiny.make_caption_rows(root)[:10])
    write_copies(root, "resized")
    assert read_data(shards, val_data=root, train_num_samples=9).split.overlap == {"validation": 10}


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "embedded", "coco"])
@pytest.mark.parametrize("column", ["split", "Subset"])
def test_split_column_assigns_rows(root, tmp_path, suffix, column):
    names, file = ["train", "Validation", " test", "", "val2017"], tmp_path / f"t.{suffix}"
    rows = [
        {"file_name": str(path), "caption": str(i), column: names[i % 5]}
        for i, path in enumerate(sorted(root.glob("*/*.png")))
    ]
    if suffix in ("csv", "tsv"):
        delimiter = "," if suffix == "csv" else "\t"
        tiny.write_table(file, [row.values() for row in rows], rows[0], delimiter=delimiter)
    elif suffix in ("jsonl", "json"):
        file.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    elif suffix == "coco":
        rows = [row | {"id": i, "image_id": i} for i, row in enumerate(rows)]
        file.write_text(json.dumps({"images": rows, "annotations": rows}))
    else:
        for row in rows if suffix == "embedded" else ():
            row["file_name"] = Path(row["file_name"]).read_bytes()
        pq.write_table(pa.Table.from_pylist(rows), file)
    data = read_data(file)
    remainders = [
        {int(t) % 5 for t in get_texts(i)} for i in (data.train, data.validation, data.test)
    ]
    assert remainders == [{0, 3}, {1, 4}, {2}]
    assert (len(data.train), len(data.validation), len(data.test)) == (32, 32, 16)


def test_split_column_edge_cases(root, tmp_path):
    def read_with_splits(get_split):
        rows = [(f, f.parent.name, get_split(f.parent.name)) for f in sorted(root.glob("*/*.png"))]
        return read_data(tiny.write_table(tmp_path / "t.csv", rows, ("image", "label", "subset")))

    data = read_with_splits(lambda name: "test" if name == "red" else "train")
    assert (len(data.train), len(data.validation), len(data.test)) == (54, 6, 20)
    assert data.train.class_names == data.labels.classes == ("blue", "green", "grey")
    assert read_with_splits(lambda name: name).test is None
    with pytest.raises(clipld.InputError, match="has the value 'red'"):
        read_with_splits(lambda name: name if name == "red" else "train")
    with pytest.raises(clipld.InputError, match="has only test rows"):
        read_with_splits(lambda name: "test")


def test_links_to_one_file_are_copies_and_are_read_once(root, monkeypatch):
    for file in list(root.glob("*/*.png")):
        file.with_stem(f"{file.stem}-hard").hardlink_to(file)
        file.with_stem(f"{file.stem}-soft").symlink_to(file)
    sources, decode_image = [], duplicates.decode_image
    monkeypatch.setattr(
        duplicates, "decode_image", lambda s, n: sources.append(s) or decode_image(s, n)
    )
    groups = CopyFinder(read_index(root)).find_groups(np.arange(240))
    assert (sorted(map(len, groups)), len(sources)) == ([3] * 80, 80)


def write_rows(root, suffix="csv", **columns):
    """Write a table of 40 images. Each column's values repeat."""
    rows = [
        {"image": str(file)} | {name: values[i % len(values)] for name, values in columns.items()}
        for i, file in enumerate(sorted(root.glob("*/*.png"))[:40])
    ]
    file = root.parent / f"t.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    elif suffix == "json":
        file.write_text(json.dumps(rows))
    else:
        tiny.write_table(file, [row.values() for row in rows], rows[0])
    return file


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    "column", [{"is_valid": [False, False, False, True]}, {"set": ["train"] * 3 + ["val"]}]
)
def test_split_column_is_detected_by_content(root, suffix, column):
    file = write_rows(root, suffix, label="abab", **column)
    data = read_data(file)
    assert (len(data.train), len(data.validation), data.is_held_out) == (30, 10, False)
    assert read_data(file, infer_layout=False).is_held_out


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize(
    "texts",
    [{"caption": "abcd"}, {"caption": [*"abc", ""]}, {"label": [0, 1, 2, -1]}],
)
def test_unscorable_split_is_left_out(root, split, texts):
    data = read_data(write_rows(root, split=["train"] * 3 + [split], **texts))
    assert (len(data.train) + len(data.validation), data.test, data.is_held_out) == (30, None, True)
    assert (data.skip_log.ignored_counts.total(), data.skip_log.sample_count) == (10, 0)


def test_column_flag_needs_table_in_some_source(root):
    with pytest.raises(clipld.InputError, match="--csv-label-key selects columns of a table"):
        read_data(root, csv_label_key="kind")
    table = write_rows(root, kind=["red", "blue"])
    assert len(read_data(root, val_data=table, csv_label_key="kind").validation) == 40
    assert len(read_data(table, val_data=root, csv_label_key="kind").validation) == 80
