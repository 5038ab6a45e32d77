"""Replays the gradient norms and fused AdamW's update, which are many kernels, from CUDA graphs."""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from clipld.errors import summarize_error
from clipld.runtime.graph_capture import capture_graph
from clipld.stability.guard import Guard

logger = logging.getLogger(__name__)


def can_capture_update(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.AdamW) and bool(optimizer.defaults["fused"])


class _Graphs(NamedTuple):
    norms: torch.cuda.CUDAGraph
    squared_norms: dict[str, Tensor]  # its output
    update: torch.cuda.CUDAGraph


class CudaGraphGuard(Guard):
    """Uses graphs while the gradients are the same tensors, as with `CudaGraphExecutor`.

    The first update on new gradient tensors is eager, which also initializes the optimizer state.
    """

    def __init__(self, optimizer: Optimizer, clip: str | float):
        super().__init__(optimizer, clip)
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        # Each group's learning rate, and then the divisor of the gradients.
        self._scalars = self._parameters[0].new_ones(len(optimizer.param_groups) + 1)
        self._gradient_refs = refs = list[Any]()  # of the last eager update
        self._graphs: _Graphs | None = None
        self._is_enabled = True
        # Loading replaces the state tensors, whose addresses the graph has recorded.
        optimizer.register_load_state_dict_post_hook(lambda _: refs.clear())

    def _compute_squared_norms(self, device: torch.device, world_size: int) -> dict[str, Tensor]:
        compute = partial(super()._compute_squared_norms, device, world_size)
        if [id(ref()) for ref in self._gradient_refs] != list(map(id, self._get_gradients())):
            self._graphs, self._gradient_refs[:] = None, []
        elif self._is_enabled and self._gradient_refs and not self._graphs:
            self._try_capture(compute)
        if not self._graphs:
            return compute()
        self._graphs.norms.replay()
        return self._graphs.squared_norms

    def _step_optimizer(self, gradient_factor: float) -> None:
        if not self._graphs:
            self._gradient_refs[:] = map(weakref.ref, self._get_gradients())
            return super()._step_optimizer(gradient_factor)
        scalars = [group["lr"] for group in self.optimizer.param_groups] + [1 / gradient_factor]
        self._scalars.copy_(torch.tensor(scalars), non_blocking=True)
        self._graphs.update.replay()

    def _get_gradients(self) -> list[Tensor]:
        return [gradient for p in self._parameters if (gradient := p.grad) is not None]

    def _try_capture(self, compute_squared_norms: Callable[[], dict[str, Tensor]]) -> None:
        groups, stream = self.optimizer.param_groups, torch.cuda.Stream()
        eager_settings = [{key: group[key] for key in ("lr", "capturable")} for group in groups]
        for group, lr in zip(groups, self._scalars, strict=False):
            group.update(lr=lr, capturable=True)
        vars(self.optimizer)["grad_scale"] = self._scalars[-1]  # as GradScaler passes it
        try:
            norms = capture_graph(compute_squared_norms, stream)
            self._graphs = _Graphs(*norms, capture_graph(self.optimizer.step, stream)[0])
        except RuntimeError as error:
            self._is_enabled, reason = False, summarize_error(error)
            logger.warning(f"The update cannot run as a CUDA graph ({reason}). It runs eagerly.")
        finally:
            del vars(self.optimizer)["grad_scale"]
            for group, settings in zip(groups, eager_settings, strict=True):
                group.update(settings)
