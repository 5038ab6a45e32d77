"""Selects the device, the autocast precision and the worker count. Weights are always fp32."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import joblib
import numpy as np
import torch
from torch import Tensor, nn

from clipld.errors import InputError, TrainingError, summarize_error
from clipld.runtime.allocator import cache_freed_memory
from clipld.runtime.launch import read_launch

logger = logging.getLogger(__name__)

MAX_DEFAULT_WORKERS = 8
MAX_FP32_EVALUATION_COST = 1e10  # images times parameters: 66 images for ViT-B/32
_DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp": torch.float16}
_PRECISION_ALIASES = {"amp_bfloat16": "amp_bf16", "bf16": "amp_bf16", "fp16": "amp"}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str  # a key of _DTYPES
    workers: int

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self, cache_casts: bool = False) -> torch.autocast:
        """Return an autocast context. `cache_casts` suits several passes on unchanged weights."""
        if cache_casts:
            torch.clear_autocast_cache()
        enabled = self.precision != "fp32"
        return torch.autocast(
            self.device.type, self.dtype if enabled else None, enabled, cache_casts
        )

    def with_evaluation_precision(self, image_count: int, model: nn.Module) -> "Hardware":
        """Use fp32 for small sets, where one misranked image matters, and for overflowing fp16."""
        cost = image_count * sum(p.numel() for p in model.parameters())
        use_fp32 = cost <= MAX_FP32_EVALUATION_COST or self.precision == "amp"
        return replace(self, precision="fp32") if use_fp32 else self

    def enable_optimizations(self) -> AbstractContextManager:
        """Return a context with the process-wide settings that speed up this device."""
        return _enable_tf32() if self.device.type == "cuda" else cache_freed_memory()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA guarantees that an asynchronous copy is safe if its source is then freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def seed_dropout(device: torch.device, *entropy: int) -> None:
    """Seed the host and `device`. torch.manual_seed is slow, since it seeds every backend."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def _enable_tf32() -> Iterator[None]:
    """Use TF32 for fp32 matrix products, unless the caller has set `fp32_precision`."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "none":
        yield
        return
    matmul.allow_tf32 = (
        True  # also sets `fp32_precision`; setting only that makes this getter raise
    )
    try:
        yield
    finally:
        matmul.allow_tf32, matmul.fp32_precision = False, "none"


def select_hardware(device_name: str, precision: str, workers: int | None = None) -> Hardware:
    """Resolve the values of --device, --precision and --workers."""
    device = _select_device(device_name)
    precision = _PRECISION_ALIASES.get(precision, precision)
    if precision == "auto":
        fallback = "amp" if device.type == "cuda" else "fp32"
        precision = "amp_bf16" if has_native_bf16(device) else fallback
    is_native = {"amp_bf16": has_native_bf16(device), "amp": device.type != "cpu"}
    if not is_native.get(precision, True):
        logger.warning(
            f"--precision {precision}: this {device.type} device emulates {_DTYPES[precision]}, "
            "which can be over 100 times slower than fp32. Use --precision auto."
        )
    if workers is None:  # on a CPU, workers would compete with the model for cores
        workers = 0 if device.type == "cpu" else get_default_worker_count()
    return Hardware(device, precision, workers)


def get_default_worker_count() -> int:
    """Share the CPUs that the affinity mask and cgroup quota allow among this host's ranks."""
    cpus_per_rank = joblib.cpu_count() // read_launch().local_world_size
    return max(0, min(MAX_DEFAULT_WORKERS, cpus_per_rank - 1))


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN's own check also accepts AVX-512 processors that only emulate bf16.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _select_device(name: str) -> torch.device:
    if name == "auto":
        name = _find_default_device()
    if name.startswith("cuda") and (launch := read_launch()).world_size > 1:
        has_own_gpu = "LOCAL_RANK" not in os.environ and torch.cuda.device_count() == 1
        name = f"cuda:{0 if has_own_gpu else launch.local_rank}"  # as with srun --gpus-per-task=1
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # each unavailable backend raises a different exception type
        message = f"--device {name} cannot be used ({summarize_error(error)}). Try --device auto."
        raise InputError(message) from None
    set_current_device(device := torch.device(name))
    return device


def _find_default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    is_single = read_launch().world_size == 1  # MPS has no collectives
    return "mps" if is_single and torch.backends.mps.is_available() else "cpu"


def set_current_device(device: torch.device) -> None:
    """Set this thread's CUDA device, so that pinning memory creates no context on GPU 0."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Also match the plain RuntimeError of torch's CPU allocator, cuBLAS and oneDNN."""
    pattern = "can't allocate memory|out of memory|ALLOC_FAILED|bad_alloc"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))
    )


@contextmanager
def translate_oom_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(f"Out of memory. {remedy}") from None
