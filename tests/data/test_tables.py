"""Tables as people write them: malformed rows, inferred columns, lists, and located images."""

import csv
import gzip
import io
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from clipld import InputError
from clipld.config.schema import SourceConfig
from clipld.data import limits
from clipld.data.indexing import index_blocks
from clipld.data.inspection import compute_fingerprint
from clipld.data.readers import delimited
from clipld.data.readers.tables import is_table_name, read_tables
from clipld.data.skipped import SkipLog

NAMES = [f"{1500 + number}.jpg" for number in range(4)]
PATHS = [f"images/{name}" for name in NAMES]
CAPTIONS = ["a red cotton shirt", "some green wool socks", "a blue hat, worn", "an old grey coat"]
PAIRS = list(zip(PATHS, CAPTIONS, strict=True))
IMAGES = [name.encode() * 3 for name in NAMES]


@pytest.fixture
def root(tmp_path):
    create_images(tmp_path, PATHS)
    return tmp_path


def create_images(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"image")


def read_index(file, skips=None, **flags):
    skips = skips or SkipLog(0.05)
    blocks, is_labelled, root = read_tables([file], SourceConfig(**flags), skips)
    return index_blocks(blocks, root, ("class {}",) * is_labelled, skips)


def read_pairs(file, skips=None, **flags):
    index = read_index(file, skips, **flags)
    return [
        (s.image if isinstance(s.image, bytes) else format_path(s.image, file), *s.captions)
        for s in map(index.__getitem__, range(len(index)))
    ]


def format_path(image, table):
    return image.relative_to(Path(table).parent).as_posix()


def write_lines(root, *lines, name="t.csv"):
    (root / name).write_text("\n".join(lines) + "\n", "utf-8", newline="")
    return root / name


def write_columns(root, **columns):
    return tiny.write_table(root / "t.csv", zip(*columns.values(), strict=True), list(columns))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("1501.jpg,a shirt, a belt,x", "4 cells instead of 3"),
        ("1501.jpg,a shirt, a belt,", "4 cells instead of 3"),
        ("1501.jpg,a shirt", "2 cells instead of 3"),
        ("1501.jpg", "1 cell instead of 3"),
        ('1501.jpg,"a shirt,x', "unclosed quote"),
        ('1501.jpg,a shirt,"x', "unclosed quote"),
    ],
)
@pytest.mark.parametrize("last_row", ["c,x", 'c",x', 'c,x"', '"c","x"'])
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_malformed_row_is_one_skipped_sample(root, row, reason, last_row, suffix):
    lines = ["image,text,note", '1500.jpg,"a\nb, c",x', row, "1502.jpg,b,x", f"1503.jpg,{last_row}"]
    table = write_lines(root, *(line.replace(".jpg", suffix) for line in lines))
    pairs = read_pairs(table, skips := SkipLog(0.05))
    assert [path for path, _ in pairs] == [PATHS[0], *PATHS[2:]]
    assert list(skips.reasons) == ["t.csv, line 4"]
    assert skips.reasons["t.csv, line 4"].startswith(reason)


@pytest.mark.parametrize("seed", range(25))
def test_random_table_loses_exactly_its_malformed_rows(root, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(delimited, "_CHUNK_LENGTH", rng.choice([300, 1 << 20]))
    separator, step = rng.choice(",;|\t"), rng.choice([1, -1])
    words = ["red", "7", '"', ",", ";", "\t", "\n", "\r\n", " ", "猫", "'"]
    writer = csv.writer(text := io.StringIO(newline=""), delimiter=separator)
    writer.writerow(["image", "caption"][::step])
    expected, expected_names = [], []
    for number in range(60):
        pair = rng.choice(PATHS), f"a{''.join(rng.choices(words, k=rng.randrange(4)))}z"
        if number < 5 or rng.random() < 0.9:
            writer.writerow(pair[::step])
            expected.append(pair)
            continue
        expected_names.append(f"t.csv, line {text.getvalue().count(chr(10)) + 1}")
        cells = [pair[0], "a", "b"] if separator == "\t" or number % 2 else [pair[0], '"a']
        text.write(separator.join(cells[::step]) + "\r\n")
    assert read_pairs(write_lines(root, text.getvalue()), skips := SkipLog(0.9)) == expected
    assert list(skips.reasons) == expected_names


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image, caption", '{}, "{}"'),
        ("image,caption,", '{},"{}"'),
        ("image,caption,", '{},"{}",'),
        ("image,caption", '{},"{}",'),
        ("My shop, 2026\n\npic;words", "{};{}"),
        ("0|1", "{}|{}"),
        ("", "{}#0\t{}"),
        ("", "{1}\t{0}"),
        ("", '7,{},"{}"'),
    ],
)
def test_dialects_give_same_pairs(root, header, row):
    assert read_pairs(write_lines(root, header, *(row.format(*pair) for pair in PAIRS))) == PAIRS


