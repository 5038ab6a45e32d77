"""Replays the forward and backward pass from a CUDA graph, so the host launches no kernels."""

import logging
from typing import Any

import torch
from torch.nn.utils import get_total_norm

from clipld.data.loader import Batch
from clipld.errors import summarize_error
from clipld.losses.base import LossOutput
from clipld.runtime.device import seed_dropout
from clipld.runtime.graph_capture import capture_graph, forbid_host_interaction
from clipld.training.executors.eager import EagerExecutor
from clipld.training.executors.static_step import StaticStep

logger = logging.getLogger(__name__)

MAX_GRADIENT_ERROR = 0.2  # relative, per tower; padding selects kernels that round differently


class CudaGraphExecutor:
    """Keeps one graph, and captures again when the input shapes change.

    A batch of several microbatches runs eagerly. So does a repeated batch, since recovery hooks
    into the modules and may patch them; the next batch is then captured again.
    """

    def __init__(self, fallback: EagerExecutor):
        self.fallback, self.step, self.is_enabled = fallback, StaticStep(fallback), True
        self._parameters = {n: p for n, p in fallback.model.named_parameters() if p.requires_grad}
        self._stream = torch.cuda.Stream()
        self._last_batch: Batch | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, LossOutput, dict[str, Any]] | None = None

    def run_forward_backward(self, batch: Batch, max_size: int, loss_scale: float) -> LossOutput:
        is_repeat, self._last_batch = batch is self._last_batch, batch
        is_one_pass, buffers = batch.shape.count_microbatches(max_size) == 1, self.step.buffers
        if is_repeat or not (
            self.is_enabled and is_one_pass and self.step.load_inputs(batch, loss_scale)
        ):
            self._captured = None
        elif not self._captured or self.step.buffers is not buffers:
            self._try_capture(batch, max_size, loss_scale)
        if not self._captured:
            return self.fallback.run_forward_backward(batch, max_size, loss_scale)
        return self._replay_graph(batch.step)

    def evaluate_loss(self, batch: Batch, max_size: int) -> LossOutput:
        return self.fallback.evaluate_loss(batch, max_size)

    def release_memory(self) -> bool:
        """Run eagerly from now on. Return whether that frees a graph's memory pool."""
        was_captured, self._captured, self.is_enabled = bool(self._captured), None, False
        return was_captured

    def _replay_graph(self, step: int) -> LossOutput:
        assert self._captured
        graph, output, gradients = self._captured
        # A replay reads the generator's state. Rank and microbatch index are both 0.
        seed_dropout(self.fallback.hardware.device, self.fallback.seed, step, 0, 0)
        graph.replay()
        for name, gradient in gradients.items():
            self._parameters[name].grad = gradient
        return output

    def _try_capture(self, batch: Batch, max_size: int, loss_scale: float) -> None:
        self._captured = None
        with self.fallback.batch_norm.preserve_statistics():
            self.fallback.run_forward_backward(batch, max_size, loss_scale)
            if not get_total_norm((expected := self._pop_gradients()).values()).isfinite():
                return  # the eager pass reports this, and the next batch is captured
            try:
                self._capture_passes()
                self._replay_graph(batch.step)
                _check_gradients(self._pop_gradients(), expected)
            except Exception as error:
                self.release_memory()
                self._pop_gradients()
                logger.warning(
                    f"The step cannot run as a CUDA graph ({summarize_error(error)}). It runs "
                    "eagerly, with the same result."
                )

    def _capture_passes(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # each stream has its own cache of free blocks
        with torch.cuda.stream(self._stream):
            self.step.run_forward_backward()  # compiles for these shapes, and may synchronize
            self._pop_gradients()
            with forbid_host_interaction():  # an error during capture is harder to recover from
                self.step.run_forward_backward()
            self._pop_gradients()
        graph, output = capture_graph(self.step.run_forward_backward, self._stream)
        self._captured = graph, output, self._pop_gradients()

    def _pop_gradients(self) -> dict[str, Any]:
        gradients = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        self.fallback.model.zero_grad()
        return gradients


def _check_gradients(actual: dict[str, Any], expected: dict[str, Any]) -> None:
    for tower, is_visual in (("visual", True), ("text", False)):
        names = [name for name in expected if name.startswith("clip.visual.") == is_visual]
        norm = get_total_norm([expected[name] for name in names])
        error = get_total_norm([expected[name].sub_(actual[name]) for name in names])
        logger.debug("The graph's %s gradient has a relative error of %.1e.", tower, error / norm)
        if not error <= MAX_GRADIENT_ERROR * norm:
            raise RuntimeError(f"its {tower} gradient has a relative error of {error / norm:.1e}")
