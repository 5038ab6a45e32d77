"""Directory layouts, splits, class names, shard members and combined sources."""

import io
import json
import os
import subprocess
import sys
import zlib
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from PIL import Image

from clipld import InputError
from clipld.config.schema import SourceConfig
from clipld.data.discovery import find_sources
from clipld.data.inspection import compute_fingerprint
from clipld.data.skipped import SkipLog
from clipld.data.sources import build_index
from clipld.data.splits import split_by_column
from clipld.data.stream import StreamReader, open_stream
from clipld.run.datasets import read_validation_data

BOX = "0 0.5 0.5 0.25 0.25\n1 0.1 0.2 0.1 0.1\n"


def make_image(name):
    pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(8, 8, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_files(root, images, files=None):
    """`images` are names without the suffix .png, separated by spaces."""
    contents = {f"{name}.png": make_image(name) for name in images.split()} | (files or {})
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def write_shard(file, texts, suffix="txt"):
    file.parent.mkdir(parents=True, exist_ok=True)
    members = []
    for key, text in enumerate(texts):
        members += [(f"{key}.png", make_image(f"{file}{key}")), (f"{key}.{suffix}", text)]
    return tiny.write_tar(file, members)


def read_index(source, skips=None, factors="", cache_dir=None, **flags):
    config = SourceConfig(prompt=("<{}>",), **flags)
    sources = find_sources(str(source), config, factors)
    return build_index(sources, config, skips or SkipLog(0), cache_dir=cache_dir)


def get_captions(index):
    return [index[row].captions[0] for row in range(len(index))]


def read_splits(source, skips=None, **flags):
    index = read_index(source, skips, **flags)
    splits = split_by_column(index) or {"all": index}
    return {name: " ".join(get_captions(rows)) for name, rows in splits.items()}


def make_table(*rows):
    return "image,caption\n" + "".join(f"{name}.png,{caption}\n" for name, caption in rows)


@pytest.mark.parametrize(
    ("images", "files", "expected"),
    [
        ("images/a images/b", {"text/a.txt": "A", "text/b.txt": "B"}, {"all": "A B"}),
        ("a b", {"captions/a.png.txt": "A", "captions/b.png.txt": "B"}, {"all": "A B"}),
        ("images/x/0 images/y/0", {"t/x/0.txt": "A", "t/y/0.txt": "B"}, {"all": "A B"}),
        (
            "a b",
            {"a.txt": "A\nB", "a.json": '{"c": "A\\nB"}', "b.txt": "C\nD"},
            {"all": "A\nB C D"},
        ),
        (
            "a b",
            {"dataset_x.csv": make_table("aA", "bB"), "README.txt": "a.png is", "info.json": "{}"},
            {"all": "A B"},
        ),
        (
            "Images/a Images/b",
            {"captions.txt": make_table("aA", "bB"), "train_list.txt": "a.png\nb.png\n"},
            {"all": "A B"},
        ),
        ("part1/a part2/b", {"data.csv": make_table("aA", "bB")}, {"all": "A B"}),
        ("cat/a dog/b", {"data.csv": make_table("aA", "bB")}, {"all": "<cat> <dog>"}),
        ("cat/a dog/b", {"cat/a.txt": BOX, "dog/b.txt": BOX}, {"all": "<cat> <dog>"}),
        ("images/cat/a images/dog/b", {}, {"all": "<cat> <dog>"}),
        ("car/red/a train/red/b", {}, {"all": "<car> <train>"}),
        ("car/a train/b", {}, {"all": "<car> <train>"}),
        ("blood_test/a bullet_train/b car/c", {}, {"all": "<blood test> <bullet train> <car>"}),
        ("train/x/a train/y/b unlabeled/c", {}, {"all": "<x> <y>"}),
        (
            "train/x/a train/y/b dev/x/c test/y/d extra/z/e",
            {},
            {"train": "<x> <y>", "validation": "<x>", "test": "<y>"},
        ),
        ("train/x/a train/y/b test/c", {}, {"train": "<x> <y>"}),
        (
            "seg_train/seg_train/x/a seg_test/seg_test/y/b seg_pred/seg_pred/c",
            {},
            {"train": "<x>", "test": "<y>"},
        ),
        ("x/train/a x/test/b y/train/c", {}, {"train": "<x> <y>", "test": "<x>"}),
        (
            "images/train/a images/val/a",
            {"text/train/a.txt": "A", "text/val/a.txt": "B"},
            {"train": "A", "validation": "B"},
        ),
        (
            "train/a dev/a",
            {"train/metadata.csv": make_table("aA"), "dev/metadata.csv": make_table("aB")},
            {"train": "A", "validation": "B"},
        ),
        (
            "images/a images/b",
            {"train.csv": make_table("aA"), "test.csv": make_table("bB")},
            {"train": "A", "test": "B"},
        ),
        ("001.Green_Wren/a 002.Gull/b", {}, {"all": "<Green Wren> <Gull>"}),
        ("20_mph/a 30_mph/b", {}, {"all": "<20 mph> <30 mph>"}),
        ("n02085620-Chihuahua/a n02110958-pug/b", {}, {"all": "<Chihuahua> <pug>"}),
        ("n01443537/a n07739125/b", {}, {"all": "<goldfish> <apple>"}),
        ("0/a 10/b", {"classnames.txt": "\n".join("abcdefghijk")}, {"all": "<a> <k>"}),
    ],
)
def test_directory_layout_is_detected(tmp_path, images, files, expected):
    assert read_splits(write_files(tmp_path, images, files)) == expected


@pytest.mark.parametrize(
    ("images", "files", "message"),
    [
        ("images/a images/b", {"labels/a.txt": "", "labels/b.txt": BOX}, "YOLO"),
        ("train/a test/b", {}, "no images in class directories"),
        ("cat/a dog/b test/cat/c", {}, "test/ is named like a split"),
        ("cat/a dog/b test/c", {}, "test/ is named like a split.*--dataset-type classes"),
        ("a b", {"x.csv": make_table("aA"), "y.csv": make_table("bB")}, "several tables: x.csv, y"),
        ("images/a", {"en/a.txt": "A", "fr/a.txt": "B"}, "en/a.txt and fr/a.txt"),
        ("x/a y/a", {"text/a.txt": "A"}, "matches both x/a and y/a"),
        ("0/a 2/b", {"classnames.txt": "x\ny\n"}, "label '2' is not among.*--class-names"),
        ("0/a 1/b", {"classnames.txt": "name,id\nx,0\ny,1"}, "line 2 .* not a label and a name"),
        ("0/a 1/b", {"classnames.txt": "0,x\n1,y\n1,z"}, "repeats a label"),
        ("0/a 2/b", {"classnames.txt": "x\n\ny\n"}, "line 2 of classnames.txt is empty"),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, images, files, message):
    with pytest.raises(InputError, match=message):
        read_index(write_files(tmp_path, images, files))


def test_flags_override_detection(tmp_path):
    root = write_files(tmp_path, "1.x/a test/b")
    assert read_splits(root, dataset_type="classes") == {"all": "<1.x> <test>"}
    (root / "test").rename(root / "2.y")
    assert read_splits(root, class_names="none") == {"all": "<1.x> <2.y>"}


def test_every_unread_file_is_counted(tmp_path):
    files = {"train/x/a.txt": BOX, "notes.pdf": "", ".DS_Store": ""}
    read_index(write_files(tmp_path, "train/x/a train/y/b test/c", files), skips := SkipLog(0))
    assert skips.layouts == ["class directories, with the splits train"]
    assert skips.ignored_counts == {
        "YOLO label files": 1,
        "unused .pdf files": 1,
        "hidden files or directories": 1,
        "images outside of the class directories": 1,
    }


@pytest.mark.parametrize(
    ("labels", "content"),
    [
        ("0 1", "cat\r\ndog\r\n\r\n"),
        ("1 2", "cat\ndog"),
        ("001 002", "id,name\n2,dog\n1,cat\n"),
        ("0 1", '["cat", "dog"]'),
        ("3 7", '{"7": "dog", "3": "cat"}'),
        ("3 7", '{"dog": 7, "cat": 3}'),
        ("c d", '{"c": "cat", "d": "dog"}'),
        ("n00000001 n00000002", "n00000001\tcat\nn00000002\tdog"),
    ],
)
def test_class_names_file_names_labels(tmp_path, labels, content):
    write_files(tmp_path, " ".join(f"data/{n}/a" for n in labels.split()), {"names": content})
    index = read_index(tmp_path / "data", class_names=str(tmp_path / "names"))
    assert get_captions(index) == ["<cat>", "<dog>"]


def read_stream(pattern, count, factors=""):
    config = SourceConfig(prompt=("<{}>",))
    stream, _ = open_stream(find_sources(str(pattern), config, factors), config, 8, 0, SkipLog(0))
    reader = StreamReader(stream, 0, 1, [0])
    return Counter(reader.read_sample().captions[0] for _ in range(count))


def test_classnames_file_is_found_above_shards(tmp_path):
    write_shard(tmp_path / "train/0.tar", "10", "cls")
    (tmp_path / "classnames.txt").write_text("warm\ncool\n")
    assert get_captions(read_index(tmp_path / "train")) == ["<cool>", "<warm>"]
    assert read_stream(tmp_path / "train/0.tar", 4) == {"<cool>": 2, "<warm>": 2}


def test_shard_members_are_grouped_by_key(tmp_path):
    def write_members(*names):
        return tiny.write_tar(tmp_path / "s.tar", [(name, name) for name in names])

    shard = write_members("a.input.jpg", "a.outputs.txt", "b.outputs.txt", "b.input.jpg", "b.npy")
    index = read_index(shard, skips := SkipLog(0))
    assert [(index[row].image, *index[row].captions) for row in range(len(index))] == [
        (b"a.input.jpg", "a.outputs.txt"),
        (b"b.input.jpg", "b.outputs.txt"),
    ]
    assert skips.ignored_counts.total() == 1
    assert not len(read_index(write_members("cat.1.jpg", "cat.2.txt"), SkipLog(1)))
    shard = write_members("a.depth.png", "a.en.txt", "a.fr.txt", "a.rgb.jpg")
    with pytest.raises(InputError, match=r"--image-key depth\.png"):
        read_index(shard)
    sample = read_index(shard, image_key="rgb.jpg", text_key="de.txt;fr.txt")[0]
    assert (sample.image, sample.captions) == (b"a.rgb.jpg", ["a.fr.txt"])


def test_caption_with_line_break_is_whole_only_if_json_has_it(tmp_path):
    members = [("0.jpg", "0"), ("0.txt", "a\nb"), ("0.json", json.dumps({"caption": "a\nb"}))]
    members += [("1.jpg", "1"), ("1.txt", "c\nd"), ("1.json", "invalid")]
    assert get_captions(read_index(tiny.write_tar(tmp_path / "s.tar", members))) == ["a\nb", *"cd"]


def test_shard_index_is_cached_until_shard_changes(tmp_path, monkeypatch):
    def write_version(texts, time):
        os.utime(write_shard(tmp_path / "s.tar", texts), (time, time))

    def read_cached(**flags):
        index = read_index(tmp_path / "s.tar", skips := SkipLog(1), cache_dir=tmp_path, **flags)
        return get_captions(index), compute_fingerprint(index), skips.reasons

    write_version(["a", "b", b"\xe9"], 1)
    expected = read_cached()
    assert (expected[0], len(expected[2])) == (["a", "b"], 1)
    with monkeypatch.context() as patch:
        patch.delattr("tarfile.open")
        assert read_cached() == expected
    (entry,) = tmp_path.glob("clipld/shards/*")
    content = entry.read_bytes()
    for position in np.random.default_rng(0).integers(len(content), size=10):
        entry.write_bytes(content[:position] + b"\xa5" * (position % 2) + content[position + 1 :])
        assert read_cached() == expected
    assert read_cached(encoding="cp1252")[0] == ["a", "b", "é"]
    write_version(["c", "d", "e"], 2)
    assert read_cached()[0] == ["c", "d", "e"]
    assert len(read_index(tmp_path / "s.tar", cache_dir=entry / "not a directory")) == 3


def write_parquet(file, texts):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": list(map(make_image, texts)), "text": list(texts)}), file)
    return file


def test_saved_dataset_with_split_directories_is_read(tmp_path):
    for split, texts in {"train": "AB", "test": "CD"}.items():
        table = pq.read_table(write_parquet(tmp_path / "t.parquet", texts))
        write_files(tmp_path / "d" / split, "", {"state.json": "{}", "cache-1f.arrow": ""})
        with pa.ipc.new_stream(tmp_path / f"d/{split}/data-0-of-1.arrow", table.schema) as writer:
            writer.write_table(table)
    assert read_splits(tmp_path / "d") == {"train": "A B", "test": "C D"}


def test_remote_globs_and_directories_are_read(tmp_path):
    write_files(tmp_path / "images", "x/a y/b")
    write_files(tmp_path / "captioned", "a b", {"a.txt": "A", "b.txt": "B"})
    for split, texts in {"train": "AB", "test": "CD"}.items():
        write_shard(tmp_path / f"shards/{split}/0.tar", texts)
        write_parquet(tmp_path / f"parquet/{split}-0.parquet", texts)
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.put(str(tmp_path), url, recursive=True)
    for name in ("shards", "parquet/"):
        assert read_splits(f"{url}/{name}") == {"train": "A B", "test": "C D"}
    for name in ("shards/tr*/*.tar", "parquet/train-*", "parquet/train-0.parquet", "captioned"):
        assert read_splits(f"{url}/{name}") == {"all": "A B"}
    assert read_splits(f"{url}/images") == {"all": "<x> <y>"}
    with pytest.raises(InputError, match="No file matches"):
        read_index(f"{url}/shards/*.tgz")
    memory.rm(url, recursive=True)


@pytest.mark.parametrize("seed", range(6))
def test_sources_of_any_kinds_combine(tmp_path, seed):
    table = write_files(tmp_path / "t", "a b", {"t.csv": make_table("aA", "bB")}) / "t.csv"
    sources = [
        table,
        write_files(tmp_path / "classes", "x/a y/b"),
        write_files(tmp_path / "captioned", "a c", {"a.txt": "A", "c.txt": "C"}),
        write_shard(tmp_path / "captioned.tar", "DE"),
        write_shard(tmp_path / "labelled.tar", "xz", "cls"),
        write_parquet(tmp_path / "t.parquet", "FG"),
    ]
    sources = np.random.default_rng(seed).permutation(sources)[:3]

    def read_pairs(index):
        samples = [index[row] for row in range(len(index))]
        images = [s.image.read_bytes() if isinstance(s.image, Path) else s.image for s in samples]
        return list(zip(images, get_captions(index), strict=True))

    index = read_index("::".join(map(str, sources)), factors="1::2::3")
    assert read_pairs(index) == [pair for s in sources for pair in read_pairs(read_index(s))]
    assert len(index.texts) == len(set(get_captions(index)))
    assert index.row_weights.tolist() == [1, 1, 2, 2, 3, 3]


def test_list_of_shards_has_fingerprint_of_pattern(tmp_path):
    shards = [write_shard(tmp_path / f"{n}.tar", texts) for n, texts in enumerate(["AB", "BC"])]
    listed, matched = read_index("::".join(map(str, shards))), read_index(tmp_path / "*.tar")
    assert compute_fingerprint(listed) == compute_fingerprint(matched)
    with pytest.raises(InputError, match=r"1 source, but.*has 2"):
        read_index(tmp_path, factors="1::2")


def test_stream_upsamples_sources_and_converts_classes(tmp_path):
    pattern = (
        f"{write_shard(tmp_path / 'a.tar', 'AB')}::{write_shard(tmp_path / 'b.tar', 'x', 'cls')}"
    )
    assert read_stream(pattern, 50, "1::3") == {"A": 10, "B": 10, "<x>": 30}


def test_run_trains_on_weighted_mixed_sources(train_model, class_directory, tmp_path):
    sources = [class_directory, write_shard(tmp_path / "s.tar", "ABCD")]
    result = train_model(train_data=sources, train_data_upsampling_factors=[1, 20])
    assert tiny.read_summary(result.folder)["status"] == "completed"
    assert tiny.read_config(result)["train_data_upsampling_factors"] == "1::20"


@pytest.mark.parametrize("sample_count", [None, 8])
def test_split_directories_of_shards_are_scored(train_model, tmp_path, capsys, sample_count):
    for split, texts in {"train": "ABCDEFGH", "val": "IJK", "test": "LM"}.items():
        write_shard(tmp_path / f"data/{split}/0.tar", texts)
    train_model(train_data=tmp_path / "data", train_num_samples=sample_count, dry_run=True)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    for title, count in {"Training": 8, "Validation": 3, "Test": 2}.items():
        assert f" {count} " in lines[title]


def test_finding_sources_does_not_import_torch():
    code = "import sys, clipld.data.sources; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
    )


@pytest.mark.parametrize(
    ("images", "files", "expected"),
    [
        ("cat/1 dog/2", {"text/1.txt": "one", "text/2.txt": "two"}, ["<cat>", "<dog>"]),
        ("cat/1 test/2 val/3", {}, ["<cat>", "<test>", "<val>"]),
        (
            "part1/a1 part2/b2",
            {"t.csv": "image,text\na1.png,x\nb2.png,y\n"},
            ["<part1>", "<part2>"],
        ),
        ("1 2", {"1.txt": BOX, "2.txt": BOX}, 2 * BOX.splitlines()),
        ("1 2", {"1.txt": "a\nb", "1.json": '{"text": "a\\nb"}', "2.txt": "c"}, ["a", "b", "c"]),
    ],
)
def test_without_inference_directory_reads_as_in_0_4_0(tmp_path, images, files, expected):
    index = read_index(write_files(tmp_path, images, files), infer_layout=False, class_names="none")
    assert [index[row].captions[0] for row in range(len(index))] == expected


def test_shard_cache_distinguishes_inference(tmp_path):
    members = [("0.png", make_image("0")), ("0.txt", "a\nb"), ("0.json", '{"caption": "a\\nb"}')]
    os.utime(shard := tiny.write_tar(tmp_path / "0.tar", members), (1, 1))
    counts = [
        len(read_index(shard, infer_layout=flag, cache_dir=tmp_path))
        for flag in (True, False, True)
    ]
    assert counts == [1, 2, 1]


PROSE_TABLE = make_table(("aaaa", "a red shirt"), ("bbbb", "a blue hat"))
LABEL_TABLE = "id,dx,sex\naaaa,x,f\nbbbb,y,m\n"
PATH_LISTS = {"meta/train.txt": "cat/1001\ndog/1002\n", "meta/test.txt": "cat/1003\ndog/1004\n"}
LISTED_IMAGES = "images/cat/1001 images/dog/1002 images/cat/1003 images/dog/1004"


def make_coco(annotation):
    images = [{"id": 0, "file_name": "aaaa.png"}]
    return json.dumps({"images": images, "annotations": [{"image_id": 0} | annotation]})


@pytest.mark.parametrize(
    ("images", "files", "flags", "expected"),
    [
        ("p/aaaa q/bbbb", {"t.csv": LABEL_TABLE}, {"csv_label_key": "dx"}, {"all": "<x> <y>"}),
        (
            "p/aaaa q/bbbb",
            {"t.csv": LABEL_TABLE},
            {"caption_template": ("{dx}{sex}",)},
            {"all": "xf ym"},
        ),
        ("p/aaaa q/bbbb", {"t.csv": PROSE_TABLE}, {"dataset_type": "classes"}, {"all": "<p> <q>"}),
        (
            "p/aaaa q/bbbb",
            {"t.csv": PROSE_TABLE},
            {"infer_layout": False, "csv_caption_key": "caption"},
            {"all": "<p> <q>"},
        ),
        ("x_part_1/a x_part_2/b", {"t.csv": make_table("aA", "bB")}, {}, {"all": "A B"}),
        (
            LISTED_IMAGES,
            PATH_LISTS,
            {"dataset_type": "csv"},
            {"train": "<cat> <dog>", "test": "<cat> <dog>"},
        ),
        (
            "d/train/a d/val/b d/test/c d/extra/e",
            {"t.csv": make_table("aA", "bB", "cC", "eE")},
            {},
            {"train": "A E", "validation": "B", "test": "C"},
        ),
        ("train/a val/b", {"train.csv": make_table("aA", "bB")}, {}, {"all": "A B"}),
        (
            "train/a test/b",
            {"metadata.csv": make_table(("train/a", "A"), ("test/b", "B"))},
            {"infer_layout": False},
            {"all": "A B"},
        ),
        (
            "i/a i/b",
            {
                "t/t.csv": make_table("aA", "bB"),
                "t/trainImages.txt": "a.png",
                "t/testImages.txt": "b.png",
            },
            {},
            {"train": "A", "test": "B"},
        ),
        ("x/images/a x/masks/a_m y/images/b y/edges/b", {}, {}, {"all": "<x> <y>"}),
        ("images/a masks/a", {}, {"infer_layout": False}, {"all": "<images> <masks>"}),
        ("mask/a no_mask/a", {}, {}, {"all": "<mask> <no mask>"}),
        ("cat_images/a dog_images/a", {}, {}, {"all": "<cat images> <dog images>"}),
        ("d/train/x/a d/train/y/b d/test/x/c", {}, {}, {"train": "<x> <y>", "test": "<x>"}),
        (
            "i/10 i/11",
            {
                "images.csv": "filename,link\n10.png,http://x/0\n11.png,http://x/1\n",
                "styles.csv": "id,caption\n10,A\n11,B\n",
            },
            {},
            {"all": "A B"},
        ),
        (
            "i/aaaa",
            {"a/captions.json": make_coco({"caption": "A"}), "a/instances.json": make_coco({})},
            {},
            {"all": "A"},
        ),
        (
            "train/0 train/1 test/0 test/1",
            {"train.csv": "id,caption\n0,A\n1,B\n", "test.csv": "id,caption\n0,C\n1,D\n"},
            {},
            {"train": "A B", "test": "C D"},
        ),
        (
            "i/a i/b i/c i/d",
            {
                "train.csv": "image,sex,label\na.png,f,x\nb.png,m,y\n",
                "test.csv": "image,sex\nc.png,f\nd.png,m\n",
            },
            {},
            {"all": "<x> <y>"},
        ),
    ],
)
def test_tables_and_structural_directories_are_resolved(tmp_path, images, files, flags, expected):
    assert read_splits(write_files(tmp_path, images, files), **flags) == expected


@pytest.mark.parametrize(
    ("images", "files", "message"),
    [
        ("p/aaaa q/bbbb", {"t.csv": PROSE_TABLE}, "captions in t.csv.*type csv.*type classes"),
        (LISTED_IMAGES, PATH_LISTS, "splits in meta/train.txt, meta/test.txt"),
        ("images/a annotations/trimaps/a", {}, "no images in class directories"),
        ("JPEGImages/a SegmentationClass/a SegmentationObject/a", {}, "no images in class"),
        ("images/a figures/b", {}, "images/ is not named like a class"),
        (
            "a b",
            {
                f"{split}_{language}.csv": make_table("aA")
                for split in ("test", "train")
                for language in ("en", "fr")
            },
            "several tables: train_en.csv, train_fr.csv, test_en.csv",
        ),
        ("i/aaaa", {"instances.json": make_coco({})}, "annotations have no caption"),
    ],
)
def test_conflicting_directory_is_rejected(tmp_path, images, files, message):
    with pytest.raises(InputError, match=message):
        read_index(write_files(tmp_path, images, files))


def test_sampling_weight_names_its_table(tmp_path):
    write_files(tmp_path, "x/a x/b", {"s.csv": make_table("aA"), "t.csv": make_table("bB")})
    read_index(f"{tmp_path}/s.csv::{tmp_path}/t.csv", skips := SkipLog(0), "1::3")
    assert skips.layouts[1] == "t.csv, sampling weight 3"


@pytest.mark.parametrize("sample_count", [None, 8])
@pytest.mark.parametrize(("suffix", "text"), [("cls", "-1"), ("npy", "")])
def test_unlabelled_test_shard_is_left_out(
    train_model, tmp_path, capsys, sample_count, suffix, text
):
    write_shard(tmp_path / "data/train/0.tar", "xy" * 4, "cls")
    write_shard(tmp_path / "data/test/0.tar", [text] * 12, suffix)
    train_model(train_data=tmp_path / "data", train_num_samples=sample_count, dry_run=True)
    output = capsys.readouterr().out
    assert "\nTest " not in output
    assert "12 test samples without" in output or "12 validation or test rows" in output


def test_without_inference_all_shards_of_directory_are_read(tmp_path):
    for name in ("train-0", "dev-0", "extra-0"):
        write_shard(tmp_path / f"{name}.tar", [f"{name} a", f"{name} b"])
    index = read_index(tmp_path, infer_layout=False)
    assert (len(index), index.split_names) == (6, None)


def test_table_named_like_license_is_read(tmp_path):
    table = "image,caption\nx1.png,a white plate\nx2.png,a yellow plate\n"
    assert len(read_index(write_files(tmp_path, "x1 x2", {"license_plates.csv": table}))) == 2


@pytest.mark.parametrize(
    ("train", "validation", "expected"),
    [
        ("1 2 3", "1 2", ("cat", "dog")),
        ("1_bedroom 2_bedroom 3_studio", "1_bedroom 3_studio", ("1_bedroom", "3_studio")),
    ],
)
def test_validation_subset_is_named_like_training_set(tmp_path, train, validation, expected):
    skips = SkipLog(0)
    for name, labels in (("a", train), ("b", validation)):
        images = " ".join(f"{name}/{label}/x" for label in labels.split())
        write_files(tmp_path, images, {"classnames.txt": "cat\ndog\nbird\n"})
        index = read_index(tmp_path / name, skips)
    assert index.class_names == expected


def test_val_data_keeps_source_without_splits(tmp_path):
    write_files(tmp_path, "a/train/cat/1 a/train/dog/2 a/val/cat/3 a/val/dog/4 b/cat/5 b/dog/6")
    config = SourceConfig(val_data=f"{tmp_path}/a::{tmp_path}/b")
    index = read_validation_data(config, SkipLog(0), ())
    assert [Path(index[row].name).stem for row in range(len(index))] == list("3456")
