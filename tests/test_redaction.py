"""Secrets and local paths stay out of the outputs, and user text stays text."""

import csv
import io
import shlex
import signal
import sys

import pytest
import tiny
import yaml
from markdown_it import MarkdownIt

import clipld
from clipld.cli.main import run_command
from clipld.config.schema import ModelConfig, SourceConfig
from clipld.data.readers.shards import ShardList
from clipld.data.skipped import BadSample, SkipLog
from clipld.data.sources import read_dataset
from clipld.redaction import redact_source, redact_text
from clipld.reporting.model_card import write_model_card
from clipld.reporting.paths import Anonymizer
from clipld.run.results import write_report
from clipld.training.step import TrainStep

SECRET = "hunter2"


@pytest.mark.parametrize(
    "source",
    [
        "https://host/{0..9}.tar?sig=hunter2&path=a/b c hunter2",
        "https://me:hunter2@host:8000/0.tar?user=a@b&sig=hunter2",
        "https://me:hunter2/@hunter2@host/0.tar",
        "sftp://me:hunter2@host/0.tar",
        "/local.tar::s3://hunter2@bucket/0.tar::http://[fe80::1]/0.tar?hunter2",
        "pipe: curl -H 'Authorization: Bearer hunter2' \"host\"::hunter2",
    ],
)
def test_source_is_redacted_alone_and_in_messages(source):
    assert SECRET not in (redacted := redact_source(source))
    assert redact_text(f"{redacted}: a cause.") == f"{redacted}: a cause."
    for message in ("--train-data {}: a cause.", "not {!r}. A remedy."):
        assert SECRET not in str(clipld.InputError(message.format(source.replace(" c ", ""))))


@pytest.mark.parametrize(
    "text",
    [
        "/data/what?.png",
        "hf://a/b@main/0.tar",
        "Broken pipe: x",
        "sftp://me@host/0.tar",
        "abfs://container@account/0.tar",
    ],
)
def test_other_text_is_unchanged(text):
    assert redact_text(text) == redact_source(text) == text


@pytest.mark.parametrize("template", ["http://me:{}@HOST/0.tar?sig={}", "pipe:T={} cat FILE # {}"])
def test_run_stores_no_secret_and_resumes_with_new_one(
    default_flags, class_directory, server, tmp_path, monkeypatch, capfd, template
):
    members = [("unpaired.txt", "a caption"), ("invalid.png", "?"), ("invalid.txt", "a caption")]
    for n, image in enumerate(sorted(class_directory.glob("*/*.png"))):
        members += [(f"{n}.png", image.read_bytes()), (f"{n}.txt", f"tile {n}")]
    shard = tiny.write_tar(server.directory / "0.tar", members)
    template = template.replace("HOST", server.url[7:]).replace("FILE", str(shard))
    sources = [template.replace("{}", SECRET + suffix) for suffix in "ab"]
    run_directory, run_step = tmp_path / "logs/it's a run", TrainStep.run_step

    def signal_and_step(self, batch):
        if batch.step == 10:
            signal.raise_signal(signal.SIGTERM)
        return run_step(self, batch)

    monkeypatch.setattr(TrainStep, "run_step", signal_and_step)
    flags = default_flags | {"train_data": sources[0], "name": run_directory.name, "max_steps": 20}
    assert run_command("train", tiny.format_flags(**flags)) == 143
    output = "".join(capfd.readouterr())
    assert shlex.split(output.split("add: ")[1].splitlines()[0]) == ["--resume", str(run_directory)]
    resume = {"config": run_directory / "config.yaml", "resume": run_directory}
    with pytest.raises(clipld.InputError, match="Give --train-data again"):
        clipld.finetune(**resume)
    monkeypatch.setattr("clipld.run.results.write_report", write_report)
    result = clipld.finetune(**resume, train_data=sources[1])
    assert result.skipped_samples == len(tiny.read_events(result, "skipped_sample")) == 2
    assert SECRET not in output + "".join(capfd.readouterr())
    assert not [f for f, data in tiny.read_files(run_directory).items() if SECRET.encode() in data]
    for name in ("report.html", "model/README.md"):
        assert str(tmp_path.parent) not in (run_directory / name).read_text()


