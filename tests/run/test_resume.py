"""Interrupts runs by signals, write errors and corruption, and resumes them."""

import json
import os
import pickle
import random
import re
import shutil
import signal
import sys
from functools import partial
from itertools import count

import processes
import pytest
import tiny
from filelock import FileLock
from PIL import Image
from tiny import read_events, read_outputs, read_summary

import clipld
from clipld.cli.main import run_command
from clipld.evaluation.validator import Validator
from clipld.training.step import TrainStep

TRAIN_STEP, VALIDATION = (TrainStep, "run_step"), (Validator, "evaluate_model")


@pytest.fixture
def signal_on_call(monkeypatch):
    """Raise a signal in this process during call `call_number` of a (class, name) `method`."""

    def install_signal(method, call_number, signal_number=signal.SIGTERM):
        original, call_numbers = getattr(*method), count(1)

        def signal_and_call(*args):
            if next(call_numbers) == call_number:
                signal.raise_signal(signal_number)
            return original(*args)

        monkeypatch.setattr(*method, signal_and_call)

    return install_signal


def list_checkpoints(directory):
    return sorted((directory / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "case",
    [
        "dropout",
        "stream",
        "repaired",
        "rolled back",
        "batch norm",
        "lamb",
        "validation",
        "quick",
        "feature cache",
    ],
)
def test_resume_after_sigterm_is_bit_identical(
    default_flags, class_directory, val_directory, tmp_path, signal_on_call, case
):
    rows = tiny.make_caption_rows(class_directory)
    flags = default_flags | {"max_steps": 14, "val_data": val_directory, "resume": "latest"}
    flags |= {
        "dropout": lambda: {
            "model": tiny.write_model(
                tmp_path / "m", text=tiny.write_hf_text_tower(tmp_path / "hf")
            ),
            "force_patch_dropout": 0.5,
            "aug_cfg": "gray_scale_prob=0.5",
            "accum_freq": 2,
        },
        "stream": lambda: {
            "train_data": tiny.write_shards(tmp_path / "s", class_directory, rows, 3),
            "train_num_samples": 40,
            "workers": 2,
        },
        "repaired": lambda: {
            "model": tiny.write_overflowing_model(tmp_path / "m"),
            "precision": "amp",
        },
        "rolled back": lambda: {"lr": 10, "batch_size": 32},
        "batch norm": lambda: {
            "model": tiny.write_model(tmp_path / "m", vision=tiny.RESNET),
            "update_bn_stats": True,
        },
        "lamb": lambda: {"opt": "timm/lamb"},
        "validation": dict,
        "quick": lambda: {"quick": True, "low_res_fraction": 0.95, "max_steps": 16},
        "feature cache": lambda: {"lock_image": True, "no_augment": True},
    }[case]()
    uninterrupted = clipld.finetune(**flags, name="uninterrupted")
    assert bool(uninterrupted.rollbacks) == (case == "rolled back")
    signal_on_call(*((VALIDATION, 2) if case == "validation" else (TRAIN_STEP, 13)))
    run_directory = tmp_path / "logs/run"
    assert run_command("train", tiny.format_flags(**flags, name="run")) == 143
    assert read_summary(run_directory)["status"] == "interrupted"
    assert run_command("train", tiny.format_flags(**flags, name="run")) == 0
    assert read_outputs(run_directory) == read_outputs(uninterrupted.folder)
    for kind in ("step", "incident", "eval"):
        assert len(read_events(run_directory, kind)) == len(read_events(uninterrupted, kind))


def test_quick_run_resumes_with_its_stored_preset(default_flags, tmp_path, signal_on_call):
    flags = {key: default_flags[key] for key in default_flags.keys() - {"lr", "max_steps"}} | {
        "quick": True
    }
    stored_preset = {
        "lr": 4e-5,
        "visual_ld": 0.8,
        "text_ld": 0.8,
        "max_steps": 8,
        "backward_skip": 0,
    }
    stored_preset |= {"low_res_fraction": 0.85, "eval_every_n_steps": 8}
    uninterrupted, run_directory = clipld.finetune(**flags, **stored_preset), tmp_path / "logs/run"
    signal_on_call(TRAIN_STEP, 3)
    assert run_command("train", tiny.format_flags(**flags, **stored_preset, name="run")) == 143
    identity = json.loads((run_directory / "identity.json").read_text())
    del identity["settings"]["backward_skip"]  # 0.3.0 did not store it
    (run_directory / "identity.json").write_text(json.dumps(identity))
    for changed in ({"lr": 1e-3}, {"epochs": 3}, {"val_frequency": 1}, {"backward_skip": 0.5}):
        with pytest.raises(clipld.InputError, match="Cannot resume a different run"):
            clipld.finetune(**flags, **changed, resume=run_directory)
    assert read_outputs(clipld.finetune(**flags, resume=run_directory).folder) == read_outputs(
        uninterrupted.folder
    )


def test_quick_run_from_stock_path_resumes_on_fast_path(train_model, tmp_path, signal_on_call):
    signal_on_call(TRAIN_STEP, 2, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train_model(quick=True, fast_path=False, name="run")
    assert train_model(quick=True, resume=tmp_path / "logs/run").status == "completed"


def test_sigint_saves_checkpoint_and_config_yaml_resumes(train_model, tmp_path, signal_on_call):
    uninterrupted, handler = train_model(max_steps=6), signal.getsignal(signal.SIGINT)
    signal_on_call(TRAIN_STEP, 3, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train_model(max_steps=6, name="run")
    assert signal.getsignal(signal.SIGINT) == handler
    run_directory = tmp_path / "logs/run"
    clipld.finetune(config=run_directory / "config.yaml", resume=run_directory)
    assert read_outputs(run_directory) == read_outputs(uninterrupted.folder)
    assert read_events(run_directory, "resume")[0]["step"] == 3


def test_resuming_completed_run_is_idempotent_and_keeps_two_checkpoints(train_model):
    flags = {"name": "run", "resume": "latest", "max_steps": 7, "save_every_n_steps": 2}
    first = train_model(**flags)
    assert [directory.name for directory in list_checkpoints(first.folder)] == [
        "000003-step-6",
        "000004-step-7",
    ]
    before = read_outputs(first.folder)
    assert train_model(**flags) == first
    assert (read_outputs(first.folder), len(read_events(first, "step"))) == (before, 7)


@pytest.mark.parametrize("subdirectory", ["checkpoints", "model"])
def test_completed_run_with_deleted_directory_is_not_modified(train_model, subdirectory):
    flags = {"name": "run", "resume": "latest"}
    run_directory = train_model(**flags).folder
    shutil.rmtree(run_directory / subdirectory)
    files = tiny.read_files(run_directory)
    with pytest.raises(clipld.InputError, match=f"completed run without its {subdirectory}"):
        train_model(**flags)
    assert files == tiny.read_files(run_directory)


def test_signal_during_result_writing_is_deferred(train_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "clipld.run.results.write_model_card", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        train_model(name="run")
    assert read_events(tmp_path / "logs/run", "end")[0]["status"] == "completed"


def test_checkpoints_are_saved_on_time_interval(train_model):
    assert len(read_events(train_model(), "checkpoint")) == 1
    assert len(read_events(train_model(save_every_minutes=1e-9), "checkpoint")) == 4


class ExitOnUnpickle:
    def __reduce__(self):
        return os._exit, (99,)


@pytest.mark.parametrize("file", ["manifest.json", "state.json", "tensors.safetensors"])
@pytest.mark.parametrize("corruption", ["truncated", "bit flip", "pickle", "deleted"])
def test_corrupt_checkpoint_falls_back_to_previous(train_model, caplog, file, corruption):
    flags = {"name": "run", "resume": "latest", "save_every_n_steps": 2}
    run_directory = train_model(**flags).folder
    expected, corrupt_file = read_outputs(run_directory), list_checkpoints(run_directory)[-1] / file
    data = corrupt_file.read_bytes()
    corrupt_file.unlink()
    if corruption != "deleted":
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        contents = {
            "truncated": data[:20],
            "bit flip": flipped,
            "pickle": pickle.dumps(ExitOnUnpickle()),
        }
        corrupt_file.write_bytes(contents[corruption])
    train_model(**flags)
    assert re.search(r"Corrupt clipld checkpoint .*step-4: .*Falling back", caplog.text)
    assert (read_outputs(run_directory), read_events(run_directory, "resume")[0]["step"]) == (
        expected,
        2,
    )
    assert [directory.name for directory in list_checkpoints(run_directory)] == [
        "000001-step-2",
        "000003-step-4",
    ]


def test_resume_rejects_changed_setting_by_name(train_model, class_directory, tmp_path):
    data = shutil.copytree(class_directory, tmp_path / "data")
    flags = {"name": "run", "resume": "latest", "train_data": data}
    run_directory = train_model(**flags).folder
    files = tiny.read_files(run_directory)
    for change in (
        {"lr": 1},
        {"seed": 1},
        {"max_steps": 9},
        {"batch_size": 4},
        {"lock_text": True},
    ):
        with pytest.raises(clipld.InputError, match=tiny.format_flags(**change)[0]):
            train_model(**flags | change)
    (data / "red/0.png").write_bytes(b"another image")
    with pytest.raises(clipld.InputError, match="content of --train-data"):
        train_model(**flags)
    assert files == {path: path.read_bytes() for path in files}
    train_model(
        **flags | {"train_data": class_directory, "workers": 1, "batch_size": 4, "accum_freq": 2}
    )


def test_resume_rejects_locked_newer_or_foreign_directory(train_model, monkeypatch):
    flags = {"name": "run", "resume": "latest"}
    run_directory = train_model(**flags).folder
    with pytest.raises(clipld.InputError, match="requires the run's --name"):
        train_model(resume="latest")
    monkeypatch.setattr("clipld.run.directory.LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(run_directory / ".lock"), pytest.raises(clipld.InputError, match="in use"):
        train_model(**flags)
    manifest = list_checkpoints(run_directory)[-1] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(clipld.InputError, match="newer clipld"):
        train_model(**flags)
    (run_directory / "identity.json").unlink()
    with pytest.raises(clipld.InputError, match="never overwritten"):
        train_model(**flags)


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_FSIZE")
def test_full_disk_keeps_existing_checkpoints(default_flags, tmp_path, signal_on_call, capsys):
    import resource

    flags = default_flags | {"max_steps": 8, "save_every_n_steps": 2, "resume": "latest"}
    uninterrupted = clipld.finetune(**flags, name="uninterrupted")
    signal_on_call(TRAIN_STEP, 3)
    flags, run_directory = tiny.format_flags(**flags, name="run"), tmp_path / "logs/run"
    assert run_command("train", flags) == 143
    saved, limits = list_checkpoints(run_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert run_command("train", flags) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some disk space" in capsys.readouterr().err
    assert list_checkpoints(run_directory) == saved
    assert run_command("train", flags) == 0
    assert read_outputs(run_directory) == read_outputs(uninterrupted.folder)


def test_stream_resumes_with_stored_worker_count(
    train_model, class_directory, tmp_path, signal_on_call
):
    shards = tiny.write_shards(
        tmp_path / "shards", class_directory, tiny.make_caption_rows(class_directory), 3
    )
    flags = {"train_data": shards, "train_num_samples": 40, "max_steps": 8}
    uninterrupted, run_directory = train_model(**flags, workers=2), tmp_path / "logs/run"
    default = train_model(**flags)  # 0 workers on a CPU, which gives another sample order
    assert read_outputs(default.folder) != read_outputs(uninterrupted.folder)
    signal_on_call(TRAIN_STEP, 3, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train_model(**flags, workers=2, name="run")
    with pytest.raises(clipld.InputError, match="a stream requires the same ranks, --workers"):
        train_model(**flags, workers=3, resume=run_directory)
    train_model(**flags, resume=run_directory)
    assert read_outputs(run_directory) == read_outputs(uninterrupted.folder)


@processes.requires_fork
def test_sigterm_to_process_group_saves_resumable_checkpoint(default_flags, tmp_path):
    flags = default_flags | {"batch_size": 4, "accum_freq": 4, "workers": 2, "max_steps": 8}
    uninterrupted, run_directory = clipld.finetune(**flags), tmp_path / "logs/run"

    setup = partial(processes.schedule_group_signal, signal.SIGTERM, step_count=3)
    with processes.start_training(tiny.format_flags(**flags, name="run"), setup) as process:
        assert process.wait_for_exit() == 143, process.read_output()
    assert [path.name for path in list_checkpoints(run_directory)] == ["000001-step-3"]
    clipld.finetune(**flags, resume=run_directory)
    assert read_events(run_directory, "resume")[0]["step"] == 3
    assert read_outputs(run_directory) == read_outputs(uninterrupted.folder)


@processes.requires_fork
def test_resume_after_20_kills_is_bit_identical(
    default_flags, class_directory, val_directory, tmp_path
):
    shards = tiny.write_shards(
        tmp_path / "shards", class_directory, tiny.make_caption_rows(class_directory), 2
    )
    flags = default_flags | {"train_data": shards, "val_data": val_directory, "max_steps": 90}
    flags |= {
        "force_patch_dropout": 0.25,
        "save_every_n_steps": 3,
        "resume": "latest",
        "workers": 2,
    }
    rng, run_directory, partial_save_count = random.Random(0), tmp_path / "logs/killed", 0
    for attempt in range(20):
        signal_number = signal.SIGTERM if attempt % 4 == 3 else signal.SIGKILL
        in_save = rng.random() < 0.5
        setup = partial(
            processes.schedule_group_signal,
            signal_number,
            step_count=rng.randint(1, 5),
            in_save=in_save,
            call_count=rng.randrange(3000),
        )
        with processes.start_training(tiny.format_flags(**flags, name="killed"), setup) as process:
            expected = 143 if signal_number == signal.SIGTERM else -signal.SIGKILL
            assert process.wait_for_exit() == expected, process.read_output()
        partial_save_count += any(run_directory.glob("checkpoints/.*.partial"))
    assert partial_save_count >= 3
    clipld.finetune(**flags, name="killed")
    assert read_outputs(run_directory) == read_outputs(
        clipld.finetune(**flags, name="uninterrupted").folder
    )
    assert len(list_checkpoints(run_directory)) == 2


@pytest.fixture
def interrupt_run(train_model, signal_on_call, tmp_path):
    def train_until_sigint(**flags):
        signal_on_call(TRAIN_STEP, 2, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            train_model(name="run", **flags)
        return tmp_path / "logs/run"

    return train_until_sigint


def test_resume_takes_omitted_options_from_run(
    train_model, interrupt_run, val_directory, monkeypatch
):
    flags = {"val_data": val_directory, "lr": None, "seed": 3, "accum_freq": 2, "lock_text": True}
    uninterrupted, run_directory = train_model(**flags), interrupt_run(**flags)
    monkeypatch.setattr("clipld.config.defaults.BASE_LR", 1.0)  # as in a later release
    assert read_outputs(clipld.finetune(resume=run_directory).folder) == read_outputs(
        uninterrupted.folder
    )


def test_options_added_later_keep_behaviour_of_older_run(train_model, interrupt_run):
    flags = {"min_temperature": 0, "max_classes": 0}
    uninterrupted, run_directory = train_model(**flags), interrupt_run(**flags)
    identity = json.loads((file := run_directory / "identity.json").read_text())
    del (
        identity["checksums"],
        identity["settings"]["max_classes"],
        identity["settings"]["min_temperature"],
    )
    file.write_text(json.dumps(identity))
    assert read_outputs(train_model(resume=run_directory).folder) == read_outputs(
        uninterrupted.folder
    )


def test_resume_rejects_changed_base_weights(train_model, interrupt_run, tmp_path):
    run_directory = interrupt_run(model=(model := tiny.write_model(tmp_path / "m")))
    tiny.edit_weights(model, lambda weights: weights["visual.proj"][0].mul_(1.001))
    with pytest.raises(clipld.InputError, match="content of --model has changed"):
        train_model(model=model, resume=run_directory)


def test_resume_rejects_image_replaced_by_one_of_same_size(train_model, interrupt_run, tmp_path):
    for name, color in tiny.COLORS.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (200, 200), (*color[:2], number)).save(
                tmp_path / f"data/{name}/{number}.bmp"
            )
    run_directory = interrupt_run(train_data=tmp_path / "data", val_fraction=0)
    Image.new("RGB", (200, 200)).save(tmp_path / "data/red/1.bmp")
    with pytest.raises(clipld.InputError, match="content of --train-data has changed"):
        clipld.finetune(resume=run_directory)


def test_resuming_completed_run_keeps_edited_files(train_model):
    result = train_model(name="run")
    (result.model_path / "README.md").write_text("My notes.")
    files = tiny.read_files(result.folder)
    assert clipld.finetune(resume=result.folder) == result
    assert tiny.read_files(result.folder) == files