def test_headerless_table_has_ids_labels_or_numbered_columns(root):
    ids = write_lines(root, *(f"{name[:4]}\t{c}" for name, c in zip(NAMES, CAPTIONS, strict=True)))
    assert read_pairs(ids) == PAIRS
    create_images(root, ["images/fern.png", "images/oak.png"])
    assert len(read_pairs(write_lines(root, "fern,a green plant", "oak,a tall tree"))) == 2
    labels = write_lines(root, *(f"{path} {number % 2}" for number, path in enumerate(PATHS)))
    assert read_pairs(labels)[:2] == [(PATHS[0], "class 0"), (PATHS[1], "class 1")]
    table = write_lines(root, *(f"{c.upper()}\t{path}\t{c}" for path, c in PAIRS))
    with pytest.raises(InputError, match=r"several columns fit: '0' .* '2' .*--csv-caption-key"):
        read_pairs(table)
    assert read_pairs(table, csv_img_key="1", csv_caption_key="2") == PAIRS


def test_gzip_table_is_read_and_truncation_is_reported(root):
    data = gzip.compress(tiny.write_table(root / "t.csv", PAIRS).read_bytes())
    (file := root / "t.csv.gz").write_bytes(data)
    assert is_table_name(file.name)
    assert read_pairs(file) == PAIRS
    file.write_bytes(data[:-20])
    with pytest.raises(InputError, match="corrupt gzip"):
        read_pairs(file)


@pytest.mark.parametrize(
    ("name", "magic", "message"),
    [
        ("t.xls", b"\xd0\xcf\x11\xe0", "Excel spreadsheet"),
        ("t.csv", b"PK\x03\x04", "Excel spreadsheet"),
        ("t.ods", b"PK\x03\x04", "OpenDocument spreadsheet"),
        ("t.zip", b"PK\x03\x04", "zip archive"),
    ],
)
def test_spreadsheet_is_identified(root, name, magic, message):
    (root / name).write_bytes(magic + bytes(100))
    with pytest.raises(InputError, match=message):
        read_pairs(root / name)


IDS, KINDS = [f"IMG_{n}" for n in range(4)], ["Apparel", "Apparel", "Footwear", "Footwear"]
OTHER_CAPTIONS = [f"{caption} on a table" for caption in CAPTIONS]
URLS = [f"https://example.org/{name}" for name in NAMES]


@pytest.mark.parametrize(
    "columns",
    [
        {"Category": KINDS, "ProductTitle": CAPTIONS, "Image": NAMES, "ImageURL": URLS},
        {"image": NAMES, "title": IDS, "description": CAPTIONS},
        {"image": NAMES, "title": ["Untitled"] * 4, "description": CAPTIONS},
        {"image": NAMES, "caption": CAPTIONS, "description": OTHER_CAPTIONS, "label": KINDS},
        {"image": URLS, "local": NAMES, "text": CAPTIONS, "caption": CAPTIONS},
        {"": range(4), "sku": range(1500, 1504), "kind": KINDS, "productDisplayName": CAPTIONS},
        {"filepath": ["images"] * 4, "filename": NAMES, "n": range(4), "comment": CAPTIONS},
    ],
)
def test_columns_are_selected_by_content(root, columns):
    assert read_pairs(write_columns(root, **columns)) == PAIRS


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"title": CAPTIONS, "description": OTHER_CAPTIONS},
            "'title' .*'description' .*-caption-key",
        ),
        ({"caption_en": CAPTIONS, "caption_de": OTHER_CAPTIONS}, "several columns fit"),
        ({"label": KINDS, "ProductTitle": CAPTIONS}, "'label' .*'ProductTitle' .*--csv-label-key"),
        ({"kind": KINDS, "colour": ["red", "blue"] * 2}, "several columns fit"),
        ({"title": IDS}, "'title' .*holds identifiers.*--csv-caption-key"),
        ({"number": range(4)}, "none fits by its content"),
        ({"image": URLS, "text": CAPTIONS}, "holds URLs.*img2dataset"),
        ({"image": NAMES, "path": NAMES[::-1], "text": CAPTIONS}, "several.*--csv-img-key"),
    ],
)
def test_ambiguous_or_unfit_columns_are_rejected(root, columns, message):
    with pytest.raises(InputError, match=message):
        read_pairs(write_columns(root, **{"image": NAMES} | columns))


