"""Every source format yields the same samples, and therefore the same weights."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from clipld import InputError
from clipld.cli.main import run_command
from clipld.config.schema import SourceConfig
from clipld.data import limits
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset

CAPTIONS = ["plain", 'café, "quoted"; 猫', "NA", "null", "007", "a red tile"]
IMAGES = ["blue/0.png", "blue/0.png", "blue/1.png", "green/0.png", "red/0.png", "red/1.png"]
ROWS = list(zip(IMAGES, CAPTIONS, strict=True))
CAPTIONS_BY_IMAGE = {image: [c for i, c in ROWS if i == image] for image in IMAGES}
JSON_ROWS = [{"file_name": image, "text": caption} for image, caption in ROWS]
JSON_LIST_ROWS = [{"image": image, "caption": texts} for image, texts in CAPTIONS_BY_IMAGE.items()]


@pytest.fixture
def root(tmp_path):
    return tiny.write_class_directories(tmp_path / "my data [1]", images_per_class=2)


def read_index(source, skips=None, **flags):
    return read_dataset(str(source), "--train-data", SourceConfig(**flags), skips or SkipLog(0.05))


def read_rows(source, skips=None, **flags):
    index = read_index(source, skips, **flags)
    samples = [index[row] for row in range(len(index))]
    images = [s.image if index.has_embedded_images else s.image.read_bytes() for s in samples]
    return [(image, s.image_id, *s.captions) for image, s in zip(images, samples, strict=True)]


def get_expected_rows(root):
    return [((root / i).read_bytes(), list(CAPTIONS_BY_IMAGE).index(i), c) for i, c in ROWS]


def read_images(root):
    return [(root / image).read_bytes() for image in IMAGES]


def format_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_text(file, content, encoding="utf-8"):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content.encode(encoding))
    return file


def write_parquet(file, metadata=None, **columns):
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), file, row_group_size=4)
    return file


def write_spreadsheet_csv(root, preamble, encoding):
    rows, header = [(), *ROWS, ("", "")], [" File Name", "TEXT "]
    table = tiny.write_table(root / "t.csv", rows, header, delimiter=";")
    return write_text(table, preamble + table.read_bytes().decode(), encoding)


def write_numbered_columns(root):
    rows = [(image, *[*captions, ""][:2]) for image, captions in CAPTIONS_BY_IMAGE.items()]
    return tiny.write_table(root / "t.csv", rows, ["image", "caption_1", "caption_2"])


def write_coco(root):
    shutil.copytree(root, root.parent / "copy").rename(root / "val2017")
    images = list(CAPTIONS_BY_IMAGE)
    document = {
        "images": [{"id": i, "file_name": image} for i, image in enumerate(images)],
        "annotations": [{"image_id": images.index(i), "caption": c} for i, c in ROWS],
    }
    return write_text(root / "annotations/captions_val2017.json", json.dumps(document))


def write_caption_files(root):
    for image in root.glob("*/*.png"):
        if image.relative_to(root).as_posix() not in IMAGES:
            image.unlink()
    for index, (name, captions) in enumerate(CAPTIONS_BY_IMAGE.items()):
        encoding = "utf-8-sig" if index % 2 else "utf-16"
        write_text((root / name).with_suffix(".txt"), "\r\n".join([*captions, ""]), encoding)
    (root / "red/._0.png").touch()
    return root


def write_shard_with_extra_members(root, name, mode):
    members = [("./._0.png", b"invalid"), ("0.pyd", b"never unpickled")]
    for n, (image, captions) in enumerate(CAPTIONS_BY_IMAGE.items()):
        members += [(f"./cat.{n}.mask.png", b"not the image")]
        members += [(f"./cat.{n}.JPG", (root / image).read_bytes())]
        members += [(f"./cat.{n}.json", json.dumps({"captions": captions}))]
    return tiny.write_tar(root / name, members, mode)


def write_two_tables(root):
    tiny.write_table(root / "a.csv", ROWS[:4])
    tiny.write_table(root / "red/b.csv", [(image[4:], caption) for image, caption in ROWS[4:]])
    return f"{root}/a.csv::{root}/red/b.csv"


def write_hf_directory(root):
    images = [{"bytes": data, "path": "same.png"} for data in read_images(root)]
    return write_parquet(root / "hf/train-0.parquet", image=images, text=CAPTIONS).parent


def write_hf_paths(root):
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    images = pa.array([{"path": image} for image in IMAGES], image_type)
    return write_parquet(root / "t.parquet", image=images, text=CAPTIONS)


def write_shard_directory(root, shard_count=2):
    tiny.write_shards(root / "s", root, ROWS, shard_count)
    return root / "s"


SOURCE_WRITERS = {
    "csv_title_utf16": lambda r: write_spreadsheet_csv(r, "My images, 2026;\r\n;\r\n", "utf-16"),
    "csv_sep_line_bom": lambda r: write_spreadsheet_csv(r, "sep=;\r\n", "utf-8-sig"),
    "csv_numbered_columns": write_numbered_columns,
    "two_tables": write_two_tables,
    "metadata_csv": lambda r: tiny.write_table(r / "metadata.csv", ROWS).parent,
    "metadata_jsonl": lambda r: (
        write_text(r / "metadata.jsonl", format_json_lines(JSON_ROWS) + "\n").parent
    ),
    "jsonl_lists": lambda r: write_text(r / "t.txt", format_json_lines(JSON_LIST_ROWS), "utf-16"),
    "json_array": lambda r: write_text(r / "t.json", json.dumps(JSON_ROWS, indent=1), "utf-8-sig"),
    "coco": write_coco,
    "parquet_paths": lambda r: write_parquet(
        r / "t.bin", image=[*CAPTIONS_BY_IMAGE], text=[*CAPTIONS_BY_IMAGE.values()]
    ),
    "parquet_bytes": lambda r: write_parquet(r / "t.parquet", pic=read_images(r), text=CAPTIONS),
    "hf_parquet_directory": write_hf_directory,
    "hf_parquet_paths": write_hf_paths,
    "caption_files": write_caption_files,
    "shard_range": lambda r: write_shard_directory(r, 3) / "{0..2}.tar",
    "shard_glob": lambda r: write_shard_directory(r, 3) / "*.tar",
    "shard_list": lambda r: f"{write_shard_directory(r)}/0.tar::{r}/s/1.tar",
    "shard_directory": write_shard_directory,
    "shard_extra_members": lambda r: write_shard_with_extra_members(r, "no extension", "w"),
    "shard_compressed": lambda r: write_shard_with_extra_members(r, "s.tgz", "w:gz"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SOURCE_WRITERS)
def test_all_sources_yield_identical_rows(root, kind, caplog):
    assert read_rows(SOURCE_WRITERS[kind](root)) == get_expected_rows(root)
    assert not caplog.records


def test_all_sources_yield_identical_weights_and_metrics(train_model, root, capsys):
    table = tiny.write_table(root / "reference.csv", ROWS)
    expected = train_model(train_data=table, val_data=table)
    expected_weights = tiny.read_weights(expected.model_path)
    for kind in ("csv_title_utf16", "coco", "parquet_bytes", "shard_range"):
        source = SOURCE_WRITERS[kind](root)
        capsys.readouterr()
        result = train_model(train_data=source, val_data=source)
        assert tiny.are_weights_equal(tiny.read_weights(result.model_path), expected_weights), kind
        assert "5 images also in the training set" in capsys.readouterr().out, kind
        flags = tiny.format_flags(model=expected.model_path, val_data=source, json=True)
        assert run_command("evaluate", flags) == 0, kind
        assert json.loads(capsys.readouterr().out) == expected.after, kind


@pytest.fixture
def exhaust_memory_and_disk(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr("clipld.data.spill.SpillFile.append_images", lambda *_: None)


@pytest.mark.parametrize("kind", ["parquet_bytes", "hf_parquet_directory"])
def test_large_parquet_is_read_by_row_group(root, kind, exhaust_memory_and_disk, caplog):
    source = SOURCE_WRITERS[kind](root)
    assert read_index(source).images.table["data"].null_count == len(ROWS)
    assert read_rows(source) == get_expected_rows(root)
    assert "decodes its entire row group" in caplog.text


@pytest.mark.parametrize("kind", ["parquet_bytes", "shard_range"])
def test_embedded_images_are_read_concurrently(root, kind, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IN_MEMORY_BYTES", 10)
    index, rows = read_index(SOURCE_WRITERS[kind](root)), list(range(len(ROWS))) * 50
    with ThreadPoolExecutor(4) as pool:
        images = [sample.image for sample in pool.map(index.__getitem__, rows)]
    assert images == read_images(root) * 50


def test_row_group_cache_detects_rewritten_file(root, exhaust_memory_and_disk):
    file = write_parquet(root / "t.parquet", image=[b"a", b"b"], text=["a", "b"])
    index = read_index(file)
    assert index[0].image == b"a"
    write_parquet(file, image=[b"c", b"d"], text=["a", "b"])
    os.utime(file, (0, 0))  # the two writes may fall within one clock tick
    assert index[0].image == read_index(file)[0].image == b"c"


def test_duplicate_embedded_image_is_read_if_first_row_has_no_caption(root):
    red, blue = ((root / color / "0.png").read_bytes() for color in ("red", "blue"))
    file = write_parquet(root / "t.parquet", image=[red, red, blue], text=["", "red", "blue"])
    assert [image for image, *_ in read_rows(file)] == [red, blue]


def test_limit_caps_samples_loaded_from_compressed_shard(root):
    shard = SOURCE_WRITERS["shard_compressed"](root)
    assert len(read_dataset(str(shard), "", SourceConfig(), SkipLog(0), limit=3).images) == 3


def test_compressed_shard_over_memory_limit_is_rejected(root, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IN_MEMORY_BYTES", 10)
    with pytest.raises(InputError, match=r"over the limit.*--train-num-samples"):
        read_index(SOURCE_WRITERS["shard_compressed"](root))


def test_legacy_encoding_requires_flag_and_does_not_affect_unicode_files(root):
    rows = [("red/0.png", "café €5"), ("red/1.png", "plain")]
    legacy = tiny.write_table(root / "a.csv", rows, encoding="cp1252")
    with pytest.raises(InputError, match=r"caf\\xe9.*--encoding windows-1252"):
        read_rows(legacy)
    for file in (legacy, tiny.write_table(root / "b.csv", rows)):
        assert read_rows(file, encoding="cp1252")[0][2] == "café €5"


def test_class_names_are_read_from_parquet_metadata(root, caplog):
    features = {"info": {"features": {"label": {"names": ["sea_lake", "forest"]}}}}
    metadata, labels = {"huggingface": json.dumps(features)}, [0, 0, 1, 1, 0, -1]
    file = write_parquet(root / "t.parquet", metadata, image=IMAGES, label=labels)
    assert [row[2] for row in read_rows(file, prompt=("{}",))][1:3] == ["sea lake", "forest"]
    assert "no caption" in caplog.text


def test_labels_are_read_from_cls_members(root):
    images = read_images(root)
    members = [m for n in (0, 2) for m in ((f"{n}.png", images[n]), (f"{n}.cls", str(n)))]
    assert read_rows(tiny.write_tar(root / "s.tar", members))[1][2] == "a photo of a 2."


def test_dataset_type_and_image_root_override_detection(root, tmp_path):
    assert not read_index(write_caption_files(root)).is_labelled
    assert read_index(root, dataset_type="classes").is_labelled
    table = tiny.write_table(tmp_path / "t.csv", ROWS)
    assert read_rows(table, image_root=root) == get_expected_rows(root)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "image,text\ngrey/0.png\nred/0.png,a\nred/1.png,b\n"),
        ("t.jsonl", '{"file_name":"grey/0.png","text":NaN}\n' + format_json_lines(JSON_ROWS[-2:])),
        ("t.jsonl", '{"text":"no image"}\n' + format_json_lines(JSON_ROWS[-2:])),
    ],
)
def test_incomplete_row_is_skipped(root, name, content, caplog):
    assert len(read_rows(write_text(root / name, content), skips := SkipLog(0.05))) == 2
    assert len(skips.reasons) == 1
    assert "Skipping" in caplog.text


@pytest.mark.parametrize("missing_bytes", [0, 100, 700])
def test_truncated_shard_warns_and_yields_earlier_samples(root, missing_bytes, caplog):
    shard = write_shard_directory(root, 1) / "0.tar"
    data = shard.read_bytes()
    shard.write_bytes(data[: data.index(b"5.txt") - missing_bytes])
    rows = read_rows(shard)
    assert "truncated after" in caplog.text
    assert len(rows) >= 4
    assert rows == get_expected_rows(root)[: len(rows)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", format_json_lines(JSON_ROWS) + '{"text', "line 7 is invalid JSON"),
        ("t.jsonl", '{"a": 1, "b": 2}', r"\['a', 'b'\].*--csv-img-key"),
        ("t.jsonl", '{"image": "red/0.png", "text": {"en": "a"}}', "expected a string.*'en'"),
        ("t.json", '{"images": [], "annotations": [{"bbox": 1}]}', "or COCO captions"),
        ("t.json", "[1, 2]", "no column"),
        ("t.parquet", "PAR1 without a footer", "Check that it is complete"),
        ("t.tar", "<html>", "cannot be read as a tar file"),
        ("t.xlsx", "PK\x03\x04", "workbook"),
    ],
)
def test_invalid_file_error_names_cause(root, name, content, message):
    with pytest.raises(InputError, match=f"--train-data.*{message}"):
        read_rows(write_text(root / name, content))


def test_missing_shard_is_rejected(root):
    with pytest.raises(InputError, match=r"No such file.*/2\.tar"):
        read_rows(write_shard_directory(root) / "{0..2}.tar")
