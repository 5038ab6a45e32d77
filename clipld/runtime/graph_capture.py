"""Captures a function's kernels as a CUDA graph."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


def capture_graph[Result](
    function: Callable[[], Result], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record `function` without executing it. The tensors that it returns are static."""
    graph = torch.cuda.CUDAGraph()
    # Only in this thread, since the decoding threads may allocate pinned memory meanwhile.
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    try:
        with torch.cuda.stream(stream), capture:  # a failed capture does not restore the stream
            return graph, function()
    except Exception:
        # It also leaves the random generator in capture mode, until another capture ends.
        with suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
            (dummy := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            dummy.capture_end()
        raise


@contextmanager
def forbid_host_interaction() -> Iterator[None]:
    """Raise on a device synchronization or a host random number, which a graph cannot replay."""
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # "is a prototype feature"
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
    if not torch.equal(torch_state, torch.get_rng_state()) or python_state != random.getstate():
        raise RuntimeError("the model draws random numbers on the host")
