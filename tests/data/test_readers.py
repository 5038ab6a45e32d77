"""Format detection and error messages of the table and directory readers."""

import shutil

import pytest
import tiny

from clipld import InputError
from clipld.config.schema import SourceConfig
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset

ROWS = [
    ("red/0.png", "plain"),
    ("red/1.png", 'commas, "quotes"; and\ttabs'),
    ("red/1.png", "two\nlines, café"),
    ("blue/0.png", "NA"),
    ("blue/1.png", "007"),
]


@pytest.fixture
def root(tmp_path):
    return tiny.write_class_directories(tmp_path / "data", images_per_class=2)


def read_rows(path, skips=None, **flags):
    index = read_dataset(str(path), "--train-data", SourceConfig(**flags), skips or SkipLog(0.05))
    samples = [index[row] for row in range(len(index))]
    return [
        (f"{s.image.parent.name}/{s.image.name}", *s.captions) for s in samples if s.image.exists()
    ]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.txt"])
@pytest.mark.parametrize("delimiter", [",", "\t", ";", "|"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_separator_is_detected_for_any_extension(root, name, delimiter, encoding):
    assert (
        read_rows(tiny.write_table(root / name, ROWS, delimiter=delimiter, encoding=encoding))
        == ROWS
    )


def test_columns_are_selected_by_default_name_or_flag(root):
    rows = [(caption, 7, path) for path, caption in ROWS]
    assert read_rows(tiny.write_table(root / "a.csv", rows, [" Caption", "id", "IMAGE "])) == ROWS
    custom = tiny.write_table(root / "b.csv", rows, ["words", "id", "pic"])
    assert read_rows(custom, csv_img_key="pic", csv_caption_key="words") == ROWS
    with pytest.raises(InputError, match=r"named pics.*'words', 'id', 'pic'.*--csv-img-key"):
        read_rows(custom, csv_img_key="pics")


def test_label_key_selects_classes(root):
    rows = [("red/0.png", "a caption", "red"), ("blue/0.png", "another", "blue")]
    table = tiny.write_table(root / "t.csv", rows, ["image", "caption", "label"])
    assert read_rows(table)[0] == ("red/0.png", "a caption")
    assert read_rows(table, csv_label_key="label")[0] == ("red/0.png", "a photo of a red.")


def test_unquoted_tsv_preserves_quotes(root):
    rows = [("red/0.png", '"open'), ("red/1.png", '"Up" poster'), ("blue/0.png", 'a 7" disc')]
    (root / "t.tsv").write_text("\n".join(map("\t".join, [("filepath", "title"), *rows])))
    assert read_rows(root / "t.tsv") == rows


def test_image_paths_resolve_from_table_or_working_directory(root, tmp_path, monkeypatch):
    absolute = [(root / path, caption) for path, caption in ROWS]
    assert read_rows(tiny.write_table(tmp_path / "absolute.csv", absolute)) == ROWS
    windows = [(".\\" + path.replace("/", "\\"), caption) for path, caption in ROWS]
    assert read_rows(tiny.write_table(root / "windows.csv", windows)) == ROWS
    (tmp_path / "tables").mkdir()
    detached = tiny.write_table(tmp_path / "tables/detached.csv", ROWS)
    with pytest.raises(InputError, match="not in the table's directory or the working directory"):
        read_rows(detached)
    monkeypatch.chdir(root)
    assert read_rows(detached) == ROWS


def test_empty_caption_is_skipped_and_blank_row_is_ignored(root, caplog):
    skips = SkipLog(0.05)
    table = tiny.write_table(root / "t.csv", [("grey/0.png", " "), (), ("", ""), *ROWS])
    assert read_rows(table, skips) == ROWS
    assert "no caption" in caplog.text
    assert len(skips.reasons) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no column is named"),
        (b"filepath,title\n", "0 images"),
        (b"filepath,title,caption\n", "several columns.*--csv-caption-key"),
        (b"filepath,label\nred/0.png,SeaLake\nred/1.png,sea_lake", "have the same caption"),
        (b"filepath,title\nred/0.png,a\nx.png,b\ny.png,c", "2 of 3 samples are unusable"),
        (b"filepath,title\nred/0.png,a\nred/1.png,a", r"1 distinct caption\."),
        (b"filepath,title\nred/0.png,caf\xe9\n", "UTF-8"),
        (b"filepath,title\nred/0.png,a, b\n", "line 2.*quote cells"),
        (b'filepath,title\nred/0.png,"a\nred/1.png,"b\n', "line 2.*unclosed quote"),
        (b"\x89PNG\r\n\x1a\n\x00", "UTF-8"),
    ],
)
def test_invalid_table_error_names_cause(root, content, message):
    (root / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"--train-data.*{message}"):
        read_rows(root / "t.csv")


def test_class_directories_use_all_prompts_and_ignore_non_images(root):
    (root / "red/deep").mkdir()
    shutil.copy(root / "red/0.png", root / "red/deep/UPPER.PNG")
    shutil.copytree(root / "red", root / ".ipynb_checkpoints")
    for name in ("red/._0.png", "red/notes.txt", ".DS_Store"):
        (root / name).touch()
    rows = read_rows(root, prompt=("a {}", "{} {x}"))
    assert len(rows) == 9
    assert ("deep/UPPER.PNG", "a red", "red {x}") in rows


def test_undecodable_file_name_is_rejected(root):
    (root / "red/caf\udce9.png").touch()
    with pytest.raises(InputError, match="Rename it"):
        read_rows(root)


def test_wrapper_directory_is_rejected(tmp_path):
    tiny.write_class_directories(tmp_path / "wrapper", images_per_class=1)
    with pytest.raises(InputError, match=r"Pass .*wrapper\.$"):
        read_rows(tmp_path)


def test_class_named_train_is_not_a_split(tmp_path):
    tiny.write_class_directories(tmp_path, images_per_class=1)
    (tmp_path / "red").rename(tmp_path / "train")
    assert len(read_rows(tmp_path)) == 4


def test_unsupported_image_format_is_reported(train_model, tmp_path, monkeypatch):
    monkeypatch.setattr("clipld.data.images._HAS_HEIF", False)
    data = tiny.write_class_directories(tmp_path / "data", images_per_class=12)
    for image in list(data.glob("red/*")):
        image.rename(image.with_suffix(".HEIC")).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match="for HEIC, run: pip install pillow-heif"):
        train_model(train_data=data, max_steps=12)


def test_numeric_classes_and_split_column_log_warnings(
    train_model, class_directory, tmp_path, caplog
):
    rows = [
        (image, n % 2, "fold 1") for n, image in enumerate(sorted(class_directory.glob("*/*.png")))
    ]
    table = tiny.write_table(tmp_path / "t.csv", rows, ("image", "label", "Split"))
    train_model(train_data=table, dry_run=True)
    assert "values such as 'fold 1'" in caplog.text
    assert "The classes are numbers" in caplog.text