def test_single_words_replace_title_of_identifiers(root):
    table = write_columns(root, image=NAMES, title=IDS, description=KINDS)
    assert read_pairs(table) == list(zip(PATHS, KINDS, strict=True))


@pytest.mark.parametrize("name", ["breed", "category", "label"])
def test_only_other_column_holds_labels(root, name):
    table = write_columns(root, image_id=range(1500, 1504), **{name: KINDS})
    assert read_pairs(table)[0] == (PATHS[0], "class Apparel")


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("text", json.dumps(['a "b"', "c, 😀"]), ['a "b"', "c, 😀"]),
        ("text", repr(["it's", "a\n'\"b", None]), ["it's", "a\n'\"b"]),
        ("text", "['a b'\n 'c']", ["a b", "c"]),
        ("text", "[sic] and [more]", ["[sic] and [more]"]),
        ("text", "[2026]", ["[2026]"]),
        ("text", "[]", []),
        ("labels", "[3, 14]", ["class 3", "class 14"]),
        ("labels", "['cat', 'dog']", ["class cat", "class dog"]),
        ("labels", "3.0", ["class 3"]),
    ],
)
def test_list_in_cell_gives_several_texts(root, column, cell, expected):
    table = write_columns(root, image=PATHS[:2], **{column: ["plain", cell]})
    assert [text for _, text in read_pairs(table)[1:]] == expected


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet", "feather"])
def test_caption_template_builds_captions(root, suffix):
    cells = {"Base Colour": ["red", None, None, "blue"], "Type": ["hat", "cap", None, "['a', 'b']"]}
    frame, file = pd.DataFrame({"image": PATHS, **cells}), root / f"t.{suffix}"
    getattr(frame, f"to_{suffix}")(file)
    templates = ("a {Base Colour} {type}.", "{Type}")
    pairs = read_pairs(file, skips := SkipLog(0.05), caption_template=templates)
    expected = ["a red hat.", "hat", "a cap.", "cap", "a blue a, b.", "a, b"]
    assert [caption for _, caption in pairs] == expected
    assert list(skips.reasons.values()) == ["no caption"]
    for template, message in (("{Typ}", "Did you mean Type"), ("a {}", "names no column")):
        with pytest.raises(InputError, match=message):
            read_pairs(file, caption_template=(template,))


@pytest.mark.parametrize(
    "cell",
    [
        "{}.jpg",
        "{}",
        "{}#3",
        "{}.0",
        "{}.JPG#0",
        "images/{}",
        "/home/me/old/{}.jpg",
        r"D:\images\{}.jpg",
    ],
)
def test_images_are_found_under_table_directory_or_image_root(root, cell):
    table = write_columns(root, image=[cell.format(n[:4]) for n in NAMES], text=CAPTIONS)
    create_images(root, [f".cache/{NAMES[0]}"])
    (root / "images/cycle").symlink_to(root)
    assert read_pairs(table) == read_pairs(table, image_root=root / "images") == PAIRS


@pytest.mark.parametrize(
    ("cell", "other"), [("1500.jpg", "small/1500.jpg"), ("1500", "images/1500.png")]
)
def test_two_candidate_images_are_rejected(root, cell, other):
    create_images(root, [other])
    with pytest.raises(InputError, match=r"matches 2 images.*images/1500.jpg.*--image-root"):
        read_pairs(write_columns(root, image=[cell], text=["a"]))


