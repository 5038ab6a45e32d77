"""Injects faults into complete runs, and checks the recovery and its diagnostics."""

import math
import shutil
from itertools import count

import numpy as np
import pytest
import tiny
import torch
from tiny import are_weights_equal, read_events, read_summary, read_weights

import clipld
from clipld.cli.main import run_command
from clipld.model.encoder import DualEncoder
from clipld.model.fast import blocks
from clipld.training.executors.eager import EagerExecutor


@pytest.fixture
def multiply_gradient(monkeypatch):
    """Multiply the gradient of the n-th loss computation by `get_factor(n)`."""

    def install_factor(get_factor):
        compute_loss, call_numbers = EagerExecutor._compute_loss, count(1)

        def compute_scaled_loss(*args):
            output = compute_loss(*args)
            if torch.is_grad_enabled():
                multiplier = get_factor(next(call_numbers))
                output.loss.register_hook(lambda gradient: gradient * multiplier)
            return output

        monkeypatch.setattr(EagerExecutor, "_compute_loss", compute_scaled_loss)

    return install_factor


def test_transient_nan_skips_one_step(train_model, multiply_gradient, caplog):
    multiply_gradient(lambda call: math.nan if call == 2 else 1)
    result = train_model(val_fraction=0)
    assert [event["skipped"] for event in read_events(result, "step")] == [
        False,
        True,
        False,
        False,
    ]
    assert (result.status, result.skipped_steps, result.selected_step) == ("completed", 1, 4)
    assert "Step 2 was NaN or infinite. The non-finite value did not recur" in caplog.text
    assert (
        run_command("replay", [str(result.folder / read_events(result, "incident")[0]["folder"])])
        == 1
    )


def test_skipped_step_does_not_update_batch_norm(train_model, tmp_path, multiply_gradient):
    multiply_gradient(lambda call: math.nan if call == 2 else 1)
    model = tiny.write_model(tmp_path / "model", vision=tiny.RESNET)
    result = train_model(model=model, update_bn_stats=True, val_fraction=0)
    assert read_weights(result.model_path)["visual.bn1.num_batches_tracked"] == 3


@pytest.mark.parametrize("spike_step", [1, 12])
def test_gradient_spike_is_clipped(train_model, multiply_gradient, spike_step):
    multiply_gradient(lambda call: 300 if call == spike_step else 1)
    steps = read_events(
        train_model(max_steps=60, batch_size=16, val_fraction=0, eval_every_n_steps=60), "step"
    )
    assert {event["step"] for event in steps if event["clipped"]} == {1, spike_step}
    spike, other_norms = (
        steps[spike_step - 1],
        [event["grad_norm"] for event in steps if event["step"] != spike_step],
    )
    assert spike["clip_limit"] < spike["grad_norm"] / 3
    assert (
        max(event["clip_limit"] for event in steps[2:])
        <= 2.5 * max(other_norms)
        < spike["grad_norm"]
    )
    norms = [steps[0][f"{tower}_grad_norm"] for tower in ("visual", "text", "other")]
    assert math.hypot(*norms) == pytest.approx(steps[0]["grad_norm"])


@pytest.mark.parametrize(
    "flags", [{}, {"no_fast_path": True}, {"accum_freq": 2, "grad_checkpointing": True}]
)
def test_fp16_overflow_is_diagnosed_replayed_and_repaired(
    train_model, class_directory, tmp_path, capsys, caplog, flags
):
    model, data = (
        tiny.write_overflowing_model(tmp_path / "m"),
        shutil.copytree(class_directory, tmp_path / "d"),
    )
    result = train_model(model=model, train_data=data, precision="amp", **flags)
    (incident,), (repair,) = read_events(result, "incident"), read_events(result, "repair")
    module_name = "visual.transformer.resblocks.1.mlp.c_proj"
    assert (incident["module"], incident["stage"], incident["layer"]) == (
        module_name,
        "forward",
        "block.1",
    )
    assert (repair["modules"], result.skipped_steps) == (module_name, 0)
    assert f"Step 1 is finite with {module_name} in fp32" in caplog.text

    directory = shutil.move(result.folder / incident["folder"], tmp_path / "incident")
    for path in (data, tmp_path / "m", result.folder):
        shutil.rmtree(path)
    capsys.readouterr()
    assert run_command("replay", [str(directory)]) == 0
    assert (
        f"pass of {module_name} is NaN or infinite in float16.\nIn float32 it is finite"
        in capsys.readouterr().out
    )


def test_repair_extends_to_every_overflowing_module(train_model, tmp_path):
    def scale_weights(state):  # the attention values overflow first, then the MLP
        state["transformer.resblocks.0.attn.in_proj_weight"][32:] *= 1e6
        state["transformer.resblocks.0.mlp.c_fc.weight"] *= 1e6

    model = tiny.edit_weights(tiny.write_model(tmp_path / "m"), scale_weights)
    result = train_model(model=model, precision="amp", lr=1e-6)
    block = "transformer.resblocks.0"
    assert read_events(result, "repair")[0]["modules"].startswith(f"{block}.attn, {block}.mlp")
    assert result.skipped_steps == 0
    assert run_command("replay", [str(next(result.folder.glob("incidents/*")))]) == 0


