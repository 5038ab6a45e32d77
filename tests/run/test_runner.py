"""Complete training runs on tiny models."""

import json
import math
import shutil

import open_clip
import pytest
import tiny
import torch
from PIL import Image
from tiny import load_initial_weights, read_events, read_summary

import clipld
from clipld.cli.main import run_command


@torch.no_grad()
def compute_accuracy_with_open_clip(directory, data):
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{directory}")
    tokens = open_clip.get_tokenizer(f"local-dir:{directory}")(
        [f"a photo of a {color}." for color in tiny.COLORS]
    )
    files = sorted(data.glob("*/*.png"))
    images, texts, *_ = model.eval()(
        torch.stack([preprocess(Image.open(file)) for file in files]), tokens
    )
    predictions = [list(tiny.COLORS)[index] for index in (images @ texts.T).argmax(dim=1)]
    return (
        100
        * sum(
            prediction == file.parent.name
            for prediction, file in zip(predictions, files, strict=True)
        )
        / len(files)
    )


def test_run_improves_model_and_open_clip_loads_it(train_model, val_directory, capsys):
    result = train_model(val_data=val_directory, max_steps=40, lr=3e-3, name="[bold]run")
    assert result.before["score"] < 60 < 90 < result.after["score"]
    assert (
        compute_accuracy_with_open_clip(result.model_path, val_directory) == result.after["score"]
    )
    expected = {"status": "completed", "steps": 40, "skipped_steps": 0, "skipped_samples": 0}
    expected |= {"rollbacks": 0, "before": result.before, "after": result.after}
    assert read_summary(result.folder).items() >= expected.items()
    assert [event["step"] for event in read_events(result, "step")] == list(range(1, 41))
    validation_steps = [event["step"] for event in read_events(result, "eval")]
    assert (validation_steps[0], validation_steps[-1]) == (0, 40)
    assert len(validation_steps) > 2

    stdout = capsys.readouterr().out
    for part in ("block.2", "80 images in 4 classes", "samples/s", "before", "[bold]run"):
        assert part in stdout
    assert "\x1b" not in stdout
    namespace = {}
    exec("\n".join(line.strip() for line in stdout.splitlines()[-3:]), namespace)
    assert tiny.are_weights_equal(
        namespace["model"].state_dict(), tiny.read_weights(result.model_path)
    )


@pytest.mark.parametrize("data", ["caption_table", "class_directory"])
def test_evaluate_reproduces_score_on_validation_split(train_model, data, request, capsys):
    result = train_model(train_data=request.getfixturevalue(data), val_fraction=0.4, max_steps=10)
    capsys.readouterr()
    flags = ["--model", result.model_path, "--val-data", result.folder / "held_out.csv", "--json"]
    assert run_command("evaluate", list(map(str, flags))) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(result.after)


def test_initial_weights_are_selected_if_they_score_highest(
    train_model, val_directory, tmp_path, capsys
):
    trained = train_model(val_data=val_directory, max_steps=40, lr=3e-3)
    mislabelled = tmp_path / "mislabelled"
    for name, wrong_name in zip(tiny.COLORS, reversed(tiny.COLORS), strict=True):
        shutil.copytree(val_directory / name, mislabelled / wrong_name)
    flags = {"model": trained.model_path, "train_data": mislabelled, "val_data": val_directory}
    flags |= {"max_steps": 40, "lr": 1e-2, "eval_every_n_steps": 40}

    best = train_model(**flags)
    assert "did not improve on the initial model" in capsys.readouterr().out
    assert best.after == best.before
    assert tiny.are_weights_equal(
        tiny.read_weights(best.model_path), tiny.read_weights(trained.model_path)
    )
    last = train_model(**flags, select="last")
    assert last.after["score"] < last.before["score"]
    assert tiny.are_weights_equal(
        tiny.read_weights(last.model_path), tiny.read_weights(best.folder / "last")
    )

    # Eight images are too few to rank models, but enough to detect this score drop.
    small_set_result = train_model(
        **flags | {"val_data": tiny.write_class_directories(tmp_path / "few", images_per_class=2)}
    )
    assert (
        small_set_result.selected_step,
        small_set_result.last["score"] < small_set_result.before["score"] - 36,
    ) == (0, True)


def test_config_yaml_reproduces_run_from_any_directory(
    train_model, caption_table, tmp_path, monkeypatch
):
    monkeypatch.chdir(caption_table.parent)
    first = train_model(
        train_data=caption_table.name, name="first", text_ld=0.5, seed=3, max_steps=None, epochs=1
    )
    assert tiny.read_config(first)["max_steps"] == first.steps == 18
    monkeypatch.chdir(tmp_path)
    repeated = clipld.finetune(config=first.folder / "config.yaml")
    assert repeated.folder != first.folder
    assert tiny.are_weights_equal(
        tiny.read_weights(repeated.model_path), tiny.read_weights(first.model_path)
    )