@pytest.mark.parametrize("seed", range(10))
def test_tail_of_foreign_path_never_selects_another_image(tmp_path, seed):
    rng = random.Random(seed)
    paths = [f"{a}/{b}/{n}.png" for a in ("one", "two") for b in ("cat", "dog") for n in range(3)]
    present = rng.sample(paths, 8)
    create_images(tmp_path / "moved", present)
    table = write_columns(tmp_path, image=[f"/mnt/x/{path}" for path in paths], text=paths)
    index = read_index(table, skips := SkipLog(0.9), csv_caption_key="text")
    found = {s.captions[0]: s.image for s in map(index.__getitem__, range(12)) if s.image.exists()}
    assert found == {path: tmp_path / "moved" / path for path in present}
    assert len(skips.reasons) == 4


FRAME = pd.DataFrame({"image": NAMES, "caption": CAPTIONS})
BY_NAME = dict(zip(NAMES, CAPTIONS, strict=True))
KARPATHY_IMAGES = [
    {"filepath": "images", "filename": name, "split": "train", "sentences": [{"raw": caption}]}
    for name, caption in BY_NAME.items()
]
DOCUMENTS = {
    **{
        o: json.loads(FRAME.to_json(orient=o))
        for o in ("columns", "index", "split", "table", "values")
    },
    "indexed_by_name": json.loads(FRAME.set_index("image").to_json()),
    "lists": FRAME.to_dict("list"),
    "karpathy": {"images": KARPATHY_IMAGES, "dataset": "shop"},
    "name_to_caption": BY_NAME,
    "id_to_list": {name[:4]: [caption] for name, caption in BY_NAME.items()},
    "id_to_object": {name[:4]: {"caption": caption} for name, caption in BY_NAME.items()},
    "splits": {"train": FRAME[:2].to_dict("records"), "test": FRAME[2:].to_dict("records")},
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("kind", DOCUMENTS)
def test_json_layouts_give_same_pairs(root, kind, indent):
    file = write_lines(root, json.dumps(DOCUMENTS[kind], indent=indent), name="t.json")
    assert read_pairs(file) == PAIRS
    assert (read_index(file).split_names is not None) == (kind in ("karpathy", "splits"))


def write_columnar(stream, table, kind):
    if kind == "parquet":
        return pq.write_table(table, stream, row_group_size=3)
    options = pa.ipc.IpcWriteOptions(compression="zstd" if kind == "compressed" else None)
    new_writer = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    with new_writer(stream, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=3)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "stream", "file", "compressed"])
def test_embedded_images_keep_lists_of_class_names(root, monkeypatch, kind, in_memory, is_remote):
    if not in_memory:
        monkeypatch.setattr(limits, "MAX_IN_MEMORY_BYTES", 1)
        monkeypatch.setattr(limits, "MAX_MEMBER_BYTES", 1)
    features = {"labels": {"feature": {"names": ["cat", "dog"]}, "_type": "List"}}
    images = [{"bytes": data, "path": None} for data in IMAGES]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": images, "labels": [[0, 1], [1], [0], [1]]}, metadata=metadata)
    location = f"memory://{root.name}/t" if is_remote else root / "t"
    with fsspec.open(location, "wb") as stream:
        write_columnar(stream, table, kind)
    labels = ["class cat", "class dog", "class dog", "class cat", "class dog"]
    assert read_pairs(location) == list(zip([IMAGES[0], *IMAGES], labels, strict=True))


def test_parquet_is_read_by_row_group_if_disk_is_full(root, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, free=100))
    images, file = [b"first", b"second"], root / "t.parquet"
    pq.write_table(pa.table({"image": images, "text": ["a", "b"]}), file)
    assert read_pairs(file) == [(b"first", "a"), (b"second", "b")]
    assert "Set TMPDIR" in caplog.text