def test_mt5_tower_that_overflows_in_fp16_trains(train_model, val_directory, tmp_path):
    def scale_weights(state):
        for name in state:
            if name.endswith("DenseReluDense.wo.weight"):
                state[name] *= 1e5

    text = tiny.write_hf_text_tower(
        tmp_path / "hf", "mt5", d_ff=32, d_kv=8, num_hidden_layers=5, dropout_rate=0
    )
    model = tiny.edit_weights(tiny.write_model(tmp_path / "m", text=text), scale_weights)
    result = train_model(
        model=model, val_data=val_directory, precision="amp", max_steps=40, lr=2e-3
    )
    assert read_events(result, "repair")[0]["modules"].endswith("text tower")
    assert (result.skipped_steps, result.rollbacks) == (0, 0)
    assert result.last["score"] > result.before["score"] + 20


@pytest.mark.parametrize("block", [0, 2])
def test_overflow_is_replayed_with_backward_skip(train_model, tmp_path, block):
    def scale_weights(state):
        state[f"visual.transformer.resblocks.{block}.mlp.c_proj.weight"] *= 1e6

    model = tiny.edit_weights(tiny.write_model(tmp_path / "m", {"layers": 3}), scale_weights)
    result = train_model(model=model, precision="amp", backward_skip=0.75)
    assert result.skipped_steps == 0
    assert run_command("replay", [str(next(result.folder.glob("incidents/*")))]) == 0


def test_backward_pass_nan_is_replayed(train_model, tmp_path, monkeypatch, capsys):
    attend = blocks.compute_attention
    monkeypatch.setattr(
        blocks, "compute_attention", lambda q, *args: attend(q + (0 * q).sqrt(), *args)
    )
    with pytest.raises(clipld.TrainingError, match=r"NaN or infinite, after 3 rollbacks"):
        train_model(name="run", max_steps=2)
    incidents = sorted(tmp_path.glob("logs/run/incidents/*"))
    assert [directory.name[:4] for directory in incidents] == ["0001", "0007", "0008"]
    capsys.readouterr()
    assert run_command("replay", [str(incidents[0])]) == 0
    assert (
        "Reproduced: the backward pass of transformer.resblocks.0.attn" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"fp32_modules": "visual.*.1.mlp"},
        {"fp32_modules": "visual"},
        {"fp32_modules": "*.resblocks"},
    ],
)
def test_fp32_modules_flag_prevents_incident(train_model, tmp_path, flags):
    result = train_model(
        model=tiny.write_overflowing_model(tmp_path / "m"), precision="amp", **flags
    )
    assert not read_events(result, "incident")


@pytest.mark.parametrize("fast_path", [False, True])
def test_fp32_attention_flag_prevents_incident(train_model, tmp_path, fast_path):
    def scale_weights(state):
        state["visual.transformer.resblocks.0.attn.out_proj.weight"] *= 1e7

    flags = {
        "model": tiny.edit_weights(tiny.write_model(tmp_path / "m"), scale_weights),
        "precision": "amp",
    }
    assert read_events(train_model(**flags, fast_path=fast_path), "incident")
    assert not read_events(
        train_model(**flags, fast_path=fast_path, fp32_attention=True), "incident"
    )


def test_loss_scale_reduction_records_no_incident(train_model, tmp_path):
    model = tiny.write_model(tmp_path / "model", init_logit_scale=math.log(100))
    result = train_model(model=model, precision="amp")
    assert result.skipped_steps == 0
    assert not (result.folder / "incidents").exists()


@pytest.mark.parametrize("steps", [4, 40])
def test_collapse_is_rolled_back_without_validation_set(
    train_model, pretrained_model_name, caption_table, val_directory, caplog, steps
):
    flags = {"model": pretrained_model_name, "train_data": caption_table, "val_fraction": 0}
    flags |= {"max_steps": steps, "batch_size": 16}
    result = train_model(**flags, lr=0.2)
    rollback = read_events(result, "rollback")[0]
    assert (rollback["reason"], rollback["to_step"]) == ("collapse", 0)
    assert "the model collapsed" in rollback["message"]
    assert "Rolling back to step 0, with the learning rates scaled by 0.1." in caplog.text
    assert (result.status, result.steps, result.selected_step) == ("completed", steps, steps)

    # A rollback to step 0 restores all state, so the result is that of a run at the reduced rate.
    reference = train_model(**flags, lr=0.02)
    assert reference.rollbacks == result.rollbacks - 1
    actual, expected = read_weights(result.model_path), read_weights(reference.model_path)
    update_norm = tiny.compute_distance(tiny.load_initial_weights(pretrained_model_name), expected)
    assert tiny.compute_distance(actual, expected) < 1e-2 * update_norm
    assert train_model(model=result.model_path, val_data=val_directory, lr=0).before["score"] >= 50


