"""A reused config.yaml derives its values again when their inputs change."""

import pytest
import tiny
import yaml

import clipld
from clipld.cli.main import run_command
from clipld.config import defaults
from clipld.config.parsing import build_config
from clipld.config.schema import TrainConfig
from clipld.run.plan import plan_run
from clipld.runtime.device import select_hardware
from clipld.runtime.distributed import Ranks


def resolve_options(**flags):
    config = build_config(TrainConfig, flags)
    resolved = plan_run(config, select_hardware("cpu", "fp32"), Ranks()).config
    sections = (section for name, section in vars(resolved).items() if name != "provenance")
    return {name: value for section in sections for name, value in vars(section).items()}


@pytest.fixture
def small_run(model_name, class_directory, tmp_path):
    """Return the flags and the config.yaml of a run on 6 rows, with derived values."""
    rows = [(str(class_directory / f"{c}/{n}.png"), c) for c in ("red", "blue") for n in range(3)]
    flags = {"model": model_name, "train_data": tiny.write_table(tmp_path / "small.csv", rows)}
    flags |= {"logs": tmp_path / "logs", "batch_size": 16, "precision": "fp32", "wd": 0.05}
    return flags, clipld.finetune(**flags).folder / "config.yaml"


@pytest.mark.parametrize(
    "change",
    [{}, {"lora_rank": 2}, {"quick": True}, {"max_steps": 300}, {"epochs": 3}, {"batch_size": 4}],
)
@pytest.mark.parametrize("uses_other_data", [False, True])
def test_reused_file_equals_its_flags(small_run, caption_table, change, uses_other_data):
    flags, file = small_run
    change = change | {"train_data": caption_table} if uses_other_data else change
    assert resolve_options(config=file, **change) == resolve_options(**flags | change)


def test_values_follow_data_that_changed_in_place(small_run, class_directory):
    flags, file = small_run
    rows = [
        (class_directory / image, text) for image, text in tiny.make_caption_rows(class_directory)
    ]
    tiny.write_table(flags["train_data"], rows)
    options = resolve_options(config=file)
    assert (options["batch_size"], options["max_steps"]) == (16, 90)


def test_edited_value_counts_as_given(small_run):
    file = small_run[1]
    file.write_text(
        yaml.safe_dump(yaml.safe_load(file.read_text()) | {"max_steps": 500, "lr": 3e-4})
    )
    options = resolve_options(config=file, lora_rank=2)
    assert (options["max_steps"], options["warmup"], options["lr"]) == (500, 50, 3e-4)


def test_file_alone_keeps_its_values_under_other_rules(small_run, monkeypatch):
    flags, file = small_run
    expected = resolve_options(**flags)
    monkeypatch.setattr(defaults, "BASE_LR", 1.0)
    assert resolve_options(config=file) == expected != resolve_options(**flags)


def test_tuned_rates_keep_their_ratio_to_derived_lr(default_flags, val_directory, tmp_path):
    flags = default_flags | {"lr": None, "val_data": val_directory, "name": "sweep", "budget": 1}
    assert run_command("sweep", tiny.format_flags(**flags)) == 0
    file = tmp_path / "logs/sweep/best.yaml"
    tuned, repeated = yaml.safe_load(file.read_text()), resolve_options(config=file)
    for name in ("visual_lr", "text_layer_decay", "eval_every_n_steps"):
        assert repeated[name] == tuned[name]
    with_lora = resolve_options(config=file, lora_rank=2, text_lr=1e-7)
    assert with_lora["visual_lr"] == pytest.approx(30 * tuned["visual_lr"])
    assert with_lora["text_lr"] == 1e-7


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 1e-5 --lr 1e-4",
        "--visual-ld 0.5 --image-layer-decay 0.6",
        "--lock-image --no-lock-image",
        "--force-image-size 32 --force-image-size 48",
        "--config a.yaml --config b.yaml",
    ],
)
def test_flag_repeated_with_another_value_is_rejected(flags, capsys):
    assert run_command("train", flags.split()) == 2
    assert "is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["lr: 1\nwd: 0\nlr: 2", "text-lr: 1\ntext_lr: 2", "augment: no\nno_augment: no"]
)
def test_yaml_key_repeated_with_another_value_is_rejected(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(clipld.InputError, match=r"run\.yaml: .* is given twice"):
        build_config(TrainConfig, {"config": tmp_path / "run.yaml"})