@pytest.mark.parametrize(
    ("flags", "expect_equal"),
    [
        ({"workers": 2}, True),
        ({"eval_every_n_steps": 1}, True),
        ({"seed": 1}, False),
        ({"no_augment": True}, False),
        ({"lr_scheduler": "const"}, False),
        ({"grad_clip_norm": 0.1}, False),
        ({"aug_cfg": "scale=(0.2,0.5)"}, False),
        ({"force_patch_dropout": 0}, False),
        ({"siglip": True}, False),
        ({"beta2": 0.5}, False),
        ({"opt": "timm/lamb"}, False),
    ],
)
def test_flag_changes_weights_only_if_expected(train_model, tmp_path, flags, expect_equal):
    model = tiny.write_model(tmp_path / "model", vision={"patch_dropout": 0.5})
    baseline, changed = train_model(model=model), train_model(model=model, **flags)
    assert (
        tiny.are_weights_equal(
            tiny.read_weights(baseline.model_path), tiny.read_weights(changed.model_path)
        )
        == expect_equal
    )


def test_fast_path_gives_equal_update(train_model, caption_table, model_name):
    flags = {"train_data": caption_table, "opt": "timm/sgd", "lr": 0.1, "val_fraction": 0}
    fast = tiny.read_weights(train_model(**flags).model_path)
    stock = tiny.read_weights(train_model(**flags, no_fast_path=True).model_path)
    for name, initial in load_initial_weights(model_name).items():
        assert (fast[name] - stock[name]).norm() < 1e-3 * (stock[name] - initial).norm(), name


def test_each_tower_uses_its_own_lr(train_model, model_name):
    trained = tiny.read_weights(train_model(text_lr=0, val_fraction=0).model_path)
    initial = load_initial_weights(model_name)
    changed_names = {name for name in initial if not torch.equal(initial[name], trained[name])}
    assert changed_names == {
        name for name in initial if name.startswith(("visual.", "logit_scale"))
    }


@pytest.mark.parametrize("precision", ["amp_bf16", "amp"])
def test_mixed_precision_trains_fp32_weights(train_model, val_directory, precision):
    result = train_model(precision=precision, val_data=val_directory, max_steps=40, lr=3e-3)
    assert result.after["score"] > 90
    assert {tensor.dtype for tensor in tiny.read_weights(result.model_path).values()} == {
        torch.float32
    }


def test_validation_skip_limit_is_relative_to_full_dataset(train_model, tmp_path):
    data = tiny.write_class_directories(tmp_path / "val", images_per_class=70)
    for image in sorted(data.glob("blue/*"))[:12]:
        image.write_bytes(b"")
    assert train_model(val_data=data).skipped_samples == 12


def test_pretrained_logit_scale_above_100_is_not_clamped(train_model, tmp_path):
    model = tiny.write_model(tmp_path / "m", init_logit_scale=math.log(117), init_logit_bias=-10)
    trained = tiny.read_weights(train_model(model=model, lr=1e-9, val_fraction=0).model_path)
    assert trained["logit_scale"].exp().item() == pytest.approx(117)


def test_dataset_smaller_than_batch_trains(train_model, tmp_path):
    result = train_model(
        train_data=tiny.write_class_directories(tmp_path / "few", images_per_class=1), batch_size=64
    )
    assert result.steps == 4
    assert "before" not in read_summary(result.folder)


def test_corrupt_images_are_skipped_up_to_limit(train_model, class_directory, tmp_path, caplog):
    data = shutil.copytree(class_directory, tmp_path / "data")
    for image in ("red/0.png", "blue/1.png"):
        (data / image).write_bytes(b"")
    result = train_model(train_data=data, val_data=data, max_steps=25)
    assert caplog.text.count("Skipping") == 2
    assert result.skipped_samples == len(read_events(result, "skipped_sample")) == 2

    for image in data.glob("green/*"):
        image.write_bytes(b"")
    with pytest.raises(clipld.InputError, match="unusable"):
        train_model(train_data=data, val_fraction=0, max_steps=25)


def test_dry_run_prints_plan_and_writes_nothing(train_model, tmp_path, capsys):
    assert train_model(dry_run=True, visual_lr=0.5, visual_ld=0.5) is None
    assert "3.12e-02" in capsys.readouterr().out
    assert not (tmp_path / "logs").exists()


def test_captions_with_equal_tokens_are_merged_in_metrics(
    train_model, class_directory, tmp_path, capsys
):
    run_directory = train_model().folder
    rows = [
        (class_directory / image, caption)
        for image, caption in tiny.make_caption_rows(class_directory)[::2]
    ]
    mixed_case_rows = [
        (image, text.upper() if n % 2 else text) for n, (image, text) in enumerate(rows)
    ]
    scores = []
    for table_rows in (rows, mixed_case_rows):
        capsys.readouterr()
        table = tiny.write_table(tmp_path / "val.csv", table_rows)
        assert (
            run_command(
                "evaluate", tiny.format_flags(model=run_directory, val_data=table, json=True)
            )
            == 0
        )
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0] == scores[1]
    assert scores[0]["image_to_text_R@1"] > 0


@pytest.mark.parametrize(
    ("epochs", "expected"),
    [(1, "10 steps at batch size 8 (1 epoch)"), (2, "20 steps at batch size 8 (2 epochs)")],
)
def test_plan_pluralizes_epoch_count(train_model, capsys, epochs, expected):
    train_model(dry_run=True, max_steps=None, epochs=epochs, val_fraction=0)
    assert expected in capsys.readouterr().out