def test_divergence_rolls_back_to_last_selected_weights(
    train_model, pretrained_model_name, multiply_gradient
):
    multiply_gradient(lambda call: -100 if 32 < call < 46 else 1)  # gradient ascent
    result = train_model(
        model=pretrained_model_name,
        max_steps=70,
        batch_size=32,
        val_fraction=0,
        eval_every_n_steps=30,
        lr=3e-3,
    )
    (rollback,) = read_events(result, "rollback")
    assert (rollback["reason"], rollback["to_step"]) == ("divergence", 30)
    assert read_events(result, "step")[-1]["loss"] < 2.5


@pytest.mark.parametrize(("lr", "cause"), [(1e4, "collapsed"), (1e30, "NaN")])
def test_train_raises_after_max_rollbacks(train_model, pretrained_model_name, tmp_path, lr, cause):
    with pytest.raises(clipld.TrainingError, match=rf"{cause}.*3 rollbacks.*Lower --lr"):
        train_model(
            model=pretrained_model_name,
            lr=lr,
            name="run",
            select="last",
            max_steps=30,
            batch_size=16,
        )
    run_directory = tmp_path / "logs/run"
    assert read_summary(run_directory).items() >= {"status": "failed", "rollbacks": 3}.items()
    assert are_weights_equal(
        read_weights(run_directory / "model"), tiny.load_initial_weights(pretrained_model_name)
    )
    assert len(list(run_directory.glob("incidents/*"))) <= 3


@pytest.mark.parametrize(
    "case",
    ["two classes", "noisy captions", "small batches", "random projection", "small clip norm"],
)
def test_stable_run_triggers_no_rollback(
    train_model, pretrained_model_name, class_directory, tmp_path, case
):
    rows, rng = tiny.make_caption_rows(class_directory), np.random.default_rng(0)
    rows = [(class_directory / image, caption) for image, caption in rows]
    flags = {"model": pretrained_model_name, "max_steps": 80, "batch_size": 16, "val_fraction": 0}
    if case == "two classes":
        rows = [(image, image.parent.name) for image, _ in rows[:80]]
    elif case == "random projection":
        state = tiny.load_initial_weights(pretrained_model_name)
        state["visual.proj"], state["text_projection"] = torch.randn(32, 16), torch.randn(16, 16)
        model = tiny.write_model(tmp_path / "m", quick_gelu=True)
        flags |= {"model": tiny.edit_weights(model, lambda old: old.update(state)), "lr": 1e-5}
    else:
        rows = [
            (image, caption if rng.random() < 0.5 else rng.choice(rows)[1])
            for image, caption in rows
        ]
        flags |= {
            "small batches": {"batch_size": 2},
            "small clip norm": {"grad_clip_norm": 1e-6},
        }.get(case, {})
    result = train_model(**flags, train_data=tiny.write_table(tmp_path / "t.csv", rows))
    assert (result.rollbacks, result.skipped_steps, result.selected_step) == (0, 0, 80)


@pytest.mark.parametrize("vision", [{}, tiny.RESNET])
def test_negligible_lr_leaves_weights_unchanged(train_model, tmp_path, vision):
    model = tiny.write_model(tmp_path / "m", vision=vision, init_logit_scale=math.log(117))
    result = train_model(model=model, lr=1e-12, val_fraction=0, min_temperature=0)
    torch.testing.assert_close(
        read_weights(result.model_path), dict(tiny.load_initial_weights(model)), atol=1e-9, rtol=0
    )


def limit_microbatch_size(monkeypatch, max_size):
    forward = DualEncoder.forward

    def forward_with_limit(self, images=None, tokens=None):
        if images is not None and images.dtype == torch.uint8 and len(images) > max_size:
            torch.empty(1 << 60, dtype=torch.uint8)  # raises the CPU allocator's error
        return forward(self, images, tokens)

    monkeypatch.setattr(DualEncoder, "forward", forward_with_limit)


@pytest.mark.parametrize("val_fraction", [0, 0.3])
def test_oom_halves_microbatch_and_keeps_update(
    train_model, model_name, monkeypatch, caplog, val_fraction
):
    flags = {
        "opt": "timm/sgd",
        "lr": 0.05,
        "batch_size": 18,
        "val_fraction": val_fraction,
        "select": "last",
    }
    expected = read_weights(train_model(**flags).model_path)
    limit_microbatch_size(monkeypatch, max_size=5)
    result = train_model(**flags)
    assert [event["chunk_size"] for event in read_events(result, "out_of_memory")] == [9, 5]
    assert "Out of memory: continuing with a microbatch size of 5" in caplog.text
    update = tiny.compute_distance(expected, tiny.load_initial_weights(model_name))
    assert tiny.compute_distance(read_weights(result.model_path), expected) < 1e-3 * update


def test_oom_at_microbatch_size_1_raises_with_remedy(train_model, monkeypatch):
    limit_microbatch_size(monkeypatch, max_size=0)
    with pytest.raises(clipld.TrainingError, match="--grad-checkpointing"):
        train_model()