@pytest.mark.parametrize("shard", ["https://host/0.tar?sig={}/x", "pipe:get -t {} host/0.tar -"])
def test_skipped_names_of_older_checkpoint_are_redacted_and_counted_once(shard):
    skips, old = SkipLog(0.5), shard.format(SECRET)
    skips.load_state_dict({"seen": [[f"{old}/5.png", "invalid"], [f"the rest of {old}", "cut"]]})
    (name,) = ShardList([shard.format("new")], SourceConfig()).names
    samples = [BadSample(f"{name}/5.png", "invalid"), BadSample(f"the rest of {name}", "cut", 9)]
    skips.record_failures(samples, 10, 100, 100)
    (restored := SkipLog(0.5)).load_state_dict(skips.state_dict())
    assert restored.sample_count == 10
    assert SECRET not in str(skips.state_dict())


def test_shards_that_differ_only_in_secrets_have_distinct_names():
    shards = ["https://host/get?id=1", "https://host/get?id=2", "pipe:get 1", "pipe:get 2"]
    assert len(set(ShardList(shards, SourceConfig()).names)) == 4


def test_stderr_of_command_is_redacted(default_flags, capfd):
    flags = default_flags | {"train_data": f"pipe:cat /missing/{SECRET}"}
    assert run_command("train", tiny.format_flags(**flags)) == 2
    assert SECRET not in (error := capfd.readouterr().err)
    assert "No such file" in error


@pytest.mark.parametrize("key", ["train_data", "val-data", "retain_data", "imagenet_val"])
def test_command_in_config_file_is_not_run(default_flags, tmp_path, key):
    (file := tmp_path / "config.yaml").write_text(f"{key}: a.tar::pipe:touch {tmp_path}/marker")
    flags = {name: value for name, value in default_flags.items() if name != key}
    with pytest.raises(clipld.InputError, match="again on the command line"):
        clipld.finetune(**flags, config=file, dry_run=True)
    assert not (tmp_path / "marker").exists()


def test_wandb_receives_no_secret(train_model, monkeypatch):
    wandb, calls = pytest.importorskip("wandb"), []

    def record_init(**keywords):
        calls.append(f"{sys.argv} {keywords}")
        raise wandb.Error("offline")

    monkeypatch.setattr(wandb, "init", record_init)
    monkeypatch.setattr(sys, "argv", ["clipld", f"--train-data=pipe:get {SECRET}"])
    with pytest.raises(clipld.InputError, match="offline"):
        train_model(report_to="wandb", wandb_notes=f"from https://host/0.tar?{SECRET}")
    assert SECRET not in calls[0]


def test_held_out_cells_are_not_formulas_and_read_back_unchanged(
    train_model, class_directory, tmp_path
):
    texts = ["=1+1", "@SUM(1,2)", "-2+3", "+x", "'=1+1", "''@x", "'quoted'", "plain"]
    images = sorted(class_directory.glob("*/*.png"))[:16]
    rows = [(image, text) for image in images for text in texts]
    table = tiny.write_table(tmp_path / "table.csv", rows)
    held_out = train_model(train_data=table, val_fraction=0.2, max_steps=1).folder / "held_out.csv"
    cells = [cell for row in csv.reader(io.StringIO(held_out.read_text())) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    for file in (table, held_out):
        index = read_dataset(str(file), "--val-data", SourceConfig(), SkipLog(0))
        assert list(map(index.get_text, range(len(index.texts)))) == texts


def test_user_text_stays_in_code_of_card(tmp_path):
    settings = {"prompt": ["a {}\n```\n# Title\n````\n<img src=x>", "in /home/me/{}"]}
    write_model_card(
        file := tmp_path / "README.md",
        model_config=ModelConfig(model="ViT-B-32", pretrained="a`<img src=x>`.pt"),
        data_description="",
        weights_description="",
        scores={},
        test_scores=None,
        notes=[],
        settings=settings,
    )
    blocks = [t.content for t in MarkdownIt().parse(file.read_text()) if t.info == "yaml"]
    assert yaml.safe_load(*blocks)["prompt"] == [settings["prompt"][0], "in {}"]
    assert "<img" not in MarkdownIt().render(file.read_text())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/mnt/Jo Doe/my data", "my data"),
        ("/data::/mnt/b.tar", "data::b.tar"),
        ("/mnt/Jo Doe/my data/red/1.png is empty", "1.png is empty"),
        ("No such file: '/srv/a b/c.png'", "No such file: 'c.png'"),
        (r"local-dir:C:\Users\jo\model", "model"),
        ("hf-hub:timm/vit and https://host/a/0.tar", "hf-hub:timm/vit and https://host/a/0.tar"),
    ],
)
def test_absolute_paths_are_removed(text, expected):
    assert Anonymizer(["/mnt/Jo Doe/my data", "/data"]).anonymize_value([text]) == [expected]
