"""Using a run's outputs: further training, test rows, and resumed sweeps."""

import json

import pytest
import tiny
import torch

import clipld
from clipld.cli.main import run_command
from clipld.redaction import redact_source, redact_text


def write_split_table(file, class_directory, names):
    """Assign image n of each class to the split `names[n % len(names)]`."""
    images = sorted(class_directory.glob("*/*.png"))
    rows = [(image, image.parent.name, names[int(image.stem) % len(names)]) for image in images]
    return tiny.write_table(file, rows, ("filepath", "label", "split"))


def test_continued_run_starts_from_uncalibrated_scale(train_model, model_name, val_directory):
    first = train_model(val_data=val_directory, lr=1e-9)
    initial = tiny.load_initial_weights(model_name)["logit_scale"]
    assert abs(tiny.read_weights(first.model_path)["logit_scale"] - initial) > 0.1
    second = train_model(model=first.model_path, lr=1e-9, select="last")
    torch.testing.assert_close(tiny.read_weights(second.model_path)["logit_scale"], initial)


def test_test_rows_that_select_the_model_are_not_a_test_set(train_model, class_directory, tmp_path):
    table = write_split_table(tmp_path / "t.csv", class_directory, ["train", "test"])
    result = train_model(train_data=table, val_data=table)
    assert result.after and result.test is None


def test_test_overlap_includes_validation_images(train_model, class_directory, tmp_path):
    table = write_split_table(tmp_path / "t.csv", class_directory, ["train", "val", "test"])
    with table.open("a") as stream:
        stream.write(f"{class_directory / 'red/1.png'},red,test\n")
    assert train_model(train_data=table).test_overlap == 1


def test_evaluate_scores_chosen_split(train_model, class_directory, tmp_path, capsys):
    table = write_split_table(tmp_path / "t.csv", class_directory, ["train", "val", "test"])
    result = train_model(train_data=table)
    for split, expected, image_count in (
        ("validation", result.after, 28),
        ("test", result.test, 24),
    ):
        capsys.readouterr()
        flags = tiny.format_flags(model=result.folder, val_data=table, split=split, json=True)
        assert run_command("evaluate", flags) == 0
        output = capsys.readouterr()
        assert json.loads(output.out) == expected
        assert f"{image_count} images" in output.err


def test_resumed_sweep_keeps_budget_and_reports_test_score(
    default_flags, class_directory, tmp_path, capsys
):
    table = write_split_table(tmp_path / "t.csv", class_directory, ["train", "val", "val", "test"])
    flags = default_flags | {"train_data": table, "name": "sweep", "budget": 1}
    assert run_command("sweep", tiny.format_flags(**flags)) == 0
    directory = tmp_path / "logs/sweep"
    assert run_command("sweep", ["--resume", str(directory)]) == 0
    assert len(json.loads((directory / "sweep.json").read_text())["trials"]) == 1
    assert "score on the test rows" in capsys.readouterr().out
    assert "score on the test rows" in (directory / "report.html").read_text()


def test_value_reduced_to_its_default_is_restored(train_model, class_directory, tmp_path):
    rows = [(class_directory / f"{c}/{n}.png", c) for c in ("red", "blue") for n in range(3)]
    small = train_model(train_data=tiny.write_table(tmp_path / "t.csv", rows), accum_freq=2)
    reused = clipld.finetune(config=small.folder / "config.yaml", train_data=class_directory)
    assert [tiny.read_config(run)["accum_freq"] for run in (small, reused)] == [1, 2]


def test_corrupt_summary_is_named(train_model):
    directory = train_model().folder
    (directory / "summary.json").write_text("")
    with pytest.raises(clipld.InputError, match=r"Corrupt .*summary\.json"):
        clipld.finetune(resume=directory)


def test_redaction_distinguishes_passwords_ports_and_paths():
    assert redact_source("https://u:12-ab/x@h.test/a.tar") == "https://REDACTED@h.test/a.tar"
    assert redact_source("https://h.test:80/a@2.tar") == "https://h.test:80/a@2.tar"
    assert redact_text("/data/pipe: No such file") == "/data/pipe: No such file"
