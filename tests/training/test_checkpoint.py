"""Checkpoints that cannot be read, or that lack a component."""

import errno
import signal
from pathlib import Path

import pytest
import tiny
import torch

import clipld
from clipld.runtime import serialization
from clipld.runtime.distributed import Ranks
from clipld.training.checkpoint import FORMAT_NAME, FORMAT_VERSION
from clipld.training.step import TrainStep
from clipld.training.trainer import Trainer


@pytest.fixture
def resume_run(train_model, val_directory, monkeypatch):
    """Interrupt the run "run" at step 3, and return a function that resumes it."""
    flags = {"name": "run", "resume": "latest", "save_every_n_steps": 2, "val_data": val_directory}
    run_step = TrainStep.run_step

    def signal_and_step(self, batch):
        if batch.step == 2:
            signal.raise_signal(signal.SIGINT)
        return run_step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "run_step", signal_and_step)
        train_model(**flags)
    return lambda: train_model(**flags)


@pytest.mark.parametrize("fault", ["open", "iterdir", "stat", "other rank", "all corrupt"])
def test_unverified_checkpoints_leave_run_unchanged(resume_run, tmp_path, monkeypatch, fault):
    def raise_in_checkpoints(path, *args, **keywords):
        if "checkpoints" in path.parts:
            raise OSError(errno.EIO, "Input/output error")
        return original(path, *args, **keywords)

    def gather_with_failed_rank(self, value):
        is_load = next(load_flags, False)
        return [value, serialization.CorruptCheckpointError("missing")] if is_load else [value]

    def load_and_flag(*args):
        nonlocal load_flags
        load_flags = iter([True])
        return serialization.load_state(*args)

    for file in tmp_path.glob("logs/run/checkpoints/*/state.json") if "corrupt" in fault else ():
        file.write_text("{}")
    files, load_flags = tiny.read_files(tmp_path / "logs"), iter([])
    with monkeypatch.context() as patch:
        if fault == "other rank":
            patch.setattr("clipld.training.checkpoint.load_state", load_and_flag)
            patch.setattr(Ranks, "all_gather_object", gather_with_failed_rank)
        elif original := getattr(Path, fault, None):
            patch.setattr(Path, fault, raise_in_checkpoints)
        errors = OSError, clipld.TrainingError, clipld.InputError
        with pytest.raises(errors, match=r"Input/output|Rank 1 of 2|Every checkpoint"):
            resume_run()
    assert tiny.read_files(tmp_path / "logs") == files


def test_missing_components_start_from_restored_weights(resume_run, tmp_path, monkeypatch):
    path = max(tmp_path.glob("logs/run/checkpoints/*"))
    state = serialization.load_state(path, FORMAT_NAME, FORMAT_VERSION)
    del state["average"], state["retained"], state["health"]["plateau"]
    serialization.save_state(state, path, FORMAT_NAME, FORMAT_VERSION)
    train_model = Trainer.train_model

    def check_and_train(self):
        assert self.state.step == 3 and self.average.averages
        assert all(torch.equal(a, state["weights"][n]) for n, a in self.average.averages.items())
        train_model(self)

    monkeypatch.setattr(Trainer, "train_model", check_and_train)
    assert resume_run().status == "completed"
