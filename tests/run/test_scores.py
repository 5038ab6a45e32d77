"""Reported scores, and the classes, prompts and logit scale that a saved model needs for them."""

import json
import math
import shutil

import numpy as np
import open_clip
import pytest
import tiny
import torch
from PIL import Image
from safetensors import safe_open

from clipld.cli.main import run_command
from clipld.config.schema import ModelConfig
from clipld.data import transforms
from clipld.evaluation.validator import Validator
from clipld.model.labels import read_model_labels
from clipld.model.saving import WEIGHTS_FILE, read_training_weights
from clipld.runtime import device
from clipld.training.step import TrainStep

PROMPTS = ["{} noise", "{} tile 1"]


@pytest.fixture
def evaluate_model(capsys):
    """Return the metrics of `evaluate --json`, and its stderr."""

    def run_evaluation(model, val_data, **flags):
        capsys.readouterr()
        argv = tiny.format_flags(model=model, val_data=val_data, json=True, **flags)
        assert run_command("evaluate", argv) == 0
        stdout, stderr = capsys.readouterr()
        return json.loads(stdout), stderr

    return run_evaluation


def compute_similarities(model, root):
    """Return open_clip's similarities of the images in `root` to the classes, and the labels."""
    clip, _, preprocess = open_clip.create_model_and_transforms(model)
    tokens = open_clip.get_tokenizer(model)([f"a photo of a {name}." for name in tiny.COLORS])
    files = sorted(root.glob("*/*"))
    with torch.no_grad():
        images, texts, _ = clip.eval()(
            torch.stack([preprocess(Image.open(f)) for f in files]), tokens
        )
    return images @ texts.T, torch.tensor([list(tiny.COLORS).index(f.parent.name) for f in files])


def compute_accuracy(model, root):
    similarities, labels = compute_similarities(model, root)
    return pytest.approx(100 * (similarities.argmax(1) == labels).double().mean().item())


def read_logit_scale(result):
    return tiny.read_weights(result.model_path)["logit_scale"].exp().item()


def test_recorded_prompts_and_classes_are_used_unless_others_are_given(
    train_model, evaluate_model, val_directory, tmp_path
):
    result = train_model(prompt=PROMPTS, val_data=val_directory)
    assert run_command("export", [str(result.folder), "--out", str(tmp_path / "export")]) == 0
    for model in (result.folder, tmp_path / "export"):
        metrics, stderr = evaluate_model(model, val_directory)
        assert metrics == result.after
        assert "'blue noise'" in stderr
        continued = train_model(model=model, val_data=val_directory, max_steps=1)
        assert (continued.before, tiny.read_config(continued)["prompt"]) == (result.after, PROMPTS)
    _, stderr = evaluate_model(result.folder, val_directory, prompt="a photo of a {}.")
    assert "'a photo of a blue.'" in stderr

    weights_file = shutil.copy(result.model_path / WEIGHTS_FILE, tmp_path)
    labels = read_model_labels(ModelConfig("ViT-B-32", str(weights_file)))
    assert labels == (tuple(sorted(tiny.COLORS)), tuple(PROMPTS), None)
    with safe_open(weights_file, "pt") as file:
        config_text = (result.model_path / "open_clip_config.json").read_text()
        assert file.metadata()["open_clip_config"] == config_text


def test_subset_of_classes_is_scored_against_all_model_classes(
    train_model, evaluate_model, val_directory, tmp_path
):
    for name in tiny.COLORS:
        shutil.copytree(val_directory / name, tmp_path / name / name.upper())
    shutil.copytree(val_directory / "red", tmp_path / "one/red")
    result = train_model(val_data=tmp_path / "one", select="last")
    assert result.after["score"] == compute_accuracy(
        f"local-dir:{result.model_path}", tmp_path / "one"
    )
    outputs = [evaluate_model(result.folder, tmp_path / name) for name in tiny.COLORS]
    expected = evaluate_model(result.folder, val_directory)[0]["score"]
    assert np.mean([metrics["score"] for metrics, _ in outputs]) == pytest.approx(expected)
    assert all("scored against 4 classes" in stderr for _, stderr in outputs)

    for name, other_name in (("red", "cat"), ("blue", "dog")):
        shutil.copytree(val_directory / name, tmp_path / "unrelated" / other_name)
    assert "scored against" not in evaluate_model(result.folder, tmp_path / "unrelated")[1]


def test_captions_that_differ_beyond_context_are_ties(
    model_name, evaluate_model, val_directory, tmp_path
):
    files = sorted(val_directory.glob("*/*.png"))
    rows = [(file, "dog " * 20 + str(index)) for index, file in enumerate(files)]
    metrics, stderr = evaluate_model(model_name, tiny.write_table(tmp_path / "long.csv", rows))
    assert (metrics["image_to_text_R@10"], metrics["text_to_image_R@10"]) == (0, 25)
    assert "40 captions truncated to 16 tokens" in stderr

    rows = [(file, ["a dog", "A  Dog"][index % 2]) for index, file in enumerate(files)]
    assert (
        evaluate_model(model_name, tiny.write_table(tmp_path / "case.csv", rows))[0]["score"] == 100
    )


