import json

import pytest
import tiny
import torch

from clipld.cli.main import run_command

TOWER_CONFIGS = {
    "vit": lambda _: {},
    "resnet": lambda _: {"vision": tiny.RESNET},
    "timm and bert": lambda path: {"vision": tiny.TIMM, "text": tiny.write_hf_text_tower(path)},
}
LORA_FLAGS = {"lora_rank": 2, "select": "last"}


@pytest.mark.parametrize("tower_type", TOWER_CONFIGS)
def test_saved_model_has_merged_low_rank_updates(
    train_model, val_directory, tmp_path, capsys, tower_type
):
    model = tiny.write_model(tmp_path / "m", **TOWER_CONFIGS[tower_type](tmp_path / "hf"))
    result = train_model(
        **LORA_FLAGS, model=model, val_data=val_directory, lr=1e-2, visual_ld=1, text_ld=1
    )
    initial, tuned = tiny.load_initial_weights(model), tiny.read_weights(result.model_path)
    assert tuned.keys() == initial.keys()
    changes = {n: tuned[n] - initial[n] for n in initial if not torch.equal(tuned[n], initial[n])}
    del changes["logit_scale"]
    assert {name.startswith("visual.") for name in changes} == {True, False}
    ranks = {int(torch.linalg.matrix_rank(c.flatten(1), rtol=1e-2)) for c in changes.values()}
    assert ranks <= {1, 2}
    capsys.readouterr()
    run_command(
        "evaluate", tiny.format_flags(model=result.model_path, val_data=val_directory, json=True)
    )
    assert json.loads(capsys.readouterr().out) == result.after


def test_adapters_follow_layer_decay_and_locks_on_fast_path(train_model, model_name, capsys):
    flags = LORA_FLAGS | {"visual_lr": 0.05, "visual_ld": 0.5, "lock_text": True, "opt": "timm/sgd"}
    fast, stock = train_model(**flags), train_model(**flags, no_fast_path=True)
    assert "fast path: visual, text" in capsys.readouterr().out
    plan = {
        (row["tower"], row["layer"]): row["lr"]
        for row in tiny.read_events(fast, "start")[0]["plan"]
    }
    assert plan == {
        **{("visual", f"block.{k}"): 0.05 * 0.5 ** (3 - k) for k in range(3)},
        ("visual", "head"): 0.05,
        ("other", "all"): 1e-3,
    }
    initial, tuned = tiny.load_initial_weights(model_name), tiny.read_weights(fast.model_path)
    qkv_name = "visual.transformer.resblocks.0.attn.in_proj_weight"
    assert not torch.equal(tuned[qkv_name], initial[qkv_name])
    assert tiny.compute_distance(
        tuned, tiny.read_weights(stock.model_path)
    ) < 1e-3 * tiny.compute_distance(tuned, initial)


def test_rollback_restores_adapters(train_model, pretrained_model_name, caption_table):
    flags = {
        "train_data": caption_table,
        "val_data": caption_table,
        "max_steps": 30,
        "batch_size": 16,
    }
    result = train_model(**LORA_FLAGS, model=pretrained_model_name, lr=1, **flags)
    assert result.rollbacks
    assert result.last["score"] > result.before["score"] - 10


def test_incident_replays_with_adapters(train_model, tmp_path):
    result = train_model(
        **LORA_FLAGS, model=tiny.write_overflowing_model(tmp_path / "m"), precision="amp"
    )
    assert result.skipped_steps == 0
    assert run_command("replay", [str(next(result.folder.glob("incidents/*")))]) == 0
