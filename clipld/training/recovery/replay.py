"""Replays the failed module call of an incident, from its directory alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from clipld.errors import InputError, TrainingError
from clipld.model.encoder import TowerForward, get_named_modules
from clipld.model.fast.packing import Packing
from clipld.model.fp32 import Fp32Modules
from clipld.model.loading import create_random_model
from clipld.model.lora import merge_lora_weights
from clipld.runtime.device import select_hardware
from clipld.runtime.serialization import MANIFEST_FILE, load_state
from clipld.stability.diagnosis import Diagnosis
from clipld.stability.tracer import get_float_tensors, has_finite_values
from clipld.training.recovery.incident import FORMAT_NAME, FORMAT_VERSION


def replay_incident(directory: Path, device_name: str) -> Iterator[str]:
    """Yield each finding as a sentence. Raise TrainingError if the failure is not reproduced."""
    if not (directory / MANIFEST_FILE).is_file():
        raise InputError(f"{directory} is not an incident. Give a directory in a run's incidents/.")
    incident = load_state(directory, FORMAT_NAME, FORMAT_VERSION)
    diagnosis = Diagnosis.from_stored(incident["diagnosis"])
    yield f"Step {incident['step']} was NaN or infinite. {diagnosis}"
    if not (call := incident.get("call")):
        raise TrainingError(f"{directory} holds no module call to replay: no module failed.")

    device, name = select_hardware(device_name, "fp32").device, diagnosis.module
    clip = create_random_model(incident["architecture"]).to(device)
    clip.load_state_dict(merge_lora_weights(incident["weights"]), strict=False)
    towers = {t: TowerForward(clip, t, t in incident["fast_towers"]) for t in ("visual", "text")}
    modules = get_named_modules(clip, towers)
    Fp32Modules(modules, device).add_modules(incident["fp32_modules"])

    dtype_name = call["autocast"] or "float32"
    if not (stage := _replay_call(clip, modules[name], call, device, use_autocast=True)):
        raise TrainingError(
            f"Not reproduced: {name} is finite in {dtype_name} on this {device.type} device. "
            "Replay it on the type of device that the run used."
        )
    yield f"Reproduced: the {stage} pass of {name} is NaN or infinite in {dtype_name}."
    if call["autocast"]:
        fails = _replay_call(clip, modules[name], call, device, use_autocast=False)
        yield f"In float32 it is {'not finite either' if fails else 'finite'}."


def _replay_call(
    clip: nn.Module, module: nn.Module, call: Any, device: torch.device, use_autocast: bool
) -> str:
    """Return the non-finite pass, "forward" or "backward", or "" if both are finite."""

    def move_input(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor if isinstance(module, TowerForward) else tensor.to(device)
        return (tensor if use_autocast else tensor.float()).to(device, copy=True)

    args, kwargs = inputs = tree_map_only(Tensor, move_input, call["inputs"])
    if "packing" in kwargs.get("fast", {}):
        kwargs["fast"]["packing"] = Packing.from_stored(kwargs["fast"]["packing"]["packed"])
    leaves = [tensor.requires_grad_() for tensor in get_float_tensors(inputs)[:1]]
    # Cloned, since a module may modify its input in place.
    args, kwargs = tree_map_only(Tensor, lambda t: t.clone() if t.requires_grad else t, inputs)
    for name, submodule in clip.named_modules():
        submodule.training = name in call["in_training_mode"]
    clip.zero_grad()
    torch.set_rng_state(call["random_state"])
    if device.type == "cuda" and call["cuda_random_state"] is not None:
        torch.cuda.set_rng_state(call["cuda_random_state"])
    dtype = getattr(torch, call["autocast"]) if use_autocast and call["autocast"] else None
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        output = module(*args, **kwargs)
    if not has_finite_values(output):
        return "forward"
    if "gradient" not in call:
        return ""
    result = get_float_tensors(output)[0]
    result.backward(call["gradient"].to(result))
    is_finite = all(has_finite_values(t.grad) for t in (*leaves, *clip.parameters()))
    return "" if is_finite else "backward"
