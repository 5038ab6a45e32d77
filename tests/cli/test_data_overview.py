"""The plan shows how the data was understood, and data errors precede the import of torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import clipld
from clipld.cli.parser import parse_arguments
from clipld.data.precheck import precheck_sources


@pytest.fixture
def table(class_directory, tmp_path):
    images = sorted(class_directory.glob("*/*.png"))[:9]
    rows = [(image, f"IMG_{n}", f"tile {n}\x1b[2J of noise") for n, image in enumerate(images)]
    rows[-1] = (images[-1], "IMG_8", "from https://me:secret@example.org/?token=secret")
    rows += [("", "", ""), (images[0], "IMG_9", ""), (images[0], "a", "b", "c")]
    return tiny.write_table(tmp_path / "t.csv", rows, ("image", "title", "description"))


def test_plan_shows_layout_examples_and_omissions(train_model, table, capsys):
    train_model(train_data=table, val_fraction=0, dry_run=True)
    output = capsys.readouterr().out
    assert "t.csv: CSV; images from 'image', captions from 'description'" in output
    for text in (r"0.png  'tile 0\x1b[2J of noise'", "'tile 4", "'from https://REDACTED@"):
        assert text in output
    for text in ("1 blank rows", "1 skipped: no caption", "1 skipped: 4 cells instead of 3"):
        assert text in output
    assert "secret" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --train-data t.csv --csv-caption-key words", "no column is named words"),
        ("sweep --train-data t.csv --val-data missing.csv", "No such file"),
        ("evaluate --val-data t.csv --csv-img-key title", "such as 'IMG_0'"),
    ],
)
def test_data_error_precedes_import_of_torch(table, arguments, message):
    command = [sys.executable, "-X", "importtime", "-m", "clipld", *arguments.split(), "--model=x"]
    environment = os.environ | {"PYTHONPATH": str(Path(clipld.__file__).parents[1])}
    process = subprocess.run(
        command, cwd=table.parent, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 2
    assert message in process.stderr
    assert "torch" not in process.stderr.replace(str(table.parent), "")


def test_precheck_accepts_table_whose_first_images_are_missing(class_directory, tmp_path):
    rows = [(f"{n}.png", "a") for n in range(1000)] + [(class_directory / "red/0.png", "b")] * 99
    table = tiny.write_table(tmp_path / "t.csv", rows)
    flags = ["--train-data", str(table), "--max-skipped-fraction", "0.999"]
    precheck_sources(parse_arguments("train", flags))


@pytest.mark.parametrize(
    "flags",
    ["--train-data pipe:false", "--train-data memory://none.csv", "--train-data none --resume run"],
)
def test_precheck_ignores_remote_sources_and_resumed_runs(flags):
    precheck_sources(parse_arguments("train", flags.split()))
