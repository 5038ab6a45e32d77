"""open_clip's flags, trackers and conventions, and the model card for its Hub format."""

import argparse
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import open_clip
import pytest
import tiny
import torch
import transformers
import yaml
from open_clip_train import params
from PIL import Image

import clipld
from clipld.cli.main import run_command
from clipld.cli.parser import parse_arguments
from clipld.config.open_clip_flags import REMEDIES, find_remedy
from clipld.config.schema import LearningRateConfig, OptimizerConfig, SourceConfig
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset
from clipld.run.optimizer import check_optimizer, create_run_optimizer


def test_open_clip_flags_keep_their_meaning(default_flags, caption_table, val_directory, tmp_path):
    flags = tiny.format_flags(
        **default_flags | {"train_data": caption_table, "max_steps": None, "batch_size": 64}
    )
    flags += f"""--epochs 3 --save-frequency 1 --zeroshot-frequency 2 --report-to tensorboard
        --val-data={caption_table} --val-num-samples 40 --imagenet-val={val_directory} --name run
        --csv-img-key filepath --csv-caption-key title --dataset-type csv --log-every-n-steps 2
        --local-loss --gather-with-grad --lock-image --lock-image-freeze-bn-stats""".split()
    assert run_command("train", flags) == 0
    run_directory = tmp_path / "logs/run"
    assert [event["step"] for event in tiny.read_events(run_directory, "checkpoint")] == [2, 4, 6]
    assert [event["step"] for event in tiny.read_events(run_directory, "eval")] == [0, 4, 6, 6]
    assert tiny.read_summary(run_directory).keys() >= {"retained_before", "retained_after"}

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    accumulator = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    losses = [event["loss"] for event in tiny.read_events(run_directory, "step")]
    assert [scalar.value for scalar in accumulator.Scalars("train/loss")] == pytest.approx(
        losses[1::2]
    )
    assert [scalar.step for scalar in accumulator.Scalars("val/score")] == [0, 4, 6]


def test_report_to_wandb_logs_loss(train_model, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = train_model(report_to="wandb")
    (log,) = result.folder.glob("wandb/offline-*/*.wandb")
    assert b"train/loss" in log.read_bytes()


def test_unsupported_open_clip_flag_is_rejected(default_flags, capsys):
    assert run_command("train", [*tiny.format_flags(**default_flags), "--use-bn-sync"]) == 2
    assert "--update-bn-stats" in capsys.readouterr().err


def test_every_open_clip_flag_is_documented_and_accepted_or_has_remedy(monkeypatch, capsys):
    parsers, parse = [], argparse.ArgumentParser.parse_args
    monkeypatch.setattr(
        argparse.ArgumentParser, "parse_args", lambda p, argv: parsers.append(p) or parse(p, argv)
    )
    params.parse_args([])
    flags = {flag for action in parsers[0]._actions[1:] for flag in action.option_strings}
    with pytest.raises(SystemExit):
        parse_arguments("train", ["--help"])
    accepted = set(re.findall(r"(?:^  |, )(--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    page = (Path(__file__).parents[2] / "docs/open_clip.md").read_text(encoding="utf-8")
    documented = re.findall(r"`(--[\w*-]+)", page)
    assert len(flags) > 150
    assert [f for f in flags if not any(fnmatchcase(f, name) for name in documented)] == []
    assert [flag for flag in flags if (flag in accepted) == bool(find_remedy(flag))] == []
    for pattern in " ".join(REMEDIES).split():
        assert pattern in documented
        assert any(fnmatchcase(flag, pattern) for flag in flags), pattern


def test_repeated_train_data_is_joined():
    flags = "--train-data /a --train-data /b::/c --train-data-upsampling-factors 1::2.50::3"
    data = parse_arguments("train", [*flags.split(), "--dataset-resampled"]).data
    assert (data.train_data, data.train_data_upsampling_factors) == ("/a::/b::/c", "1::2.5::3")
    with pytest.raises(clipld.InputError, match="numbers above 0"):
        parse_arguments("train", ["--train-data-upsampling-factors", "1::0"])


def test_opt_kwargs_reach_optimizer():
    config = OptimizerConfig(eps=1e-6, opt_kwargs=("amsgrad=True", "eps=1e-3"))
    optimizer = create_run_optimizer(tiny.build_model(), LearningRateConfig(), config)
    assert isinstance(optimizer, torch.optim.AdamW)
    assert {(group["amsgrad"], group["eps"]) for group in optimizer.param_groups} == {(True, 1e-3)}
    for assignment, message in [("lr=1", "--lr"), ("typo=1", "typo")]:
        with pytest.raises(clipld.InputError, match=message):
            check_optimizer(OptimizerConfig(opt_kwargs=(assignment,)), is_sharded=False)


def test_imagenet_synset_directories_map_to_class_names(tmp_path):
    for index in range(1000):
        (tmp_path / f"n{index + 1440764:08}").mkdir()
        Image.new("RGB", (1, 1)).save(tmp_path / f"n{index + 1440764:08}/x.png")
    dataset_index = read_dataset(str(tmp_path), "--val-data", SourceConfig(), SkipLog(0))
    assert [dataset_index[row].captions for row in (0, 1)] == [
        ["a photo of a tench."],
        ["a photo of a goldfish."],
    ]


def test_model_card_has_settings_and_scores_but_no_path(train_model, val_directory, tmp_path):
    result = train_model(val_data=val_directory, retain_data=val_directory, cache_dir=tmp_path)
    card = (result.model_path / "README.md").read_text()
    assert (
        f"| validation | score | {result.before['score']:.2f} | {result.after['score']:.2f}" in card
    )
    assert yaml.safe_load(card.split("```yaml")[1].split("```")[0])["lr"] == 1e-3
    assert str(tmp_path.parent) not in card


def test_locked_hf_text_tower_trains_random_visual_tower(train_model, tmp_path):
    text = tiny.write_hf_text_tower(tmp_path / "hf")
    language_model = transformers.AutoModel.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path / "hf")
    )
    language_model.save_pretrained(tmp_path / "hf")
    (tmp_path / "tiny-bert.json").write_text(json.dumps(tiny.make_architecture(text=text)))
    open_clip.add_model_config(tmp_path / "tiny-bert.json")
    with pytest.raises(clipld.InputError, match="--pretrained is required"):
        train_model(model="tiny-bert")
    result = train_model(model="tiny-bert", lock_text=True, lock_text_unlocked_layers=1, lr=None)
    saved = tiny.read_weights(result.model_path)[
        "text.transformer.embeddings.word_embeddings.weight"
    ]
    assert saved.equal(language_model.embeddings.word_embeddings.weight)
    rates = {
        (row["tower"], row["layer"]): row["lr"]
        for row in tiny.read_events(result, "start")[0]["plan"]
    }
    assert (rates["visual", "stem"], rates["text", "head"]) == (5e-4, 1e-3)