def test_failed_downloads_and_blank_rows_are_counted_but_not_skipped(root):
    statuses = ["success", "failed_to_download", "failed_to_resize", "success"]
    images = [IMAGES[0], None, None, IMAGES[3]]
    columns = {"url": URLS, "caption": CAPTIONS, "status": statuses, "jpg": images}
    pq.write_table(pa.table(columns), file := root / "t.parquet")
    skips = SkipLog(0)
    assert read_pairs(file, skips) == [(IMAGES[n], CAPTIONS[n]) for n in (0, 3)]
    read_pairs(tiny.write_table(root / "t.csv", [("", ""), *PAIRS]), skips)
    assert (skips.reasons, skips.ignored_counts) == ({}, {"failed downloads": 2, "blank rows": 1})


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["image,text", ",", "images/1500.jpg", 'images/1501.jpg,"a\nb"', "images/1502.jpg, c"],
            "2 rows, 03dda8ae",
        ),
        (
            ["image\ttext", 'images/1500.jpg\t"Up" poster', 'images/1501.jpg\t"quoted"'],
            "2 rows, 856c3666",
        ),
        (
            ["image,label", "images/1500.jpg,a", "images/1501.jpg,b", "missing.jpg,b"],
            "3 rows, 26c5fe66",
        ),
    ],
)
def test_fingerprint_matches_stored_runs(root, lines, expected):
    assert compute_fingerprint(read_index(write_lines(root, *lines))) == expected


@pytest.mark.parametrize("name", ["", "Unnamed: 0"])
def test_row_index_is_not_selected_as_image_id(tmp_path, name):
    create_images(tmp_path, [f"{number}.jpg" for number in range(4)])
    file = write_columns(tmp_path, **{name: range(4), "sku": "wxyz", "caption": CAPTIONS})
    with pytest.raises(InputError, match="--csv-img-key"):
        read_index(file)
    assert read_pairs(file, csv_img_key="0")[0] == ("0.jpg", CAPTIONS[0])


def test_range_index_of_parquet_is_column(root):
    index = pd.RangeIndex(1500, 1504, name="image_id")
    pd.DataFrame({"caption": CAPTIONS}, index).to_parquet(root / "t.parquet", row_group_size=3)
    assert read_pairs(root / "t.parquet", csv_img_key="image_id") == PAIRS


def test_ids_without_leading_zeros_are_found(tmp_path):
    create_images(tmp_path, ["000.jpg", "012.jpg"])
    file = write_lines(tmp_path, "id,caption", "0,a", "12,b")
    assert read_pairs(file, csv_img_key="id") == [("000.jpg", "a"), ("012.jpg", "b")]


@pytest.mark.parametrize("row", ["a shirt, a belt,", "a shirt, a belt,,", "#NAME?,,", "#N/A,,"])
def test_truncated_or_error_caption_is_skipped(root, row):
    rows = [f"{PATHS[0]},{row}", *(f"{path},a hat,," for path in PATHS[1:])]
    file = write_lines(root, "image,caption,,", *rows)
    assert read_pairs(file, skips := SkipLog(1)) == [(path, "a hat") for path in PATHS[1:]]
    assert skips.sample_count == 1


def test_without_inference_trailing_cells_and_error_values_are_read(root):
    file = write_lines(root, "image,caption,,", f"{PATHS[0]},a, b,", f"{PATHS[1]},#NAME?,,")
    assert read_pairs(file, infer_layout=False) == [(PATHS[0], "a"), (PATHS[1], "#NAME?")]


def test_one_hot_columns_are_labels(root):
    file = write_columns(root, image=PATHS[:2], rust=[1, 1], scab=[0.0, 1.0], mold=[0, 0])
    expected = [(PATHS[0], "class rust"), (PATHS[1], "class rust"), (PATHS[1], "class scab")]
    assert read_pairs(file) == expected


@pytest.mark.parametrize(
    ("missing", "other"), [("images/9.jpg", "masks/9.jpg"), ("/data/train/9.jpg", "test/9.jpg")]
)
def test_missing_image_is_not_replaced_by_one_of_same_name(root, missing, other):
    create_images(root, [other])
    skips = SkipLog(1)
    read_index(tiny.write_table(root / "t.csv", [*PAIRS, (missing, "a missing image")]), skips)
    assert list(skips.reasons) == [str(root / missing)]


def test_without_inference_table_reads_as_in_0_4_0(root):
    lines = ["filepath,title,status", f'{PATHS[0]}, "red",ok', f"{PATHS[1]},green,failed_to_resize"]
    (file := root / "t.csv").write_text("\n".join(lines))
    index = read_index(file, infer_layout=False)
    assert [index[row].captions for row in range(len(index))] == [['"red"'], ["green"]]
