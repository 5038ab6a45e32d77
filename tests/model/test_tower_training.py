"""Training runs with each tower type, and with frozen layers."""

import json

import open_clip
import pytest
import timm
import tiny
import torch
import transformers

from clipld import InputError
from clipld.cli.main import run_command
from clipld.config.schema import FreezeConfig
from clipld.model.encoder import DualEncoder
from clipld.model.freezing import freeze_model

TOWER_CONFIGS = {
    "resnet": lambda _: {"vision": tiny.RESNET},
    "timm": lambda _: {"vision": tiny.TIMM},
    "bert": lambda directory: {"text": tiny.write_hf_text_tower(directory)},
    "mt5": lambda directory: {"text": tiny.write_hf_text_tower(directory, "mt5", d_ff=8, d_kv=4)},
}


def get_changed_names(model, result):
    initial, trained = (
        open_clip.create_model(model).state_dict(),
        tiny.read_weights(result.model_path),
    )
    return {name for name in initial if not torch.equal(initial[name], trained[name])}


@pytest.mark.parametrize("tower_type", TOWER_CONFIGS)
def test_tower_trains_and_reloads(train_model, val_directory, tmp_path, capsys, tower_type):
    model = tiny.write_model(tmp_path / "model", **TOWER_CONFIGS[tower_type](tmp_path / "hf"))
    max_steps = 30 if tower_type == "timm" else 60  # timm's is the slowest, and converges first
    # The ResNet is randomly initialized, so its BatchNorm statistics must be updated.
    flags = {"max_steps": max_steps, "lr": 2e-3, "strict": True, "update_bn_stats": True}
    result = train_model(model=model, val_data=val_directory, **flags)
    assert result.after["score"] > result.before["score"] + 20
    capsys.readouterr()
    argv = ["--model", str(result.model_path), "--val-data", str(val_directory), "--no-fast-path"]
    assert run_command("evaluate", [*argv, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == result.after


def test_pretrained_image_loads_both_trunks_and_normalization(train_model, tmp_path, monkeypatch):
    trunk = timm.create_model("test_vit")
    torch.save(trunk.state_dict(), tmp_path / "trunk.pth")
    registered = timm.models._registry._model_pretrained_cfgs["test_vit"]
    monkeypatch.setattr(registered, "file", str(tmp_path / "trunk.pth"))
    text = tiny.write_hf_text_tower(tmp_path / "hf")
    bert = transformers.AutoModel.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path / "hf")
    )
    bert.save_pretrained(tmp_path / "hf")
    model = tiny.write_model(tmp_path / "model", vision=tiny.TIMM, text=text)
    with pytest.raises(InputError, match="Remove --pretrained-image"):
        train_model(model=model, pretrained_image=True)

    (tmp_path / "model/open_clip_pytorch_model.bin").unlink()
    result = train_model(model=model, pretrained_image=True, lr=0)
    saved = open_clip.create_model(f"local-dir:{result.model_path}")
    assert torch.equal(saved.visual.trunk.pos_embed, trunk.pos_embed)
    assert tiny.are_weights_equal(
        saved.text.transformer.encoder.state_dict(), bert.encoder.state_dict()
    )
    assert tuple(saved.visual.preprocess_cfg["mean"]) == trunk.pretrained_cfg["mean"]


def test_locks_update_only_top_layers(train_model, model_name):
    result = train_model(lock_image=True, lock_image_unlocked_groups=2, lock_text=True)
    prefixes = ("visual.transformer.resblocks.2.", "visual.ln_post", "visual.proj", "logit_scale")
    assert get_changed_names(model_name, result) == {
        n for n in tiny.read_weights(result.model_path) if n.startswith(prefixes)
    }


def test_gradual_unfreezing_delays_lower_layers(train_model, model_name):
    flags = {"max_steps": 4, "lr_scheduler": "const", "visual_ld": 1, "val_fraction": 0}
    trained = tiny.read_weights(train_model(**flags, unfreeze_steps=3).model_path)
    initial = open_clip.create_model(model_name).state_dict()
    # An Adam step changes a weight by at most about the learning rate, 1e-3.
    assert (
        0 < (trained["visual.conv1.weight"] - initial["visual.conv1.weight"]).abs().max() < 1.5e-3
    )
    assert (trained["visual.proj"] - initial["visual.proj"]).abs().max() > 3e-3


def test_batch_norm_statistics_change_only_with_update_bn_stats(train_model, tmp_path):
    model = tiny.write_model(tmp_path / "model", vision=tiny.RESNET)
    assert get_changed_names(model, train_model(model=model, lr=0)) == set()
    assert "visual.bn1.running_mean" in get_changed_names(
        model, train_model(model=model, lr=0, update_bn_stats=True)
    )


@pytest.mark.parametrize("locked", [False, True])
def test_locked_tower_disables_dropout(tmp_path, locked):
    model = tiny.load_model(
        tiny.write_model(tmp_path / "model", text=tiny.write_hf_text_tower(tmp_path / "hf"))
    )
    eval_mode_modules = freeze_model(model.clip, FreezeConfig(lock_text=locked), pretrained=True)
    encoder = DualEncoder(model, torch.device("cpu"), True, eval_mode_modules).train()
    tokens = model.tokenizer(["a photo of red"])
    assert torch.equal(*encoder(tokens=tokens), *encoder(tokens=tokens)) == locked
