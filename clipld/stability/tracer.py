"""Hooks that find the first module call with finite inputs and non-finite results."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.module_tracker import ModuleTracker

from clipld.runtime.distributed import is_sharded


def get_float_tensors(values: Any) -> list[Tensor]:
    return [v for v in tree_leaves(values) if isinstance(v, Tensor) and v.is_floating_point()]


def has_finite_values(values: Any) -> bool:
    """Check the first tensor fully, and the others only for NaN: masks may contain -inf."""
    floats = [tensor.detach() for tensor in get_float_tensors(values)]
    return all(t.isfinite().all() for t in floats[:1]) and not any(t.isnan().any() for t in floats)


@dataclass
class ModuleCall:
    index: int  # in order of entry
    name: str
    has_finite_input: bool
    has_finite_gradient: bool = False  # of its output; False until the backward pass reaches it
    record: dict[str, Any] = field(default_factory=dict)  # the data needed to replay the call


class NonFiniteTracer:
    """Finds the innermost faulty call: in both passes, a child finishes before its parent."""

    def __init__(self, modules: Mapping[str, nn.Module], index_to_record: int = -1):
        self.modules, self.index_to_record = modules, index_to_record
        self.faulty_call: ModuleCall | None = None
        self.stage = ""  # "input", "forward" or "backward"
        self.non_finite_rows: list[int] = []  # of the input
        self.calls: list[ModuleCall] = []
        self._call_stack: list[ModuleCall] = []
        self._last_call: dict[Tensor, ModuleCall] = {}  # that used each parameter
        self._hooks, self._tracker = ExitStack(), ModuleTracker()

    def trace_step(self, run_step: Callable[[], Tensor]) -> Tensor:
        with self._hooks as hooks:
            for module, name in {m: name for name, m in reversed([*self.modules.items()])}.items():
                pre_hook = partial(self._enter_call, name)
                hooks.enter_context(module.register_forward_pre_hook(pre_hook, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._exit_call))
            return run_step()

    def _enter_call(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._tracker.is_bw:  # the recomputation of a checkpointed block
            return None
        inputs = get_float_tensors((args, kwargs))
        call = ModuleCall(len(self.calls), name, has_finite_values(inputs))
        if call.index == self.index_to_record:
            call.record = _record_inputs(module, args, kwargs)
        if not (call.has_finite_input or self._call_stack or self.faulty_call):
            mask = (~inputs[0].detach().isfinite()).reshape(len(inputs[0]), -1).any(dim=1)
            self.faulty_call, self.stage = call, "input"
            self.non_finite_rows = mask.nonzero()[:, 0].tolist()
        self.calls.append(call)
        self._call_stack.append(call)
        if not torch.is_grad_enabled():
            return None
        for parameter in module.parameters():
            if parameter.requires_grad and not is_sharded(parameter):
                if parameter not in self._last_call:
                    hook = partial(self._check_parameter, parameter)
                    self._hooks.enter_context(parameter.register_hook(hook))
                self._last_call[parameter] = call
        if not (inputs and inputs[0].requires_grad):
            return None
        # Hook a separate view. The input's own gradient is a sum over all modules that read it.
        view = inputs[0].view_as(inputs[0])
        view.register_hook(partial(self._check_gradient, call))
        return tree_map_only(Tensor, lambda t: view if t is inputs[0] else t, (args, kwargs))

    def _exit_call(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._tracker.is_bw:
            return
        call, outputs = self._call_stack.pop(), get_float_tensors(output)
        if call.has_finite_input and not self.faulty_call and not has_finite_values(outputs):
            self.faulty_call, self.stage = call, "forward"
        if outputs and outputs[0].requires_grad:
            outputs[0].register_hook(partial(self._record_output_gradient, call))

    def _record_output_gradient(self, call: ModuleCall, gradient: Tensor) -> None:
        call.has_finite_gradient = has_finite_values(gradient)
        if call.record and call.has_finite_gradient:
            call.record["gradient"] = gradient.cpu().clone()

    def _check_parameter(self, parameter: Tensor, gradient: Tensor) -> None:
        self._check_gradient(self._last_call[parameter], gradient)

    def _check_gradient(self, call: ModuleCall, gradient: Tensor) -> None:
        if call.has_finite_gradient and not self.faulty_call and not has_finite_values(gradient):
            self.faulty_call, self.stage = call, "backward"


def _record_inputs(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    tensors = [v for v in tree_leaves((args, kwargs)) if isinstance(v, Tensor)]
    device = next(iter([*module.parameters(), *tensors]), torch.empty(0)).device
    # Tokens stay on the host, so the input device may not be the compute device.
    device_type = "cuda" if torch.is_autocast_enabled("cuda") else device.type
    dtype = torch.is_autocast_enabled(device_type) and str(torch.get_autocast_dtype(device_type))
    return {
        "inputs": tree_map_only(Tensor, lambda t: t.detach().cpu().clone(), (args, kwargs)),
        "autocast": dtype.removeprefix("torch.") if dtype else None,
        "random_state": torch.get_rng_state(),
        "cuda_random_state": torch.cuda.get_rng_state() if device_type == "cuda" else None,
    }
