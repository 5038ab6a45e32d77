"""Child processes, forked from a server that has already imported torch and open_clip.

A `setup` function runs in the child before training. It is pickled by name, so it belongs here.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from clipld.data.batch_crop import BatchCrop
from clipld.run import results, runner  # noqa: F401 (the server imports this module for its children)
from clipld.runtime import file_system, serialization
from clipld.training.executors.eager import EagerExecutor
from clipld.training.step import TrainStep

TIMEOUT_SECONDS = 120  # for one child process
_PRELOADED_MODULES = [
    __name__,
    "tokenizer_cache",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "timm.optim",
    "pandas",
]

requires_fork = pytest.mark.skipif(sys.platform == "win32", reason="requires fork and setsid")


@dataclass(frozen=True)
class ChildProcess:
    process: multiprocessing.Process
    output_file: Path

    @property
    def pid(self):
        return self.process.pid

    def read_output(self):
        """Return stdout and stderr so far."""
        return self.output_file.read_text(errors="replace")

    def wait_for_exit(self):
        self.process.join(TIMEOUT_SECONDS)
        assert self.process.exitcode is not None, f"Timed out:\n{self.read_output()}"
        return self.process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} seconds."
        time.sleep(0.01)


@contextmanager
def start_training(argv, setup=None, environment=()):
    """Run `python -m clipld.train` in a new process group, and kill it if it outlives the block."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with tempfile.NamedTemporaryFile() as output:
        process = context.Process(target=_run_child, args=(argv, setup, environment, output.name))
        process.start()
        try:
            yield ChildProcess(process, Path(output.name))
        finally:
            process.kill()
            process.join()


def _run_child(argv, setup, environment, output_file):
    gc.freeze()  # a collection would copy every page that is shared with the server
    os.setsid()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(output_file, os.O_WRONLY | os.O_APPEND), descriptor)
    # A test runner that was started in the background ignores SIGINT, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    results.write_report = lambda *_: None  # it takes longer than the run
    if setup:
        setup()
    sys.argv[1:] = argv
    runpy.run_module("clipld.train", run_name="__main__")


def train_on_ranks(argv, setup=None, world_size=2):
    """Run one training job on new processes, with the environment that torchrun gives them."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    environment |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with ExitStack() as stack:
        start_rank = partial(start_training, argv, setup)
        ranks = [
            stack.enter_context(start_rank(environment | {"RANK": rank, "LOCAL_RANK": rank}))
            for rank in map(str, range(world_size))
        ]
        for rank in ranks:
            assert rank.wait_for_exit() == 0, "\n".join(rank.read_output() for rank in ranks)


def schedule_group_signal(signal_number, step_count, in_save=False, call_count=0):
    """Signal this process's group, as a job scheduler does, at a point that is not clock-based.

    That point is `call_count` profiler events after the start of this process's `step_count`-th
    step or, with `in_save`, after the next checkpoint starts to write its tensors.
    """
    run_step, write_tensors = TrainStep.run_step, serialization.write_tensors
    step_numbers, call_numbers = count(1), count()

    def count_call(*_):
        if next(call_numbers) == call_count:
            sys.setprofile(None)
            os.killpg(os.getpid(), signal_number)

    def profile_write(*args):
        serialization.write_tensors = write_tensors
        sys.setprofile(count_call)
        write_tensors(*args)

    def count_step(*args):
        if next(step_numbers) == step_count:
            if in_save:
                serialization.write_tensors = profile_write
            else:
                sys.setprofile(count_call)
        return run_step(*args)

    TrainStep.run_step = count_step


def skip_visibility_wait():
    file_system.VISIBILITY_TIMEOUT_SECONDS = 0


def inject_nan_on_rank_1():
    """Set one image of rank 1 to NaN in the second step."""
    encode_microbatch = EagerExecutor._encode_microbatch

    def encode_with_nan(self, step, index, microbatch, classes):
        if step == 1 and self.ranks.rank == 1:
            images = microbatch.images.float().index_fill(0, torch.tensor(2), torch.nan)
            microbatch = microbatch._replace(images=images)
        return encode_microbatch(self, step, index, microbatch, classes)

    EagerExecutor._encode_microbatch = encode_with_nan


def log_decodes(file):
    decode_sample = BatchCrop.decode_sample

    def decode_and_log(self, sample):
        with file.open("a") as stream:
            stream.write(f"{sample.name}\n")
        return decode_sample(self, sample)

    BatchCrop.decode_sample = decode_and_log


def stall_rank_1():
    if os.environ["RANK"] == "1":
        TrainStep.run_step = lambda *_: time.sleep(TIMEOUT_SECONDS)
