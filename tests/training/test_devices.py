"""Device-dependent behaviour of the step: synchronization, compilation and precision."""

import pytest
import tiny
import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode

from clipld.model.encoder import TowerForward
from clipld.runtime import device as device_module
from clipld.training.executors.eager import EagerExecutor
from clipld.training.step import TrainStep

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
SGD_FLAGS = {"opt": "timm/sgd", "lr": 0.05, "val_fraction": 0}


class FloatReadCounter(TorchFunctionMode):
    """Counts host reads of float tensors. Tokens and ids, which stay on the host, are integers."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "numpy", "__float__", "__int__", "__bool__"):
            self.count += args[0].is_floating_point()
        return func(*args, **kwargs or {})


def record_after_each_step(monkeypatch, get_value):
    values, run_step = [], TrainStep.run_step

    def run_and_record(self, batch):
        report = run_step(self, batch)
        values.append(get_value())
        return report

    monkeypatch.setattr(TrainStep, "run_step", run_and_record)
    return values


def test_finite_step_reads_from_device_once(train_model, monkeypatch):
    with FloatReadCounter() as counter:
        counts = record_after_each_step(monkeypatch, lambda: counter.count)
        train_model(max_steps=6, accum_freq=2, val_fraction=0, val_frequency=0, no_augment=True)
    assert torch.tensor(counts).diff().tolist() == [1] * 5


@requires_cuda
@pytest.mark.parametrize("augment", [True, False])
def test_eager_passes_never_synchronize(train_model, monkeypatch, augment):
    run_forward_backward = EagerExecutor.run_forward_backward

    def run_without_sync(self, batch, *args):
        images = batch.buffered[0].images
        assert images.dtype == torch.uint8 and (images.is_cuda if augment else images.is_pinned())
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run_forward_backward(self, batch, *args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(EagerExecutor, "run_forward_backward", run_without_sync)
    flags = {"device": "cuda", "precision": "auto", "image_cache": "device", "augment": augment}
    result = train_model(**flags, accum_freq=2, quick=True)
    assert result.skipped_steps == 0


@requires_cuda
def test_gpu_update_matches_cpu_update(train_model, model_name):
    results = (train_model(**SGD_FLAGS, augment=False, device=name) for name in ("cpu", "cuda"))
    cpu, gpu = (tiny.read_weights(result.model_path) for result in results)
    update = tiny.compute_distance(tiny.load_initial_weights(model_name), cpu)
    assert tiny.compute_distance(cpu, gpu) < 0.05 * update


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_match_eager_at_any_caption_length(
    train_model, class_directory, tmp_path, monkeypatch, device
):
    if device == "cpu":  # the same tracing and autograd, without minutes of C++ compilation
        compile_function = torch.compile
        monkeypatch.setattr(
            torch,
            "compile",
            lambda f, **k: compile_function(f, dynamic=k.get("dynamic"), backend="aot_eager"),
        )
    model = tiny.write_model(tmp_path / "m", {"layers": 1}, {"layers": 2}, quick_gelu=True)
    rows = enumerate(tiny.make_caption_rows(class_directory))
    rows = [(image, f"{n % 7} {text}" + " very" * (n**2 % 11)) for n, (image, text) in rows]
    flags = SGD_FLAGS | {"model": model, "image_root": class_directory, "device": device}
    flags |= {"train_data": tiny.write_table(tmp_path / "long.csv", rows), "max_steps": 12}
    expected = tiny.read_weights(train_model(**flags).model_path)

    initial_count = counters["stats"]["unique_graphs"]
    graph_counts = record_after_each_step(monkeypatch, lambda: counters["stats"]["unique_graphs"])
    actual = tiny.read_weights(train_model(**flags, torchcompile=True).model_path)
    assert graph_counts[0] - initial_count >= 3
    assert graph_counts[-1] == graph_counts[0]
    update = tiny.compute_distance(tiny.load_initial_weights(model), expected)
    assert tiny.compute_distance(actual, expected) < (1e-3 if device == "cpu" else 0.05) * update


def test_fp32_repair_applies_to_compiled_and_checkpointed_blocks(
    train_model, tmp_path, monkeypatch
):
    compile_function = torch.compile  # the same tracing, without the slow C++ compiler
    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile_function(f, dynamic=True, backend="eager")
    )
    flags = {"grad_checkpointing": True, "accum_freq": 2, "precision": "amp", "torchcompile": True}
    model = tiny.write_overflowing_model(tmp_path / "m")
    result = train_model(model=model, backward_skip=0.5, lock_text=True, max_steps=3, **flags)
    assert [len(tiny.read_events(result, kind)) for kind in ("repair", "incident")] == [1, 1]
    assert result.skipped_steps == 0
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0  # otherwise later weight casts would be stale


@pytest.mark.parametrize(
    ("precision", "max_fp32_cost", "expected"),
    [("amp_bf16", 0, torch.bfloat16), ("amp_bf16", 1e10, torch.float32), ("amp", 0, torch.float32)],
)
def test_only_large_validation_sets_select_in_bf16(
    train_model, monkeypatch, precision, max_fp32_cost, expected
):
    monkeypatch.setattr(device_module, "MAX_FP32_EVALUATION_COST", max_fp32_cost)
    dtypes, forward = set(), TowerForward.forward

    def record_dtype(self, inputs):
        embeddings = forward(self, inputs)
        if inputs.ndim == 4 and len(inputs) == 8 and not self.training:
            dtypes.add(embeddings.dtype)
        return embeddings

    monkeypatch.setattr(TowerForward, "forward", record_dtype)
    train_model(precision=precision, max_steps=1)
    assert dtypes == {expected, torch.float32}  # the reported scores are always in fp32
