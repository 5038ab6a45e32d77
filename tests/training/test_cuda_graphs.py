"""The static step on the CPU and the meta device, and its CUDA graphs on a GPU."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from clipld.data.collation import Microbatch
from clipld.data.loader import Batch, BatchShape
from clipld.data.sampler import ClassPrompts
from clipld.losses.contrastive import build_contrastive_loss
from clipld.model.encoder import DualEncoder
from clipld.runtime.device import Hardware
from clipld.runtime.distributed import Ranks
from clipld.training.batch_norm import BatchNormState
from clipld.training.executors.cuda_graph import CudaGraphExecutor
from clipld.training.executors.eager import EagerExecutor
from clipld.training.executors.static_step import MAX_TEXT_SHAPES, StaticStep
from clipld.training.step import TrainStep

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
CPU = Hardware(torch.device("cpu"), "fp32", 0)
GPU_FLAGS = {"device": "cuda", "cuda_graphs": True, "image_cache": "device"}
SIGLIP_TEXT = {"no_causal_mask": True, "pool_type": "last"}


def write_model(kind, directory):
    if kind == "siglip":
        return tiny.write_model(directory, text=SIGLIP_TEXT, init_logit_bias=-10)
    vision = {"resnet": tiny.RESNET, "timm": tiny.TIMM}.get(kind, {})
    return tiny.write_model(directory, vision, {"context_length": 40}, quick_gelu=True)


def make_batch(model, step, max_words, size=12, class_count=3):
    rng, words = np.random.default_rng(step), ["a", "photo", "of", *tiny.COLORS]
    lengths = rng.integers(1, max_words + 1, size + class_count)
    tokens = model.tokenizer([" ".join(rng.choice(words, length)) for length in lengths])
    images = torch.from_numpy(rng.integers(256, size=(size, *model.image_shape), dtype=np.uint8))
    microbatch = Microbatch(
        images, tokens[:size], torch.tensor(rng.integers(8, size=(size, 2))), [""] * size
    )
    classes = ClassPrompts(tokens[size:], torch.arange(6, 6 + class_count))
    return Batch(step, BatchShape(size, 1, 1), classes, [microbatch], list)


def build_steps(model, fast_path=True):
    encoder = DualEncoder(model, CPU.device, fast_path)
    loss = build_contrastive_loss(model.clip, 0.025, Ranks())
    eager = EagerExecutor(encoder, loss, BatchNormState(encoder, Ranks()), CPU, Ranks(), 0)
    return StaticStep(eager), eager


def pop_gradient(model):
    gradient = torch.cat([p.grad.flatten() for p in model.clip.parameters() if p.grad is not None])
    model.clip.zero_grad()
    return gradient


@pytest.mark.parametrize("kind", ["clip", "siglip", "stock"])
def test_padded_step_gives_unpadded_gradient(tmp_path, kind):
    model = tiny.load_model(write_model(kind, tmp_path))
    static, eager = build_steps(model, fast_path=kind != "stock")
    for step, max_words in enumerate([1, 3, 2, 9, 1, 60, 4]):
        batch = make_batch(model, step, max_words)
        expected_output, expected = eager.run_forward_backward(batch, 12, 4.0), pop_gradient(model)
        assert static.load_inputs(batch, 4.0)
        torch.testing.assert_close(static.run_forward_backward(), expected_output)
        assert (pop_gradient(model) - expected).norm() < 1e-4 * expected.norm()


def test_buffers_are_fixed_and_have_few_shapes(tmp_path):
    model = tiny.load_model(write_model("clip", tmp_path))
    static, buffers, fit_count = build_steps(model)[0], {}, 0
    for step in range(40):
        fit_count += static.load_inputs(make_batch(model, step, step + 1, size=64), 1.0)
        addresses = [x.data_ptr() for x in tree_leaves(static.buffers) if torch.is_tensor(x)]
        assert buffers.setdefault(static.buffers.text.shape, addresses) == addresses
    assert len(buffers) == MAX_TEXT_SHAPES
    assert MAX_TEXT_SHAPES < fit_count < 40  # batches beyond the last bucket run eagerly


def test_checkpointed_static_step_updates_batch_norm_once(tmp_path):
    model = tiny.load_model(write_model("resnet", tmp_path))
    static, layer = build_steps(model)[0], model.clip.visual.layer1
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    static.load_inputs(make_batch(model, 0, 5), 1.0)
    static.run_forward_backward()
    assert layer[0].bn1.num_batches_tracked == 1


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_static_step_runs_on_meta_device(tmp_path, monkeypatch, kind):
    """A meta tensor has no data, so any read by the host would raise."""
    model = tiny.load_model(write_model(kind, tmp_path))
    encoder = build_steps(model)[1].model.to(meta := torch.device("meta"))
    encoder.device, encoder._mean, encoder._std = (
        meta,
        encoder._mean.to(meta),
        encoder._std.to(meta),
    )
    monkeypatch.setattr(Hardware, "autocast", lambda _: nullcontext())  # unavailable on meta
    loss, batch_norm = (
        build_contrastive_loss(model.clip, 0, Ranks()),
        BatchNormState(encoder, Ranks()),
    )
    static = StaticStep(
        EagerExecutor(encoder, loss, batch_norm, Hardware(meta, "fp32", 0), Ranks(), 0)
    )
    static.load_inputs(make_batch(model, 0, 5), 1.0)
    assert static.run_forward_backward().loss.is_meta
    assert all(parameter.grad.is_meta for parameter in encoder.parameters())


@pytest.fixture
def replay_counts(monkeypatch):
    """The number of graph replays in each step."""
    counts, replay, run_step = [], torch.cuda.CUDAGraph.replay, TrainStep.run_step

    def count_replay(self):
        counts[-1] += 1
        replay(self)

    def start_count(self, batch):
        counts.append(0)
        return run_step(self, batch)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_replay)
    monkeypatch.setattr(TrainStep, "run_step", start_count)
    return counts


def assert_matches_eager_run(train_model, flags, tolerance=0.02):
    flags = GPU_FLAGS | {"max_steps": 12, "select": "last", "eps": 1e-3} | flags
    eager, graphed = (train_model(**flags | {"cuda_graphs": enabled}) for enabled in (False, True))
    expected, actual = (tiny.read_weights(result.model_path) for result in (eager, graphed))
    update = tiny.compute_distance(tiny.load_initial_weights(flags["model"]), expected)
    assert tiny.compute_distance(actual, expected) < tolerance * update
    return graphed


@requires_cuda
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("clip", {}),
        ("clip", {"precision": "amp_bf16"}),
        ("clip", {"precision": "amp"}),
        ("clip", {"quick": True}),
        ("clip", {"lora_rank": 2, "unfreeze_steps": 6}),
        ("clip", {"grad_checkpointing": True}),
        ("clip", {"lock_image": True, "augment": False, "max_steps": 24}),
        ("clip", {"lock_text": True, "grad_clip_norm": 0.01}),
        ("clip", {"fast_path": False}),
        ("siglip", {}),
        ("timm", {}),
        ("resnet", {"update_bn_stats": True, "grad_checkpointing": True}),
    ],
)
def test_graphs_give_eager_update(train_model, caption_table, tmp_path, replay_counts, kind, flags):
    flags = flags | {"model": write_model(kind, tmp_path / "m"), "train_data": caption_table}
    assert_matches_eager_run(train_model, flags, 0.1 if "precision" in flags else 0.02)
    assert replay_counts[-1] == 3  # the passes, the norms and the update


@requires_cuda
def test_replay_draws_dropout_of_its_step(train_model, tmp_path, replay_counts):
    model = tiny.write_model(tmp_path / "m", tiny.TIMM | {"timm_drop": 0.5})
    assert_matches_eager_run(train_model, {"model": model})
    assert replay_counts[-1] == 3


@requires_cuda
def test_hf_text_tower_runs_eagerly_without_warning(train_model, tmp_path, replay_counts, caplog):
    model = tiny.write_model(tmp_path / "m", text=tiny.write_hf_text_tower(tmp_path / "hf"))
    assert train_model(model=model, **GPU_FLAGS, precision="auto").skipped_steps == 0
    assert not any(replay_counts) and "CUDA graph" not in caplog.text


@requires_cuda
def test_out_of_memory_releases_cache_and_graph_before_halving(
    train_model, model_name, monkeypatch, replay_counts
):
    run_forward_backward, failures = CudaGraphExecutor.run_forward_backward, [1, 1]

    def fail_twice(self, batch, *args):
        if batch.step == 14 and failures and failures.pop():
            raise torch.OutOfMemoryError
        return run_forward_backward(self, batch, *args)

    monkeypatch.setattr(CudaGraphExecutor, "run_forward_backward", fail_twice)
    result = assert_matches_eager_run(train_model, {"model": model_name, "max_steps": 20})
    assert (replay_counts[-7], replay_counts[-1], failures) == (3, 0, [])
    assert not tiny.read_events(result, "out_of_memory")


@requires_cuda
@pytest.mark.parametrize(
    "fault", ["sync", "host_random", "capture_sync", "capture_error", "mismatch"]
)
def test_uncapturable_step_warns_once_and_runs_eagerly(
    train_model, model_name, monkeypatch, caplog, replay_counts, fault
):
    run_forward_backward = StaticStep.run_forward_backward

    def run_with_fault(self):
        output, is_capturing = run_forward_backward(self), torch.cuda.is_current_stream_capturing()
        if fault == "sync" or (fault == "capture_sync" and is_capturing):
            output.loss.item()
        elif fault == "capture_error" and is_capturing:
            raise torch.OutOfMemoryError
        elif fault == "host_random":
            torch.rand(1)
        elif fault == "mismatch" and is_capturing:
            torch._foreach_mul_([p.grad for p in self.eager.model.parameters()], 2)
        return output

    monkeypatch.setattr(StaticStep, "run_forward_backward", run_with_fault)
    assert_matches_eager_run(train_model, {"model": model_name})
    assert caplog.text.count("cannot run as a CUDA graph") == 1
    assert replay_counts[-1] == 0
    assert torch.rand(2, device="cuda").isfinite().all()  # the generator has left capture mode


@requires_cuda
def test_graph_is_captured_again_after_repair(train_model, tmp_path, replay_counts):
    model = tiny.write_overflowing_model(tmp_path / "m")
    result = train_model(model=model, **GPU_FLAGS, precision="amp", max_steps=8)
    assert (len(tiny.read_events(result, "repair")), result.skipped_steps) == (1, 0)
    assert replay_counts[-1] == 3


@requires_cuda
def test_graphs_survive_skipped_steps_and_rollback(
    train_model, model_name, monkeypatch, replay_counts
):
    def inject_nan(executor_class):
        run_forward_backward = executor_class.run_forward_backward

        def run_with_nan(self, batch, *args):
            output = run_forward_backward(self, batch, *args)
            is_first_try = len(replay_counts) % 20 <= 8 and 3 <= batch.step < 8
            return output._replace(loss=output.loss * torch.nan) if is_first_try else output

        monkeypatch.setattr(executor_class, "run_forward_backward", run_with_nan)

    inject_nan(EagerExecutor)
    inject_nan(CudaGraphExecutor)
    result = assert_matches_eager_run(train_model, {"model": model_name, "val_frequency": 0})
    assert (result.rollbacks, result.skipped_steps, replay_counts[-1]) == (1, 5, 3)


@requires_cuda
def test_graphed_run_resumes(train_model, model_name, monkeypatch, replay_counts):
    flags = {
        **GPU_FLAGS,
        "max_steps": 12,
        "select": "last",
        "eps": 1e-3,
        "save_every_n_steps": 5,
    }
    expected, run_step = tiny.read_weights(train_model(**flags).model_path), TrainStep.run_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            TrainStep, "run_step", lambda self, b: run_step(self, b) if b.step < 7 else 1 / 0
        )
        train_model(**flags, name="run", resume="latest")
    actual = tiny.read_weights(train_model(**flags, name="run", resume="latest").model_path)
    update = tiny.compute_distance(tiny.load_initial_weights(model_name), expected)
    assert tiny.compute_distance(actual, expected) < 0.02 * update
    assert replay_counts[-1] == 3
