import os

import pytest
import torch

from clipld.runtime import device
from clipld.runtime.device import Hardware, get_default_worker_count, select_hardware

CUDA = Hardware(torch.device("cuda"), "fp32", 0)  # its TF32 context needs no GPU


@pytest.mark.parametrize(
    ("device_name", "has_native_bf16", "expected"),
    [
        ("cpu", True, "amp_bf16"),
        ("cpu", False, "fp32"),
        ("cuda", True, "amp_bf16"),
        ("cuda", False, "amp"),
    ],
)
def test_auto_precision_depends_on_native_bf16(monkeypatch, device_name, has_native_bf16, expected):
    monkeypatch.setattr(device, "_select_device", torch.device)
    monkeypatch.setattr(device, "has_native_bf16", lambda _: has_native_bf16)
    assert select_hardware(device_name, "auto").precision == expected


@pytest.mark.parametrize("alias", ["amp_bf16", "amp_bfloat16", "bf16"])
def test_emulated_bf16_logs_warning(monkeypatch, caplog, alias):
    monkeypatch.setattr(device, "has_native_bf16", lambda _: False)
    assert select_hardware("cpu", alias).precision == "amp_bf16"
    assert "100 times slower" in caplog.text


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="requires CPU affinity")
def test_default_worker_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    allowed_cpus = os.sched_getaffinity(0)
    assert get_default_worker_count() <= len(allowed_cpus) - 1
    os.sched_setaffinity(0, {min(allowed_cpus)})
    try:
        assert get_default_worker_count() == 0
    finally:
        os.sched_setaffinity(0, allowed_cpus)


@pytest.mark.parametrize(
    ("cpu_count", "local_world_size", "expected"),
    [(4, 1, 3), (16, 1, 8), (16, 4, 3), (16, 8, 1), (2, 4, 0)],
)
def test_default_worker_count_divides_cpus_among_local_ranks(
    monkeypatch, cpu_count, local_world_size, expected
):
    monkeypatch.setattr("joblib.cpu_count", lambda: cpu_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_world_size))
    monkeypatch.setattr(device, "_select_device", torch.device)
    assert select_hardware("cuda", "fp32").workers == expected
    assert select_hardware("cuda", "fp32", workers=5).workers == 5
    assert select_hardware("cpu", "fp32").workers == 0


def test_tf32_is_enabled_only_within_context():
    matmul = torch.backends.cuda.matmul
    with pytest.raises(KeyboardInterrupt), CUDA.enable_optimizations():
        assert (matmul.fp32_precision, matmul.allow_tf32) == ("tf32", True)
        raise KeyboardInterrupt
    assert (matmul.fp32_precision, matmul.allow_tf32) == ("none", False)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize(
    "backend", [torch.backends, torch.backends.cuda.matmul], ids=["global", "matmul"]
)
def test_tf32_context_keeps_explicit_fp32_precision(backend, precision):
    matmul = torch.backends.cuda.matmul
    backend.fp32_precision = precision
    try:
        with CUDA.enable_optimizations():
            assert matmul.fp32_precision == precision
        assert backend.fp32_precision == matmul.fp32_precision == precision
    finally:
        backend.fp32_precision = "none"
    assert matmul.fp32_precision == "none"


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "world_size", "expected"),
    [
        (True, True, 1, "cuda"),
        (False, True, 1, "mps"),
        (False, True, 2, "cpu"),
        (False, False, 1, "cpu"),
    ],
)
def test_auto_device_prefers_cuda_then_mps(monkeypatch, has_cuda, has_mps, world_size, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    assert device._find_default_device() == expected
