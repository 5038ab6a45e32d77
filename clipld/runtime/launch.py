"""Reads this process's rank, and the job's size, from the variables of torchrun or Slurm."""

import logging
import os
import re
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import torch.distributed as dist

PEER_TIMEOUT_SECONDS = 15


class Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1  # the ranks that share this process's CPUs
    init_method: str = "env://"


def read_launch() -> Launch:
    """torchrun's variables take precedence, since srun may have started torchrun."""
    if "SLURM_PROCID" in os.environ and "RANK" not in os.environ:
        return _read_slurm_launch()
    rank, world_size = _read_int("RANK"), _read_int("WORLD_SIZE", default=1)
    local_rank = _read_int("LOCAL_RANK", "SLURM_LOCALID")
    return Launch(rank, world_size, local_rank, _read_int("LOCAL_WORLD_SIZE", default=1))


def _read_slurm_launch() -> Launch:
    rank = _read_int("SLURM_PROCID")
    world_size = _read_int("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    if world_size == 1 or "SLURM_PTY_PORT" in os.environ:  # `srun --pty` runs a shell in one task
        return Launch()
    node_count = _read_int("SLURM_STEP_NUM_NODES", "SLURM_NNODES")
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    host = os.environ.get("MASTER_ADDR") or (node_count != 1 and first_node) or "127.0.0.1"
    job_port = 20_000 + (16 * _read_int("SLURM_JOB_ID") + _read_int("SLURM_STEP_ID")) % 10_000
    port = _read_int("MASTER_PORT", default=job_port)
    # A batch script has the job's task count and SLURM_PROCID=0 too, but no step variables.
    is_task = rank or {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"} & os.environ.keys()
    if not (is_task or ("MASTER_ADDR" in os.environ and _wait_for_peers(host, port, world_size))):
        return Launch()
    has_own_cpus = len(os.sched_getaffinity(0)) <= _read_int("SLURM_CPUS_PER_TASK")
    local_world_size = 1 if has_own_cpus else -(-world_size // max(1, node_count))
    local_rank = _read_int("SLURM_LOCALID")
    return Launch(rank, world_size, local_rank, local_world_size, f"tcp://{host}:{port}")


@cache  # it also keeps the store open, for the process group to share
def _wait_for_peers(host: str, port: int, world_size: int) -> dist.TCPStore | None:
    """Tell a batch script from a task in a container that was not passed the step variables."""
    timeout = timedelta(seconds=PEER_TIMEOUT_SECONDS)
    try:
        return dist.TCPStore(host, port, world_size, True, timeout, multi_tenant=True)
    except RuntimeError:
        logging.getLogger(__name__).warning(
            f"SLURM_NTASKS is {world_size}, but the other tasks did not connect, so this process "
            "runs alone. To use every task, start it with srun."
        )
        return None


def _read_int(*names: str, default: int = 0) -> int:
    return next((int(value) for value in map(os.environ.get, names) if value), default)