@pytest.mark.parametrize("approximation", ["bf16", "reduced decoding"])
def test_reported_scores_are_exact_when_selection_is_approximate(
    train_model, evaluate_model, model_name, val_directory, tmp_path, monkeypatch, approximation
):
    """The approximation is exaggerated, so that it would change the scores of 40 images."""
    decode_image, compute_result = transforms.decode_image, Validator._compute_result

    def decode_with_error(source, min_size, _):
        return Image.new("RGB", (8, 8)) if min_size else decode_image(source)

    def compute_with_error(self, batch_size):
        result = compute_result(self, batch_size)
        is_fp32 = self.encoder.hardware.precision == "fp32"
        return result if is_fp32 else result._replace(metrics={"score": -1.0})

    root, flags = shutil.copytree(val_directory, tmp_path / "val"), {"max_steps": 10}
    if approximation == "bf16":
        monkeypatch.setattr(device, "MAX_FP32_EVALUATION_COST", 0)
        monkeypatch.setattr(device, "has_native_bf16", lambda _: True)
        monkeypatch.setattr(Validator, "_compute_result", compute_with_error)
        flags = {"precision": "auto", "max_steps": 1, "lora_rank": 2}
    else:
        Image.open(root / "red/0.png").resize((256, 256)).save(root / "red/large.jpg")
        monkeypatch.setattr(transforms, "decode_image", decode_with_error)
    result = train_model(val_data=root, retain_data=root, mix=0.9, **flags)
    assert tiny.read_events(result, "eval")[-1]["score"] != result.after["score"]
    assert result.before["score"] == compute_accuracy(model_name, root)
    assert result.after["score"] == compute_accuracy(f"local-dir:{result.model_path}", root)
    assert (result.retained_before, result.retained_after) == (result.before, result.after)
    assert evaluate_model(result.folder, root)[0] == result.after


@pytest.fixture(scope="module")
def scale_100_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("scale"), init_logit_scale=math.log(100))


def test_saved_logit_scale_is_best_calibrated(
    train_model, scale_100_model, val_directory, tmp_path
):
    root = shutil.copytree(val_directory, tmp_path / "val")
    for index in range(5):  # mislabelled images, so that the best scale is finite
        (root / f"red/{index}.png").rename(root / f"blue/red{index}.png")
    result = train_model(model=scale_100_model, val_data=root, max_steps=20, lr=3e-3)
    similarities, labels = compute_similarities(f"local-dir:{result.model_path}", root)
    scales = torch.logspace(0, 2, 500)
    losses = torch.stack(
        [torch.nn.functional.cross_entropy(s * similarities, labels) for s in scales]
    )
    assert read_logit_scale(result) == pytest.approx(scales[losses.argmin()].item(), rel=0.02)
    assert read_logit_scale(result) < 35
    assert read_training_weights(result.model_path)["logit_scale"].exp() > 90


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"select": "last"}, 40),
        ({"val_fraction": 0}, 40),
        ({"val_fraction": 0, "mix": 0.5}, math.sqrt(40 * 100)),
        ({"siglip": True}, 100),
    ],
)
def test_uncalibrated_logit_scale_is_that_of_training(
    train_model, scale_100_model, val_directory, flags, expected
):
    val_data = None if "val_fraction" in flags else val_directory
    result = train_model(model=scale_100_model, val_data=val_data, **flags)
    assert read_logit_scale(result) == pytest.approx(expected, rel=0.01)


def test_test_rows_are_scored_once_and_overlap_is_reported(
    train_model, evaluate_model, class_directory, val_directory, tmp_path, capsys
):
    train, other = (sorted(root.glob("*/*.png")) for root in (class_directory, val_directory))
    copy = tmp_path / train[0].parent.name / "copy.jpg"
    copy.parent.mkdir()
    Image.open(train[0]).save(copy, quality=90)
    splits = {"train": train, "val": [*other[::2], copy], "test": other[1::2]}
    rows = [(file, file.parent.name, name) for name, files in splits.items() for file in files]
    header = "filepath", "label", "split"
    result = train_model(train_data=tiny.write_table(tmp_path / "all.csv", rows, header))
    stdout, summary = capsys.readouterr().out, tiny.read_summary(result.folder)
    assert "Training    80 images" in stdout
    assert (summary["test"], summary["validation_overlap"]) == (result.test, 1)
    for text in (stdout, (result.model_path / "README.md").read_text()):
        assert "a copy of 1 of its images" in text
        assert f"{result.test['score']:.2f}" in text
    assert evaluate_model(result.folder, tmp_path / "all.csv")[0] == result.after
    test_table = tiny.write_table(tmp_path / "test.csv", rows[-20:], header)
    assert evaluate_model(result.folder, test_table)[0] == result.test


def test_run_without_split_record_resumes_with_its_own_split(
    train_model, class_directory, tmp_path, monkeypatch
):
    """0.4.0 ignored split columns and copies, cropped each sample, and wrote no "split"."""
    root = shutil.copytree(class_directory, tmp_path / "data")
    for file in list(root.glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"copy{file.stem}"))
    files = sorted(root.glob("*/*.png"))
    rows = [(file, file.parent.name, ["train", "test"][i % 2]) for i, file in enumerate(files)]
    table = tiny.write_table(tmp_path / "t.csv", rows, ("filepath", "label", "split"))
    flags, run_step = {"train_data": table, "save_every_n_steps": 1}, TrainStep.run_step

    with monkeypatch.context() as patch:
        patch.setattr("clipld.run.datasets.split_by_column", lambda _: {})
        patch.setattr("clipld.run.datasets.find_moved_images", lambda *_: [])
        patch.setattr("clipld.run.loaders.to_batch_crop", lambda *_: None)
        expected = train_model(**flags)
        patch.setattr(TrainStep, "run_step", lambda s, b: run_step(s, b) if b.step < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_model(**flags, name="run")
    identity = json.loads((file := tmp_path / "logs/run/identity.json").read_text())
    del identity["split"]
    file.write_text(json.dumps(identity))
    result = train_model(**flags, resume=file.parent)
    assert tiny.are_weights_equal(*(tiny.read_weights(r.model_path) for r in (result, expected)))
    assert (result.after, result.test) == (expected.after, None)
    assert result.validation_overlap > 8
