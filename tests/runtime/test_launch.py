"""Jobs that Slurm starts. Every rendezvous is on 127.0.0.1."""

import socket
from contextlib import ExitStack

import processes
import pytest
import tiny

from clipld.runtime import launch
from clipld.runtime.launch import Launch, read_launch

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_NNODES": "2"}
STEP = {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "a[07-09,12],b"}


def make_rendezvous_variables():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Launch()),
        (make_rendezvous_variables, Launch()),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, Launch()),
        (STEP | {"SLURM_PTY_PORT": "1"}, Launch()),
        (STEP | {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"}, (5, 8, 1, 4, "tcp://a07:20113")),
        (STEP | {"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1"}, Launch(9, 16, 1)),
    ],
    ids=["batch script", "with an address", "one task", "shell", "srun", "srun torchrun"],
)
def test_launch_is_read_from_environment(monkeypatch, variables, expected):
    monkeypatch.setattr(launch, "PEER_TIMEOUT_SECONDS", 0.1)
    for name, value in (BATCH_SCRIPT | (variables() if callable(variables) else variables)).items():
        monkeypatch.setenv(name, value)
    assert read_launch() == expected


def run_tasks(flags_by_rank, variables, setup=None):
    variables = variables | make_rendezvous_variables() | {"SLURM_NTASKS": "2"}
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(
                processes.start_training(
                    tiny.format_flags(**flags), setup, variables | {"SLURM_PROCID": str(rank)}
                )
            )
            for rank, flags in enumerate(flags_by_rank)
        ]
        return [task.wait_for_exit() for task in tasks], [task.read_output() for task in tasks]


@processes.requires_fork
@pytest.mark.parametrize("variables", [{"SLURM_STEP_ID": "0"}, {}], ids=["srun", "container"])
def test_tasks_form_one_run(default_flags, tmp_path, variables):
    exit_codes, outputs = run_tasks([default_flags] * 2, variables)
    assert exit_codes == [0, 0], outputs
    assert "2 ranks, DDP" in outputs[0]
    assert len(list((tmp_path / "logs").iterdir())) == 1


@processes.requires_fork
def test_unshared_run_directory_is_rejected_at_start(default_flags, tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    for disk in disks:
        disk.mkdir()
    flags = [default_flags | {"output_dir": disk} for disk in disks]
    exit_codes, outputs = run_tasks(flags, {"SLURM_STEP_ID": "0"}, processes.skip_visibility_wait)
    assert exit_codes == [2, 2]
    assert all("Rank 1 does not see" in output for output in outputs)
    assert not list(tmp_path.glob("?/*"))
