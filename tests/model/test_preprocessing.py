"""A model is loaded, and saved, with the config and preprocessing that its weights need."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest
import tiny
import torch

import clipld
from clipld.config.schema import ModelConfig
from clipld.model import loading, reload_check
from clipld.model.preprocessing import apply_weights_config


@pytest.fixture
def registered_name(tmp_path):
    (tmp_path / "tiny-named.json").write_text(json.dumps(tiny.make_architecture()))
    open_clip.add_model_config(tmp_path / "tiny-named.json")
    return "tiny-named"


def test_checkpoint_file_gets_preprocessing_of_some_tag_for_every_name(tmp_path):
    for name in {name for name, _ in open_clip.list_pretrained()}:
        config = ModelConfig(name, str(tmp_path / "epoch_3.pt"))
        preprocess, source = apply_weights_config(config, {})
        tag = open_clip.get_pretrained_cfg(name, source.split()[4])
        assert all(json.dumps(tag.get(k, v)) == json.dumps(v) for k, v in preprocess.items()), name
    preprocess = apply_weights_config(ModelConfig("ViT-B-16-SigLIP", "epoch_3.pt"), {})[0]
    assert (preprocess["mean"], preprocess["resize_mode"]) == ([0.5] * 3, "squash")
    assert "the commonest" in apply_weights_config(ModelConfig("ViT-L-14", "epoch_3.pt"), {})[1]


def test_preprocessing_flags_reach_plan_and_saved_model(train_model, capsys):
    flags = {"image_mean": 0.5, "image_std": [0.2, 0.3, 0.4], "image_resize_mode": "squash"}
    result = train_model(**flags, image_interpolation="bilinear")
    saved = open_clip.get_model_preprocess_cfg(
        open_clip.create_model(f"local-dir:{result.model_path}")
    )
    assert (saved["mean"], saved["std"]) == ([0.5] * 3, [0.2, 0.3, 0.4])
    assert (saved["resize_mode"], saved["interpolation"]) == ("squash", "bilinear")
    assert "resize mode squash, bilinear, mean 0.5 0.5 0.5" in capsys.readouterr().out


def test_copied_weights_file_keeps_its_config(train_model, registered_name, tmp_path):
    result = train_model(force_image_size=48, image_mean=0.25, siglip=True)
    file = shutil.copy(
        result.model_path / "open_clip_model.safetensors", tmp_path / "w.safetensors"
    )
    copied = tiny.load_model(registered_name, pretrained=str(file))
    original, images = tiny.load_model(str(result.model_path)), torch.randn(2, 3, 48, 48)
    assert torch.equal(copied.clip.encode_image(images), original.clip.encode_image(images))
    assert (copied.image_shape, list(copied.preprocess["mean"])) == ((3, 48, 48), [0.25] * 3)


def test_checkpoint_with_logit_bias_trains_with_sigmoid_loss(
    train_model, registered_name, tmp_path, capsys
):
    torch.save({"state_dict": tiny.build_model(init_logit_bias=-7).state_dict()}, tmp_path / "e.pt")
    result = train_model(model=registered_name, pretrained=tmp_path / "e.pt")
    assert "sigmoid" in capsys.readouterr().out
    bias = open_clip.create_model(f"local-dir:{result.model_path}").logit_bias
    assert bias.item() == pytest.approx(-7, abs=0.01)


def test_hub_mammut_in_fork_format_is_rejected(tmp_path, monkeypatch):
    config = tiny.make_architecture(text={"cross_attn_ratio": 2, "does_full_decoding": True})
    (file := tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    monkeypatch.setattr(loading, "download_pretrained_from_hf", lambda *_, **__: file)
    with pytest.raises(clipld.InputError, match="caption decoder"):
        tiny.load_model("hf-hub:org/mammut")


def write_timm_model(directory, name, **kwargs):
    vision = {"timm_model_name": name, "timm_pool": "avg", "image_size": 64}
    return tiny.write_model(directory, vision | {"timm_model_kwargs": {"img_size": 64, **kwargs}})


TIMM_SIZES = {
    "swin_tiny_patch4_window7_224": {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 1]},
    "vit_relpos_small_patch16_224": {"embed_dim": 16, "depth": 1, "num_heads": 1},
}


@pytest.mark.parametrize("name", TIMM_SIZES)
def test_resized_timm_tower_reloads_at_its_size(train_model, tmp_path, name):
    model = write_timm_model(tmp_path / "m", name, **TIMM_SIZES[name])
    result = train_model(model=model, force_image_size=96, max_steps=1, val_fraction=0)
    reloaded = open_clip.create_model(f"local-dir:{result.model_path}")
    assert reloaded.encode_image(torch.zeros(1, 3, 96, 96)).isfinite().all()


def test_model_that_would_not_reload_fails_before_training(train_model, tmp_path, monkeypatch):
    monkeypatch.setattr(reload_check, "_list_trunk_sizes", lambda _: [{}])
    with pytest.raises(clipld.InputError, match="not load and run at size 96 x 96"):
        train_model(model=tiny.write_model(tmp_path / "m", tiny.TIMM), force_image_size=96)
    assert not Path(tmp_path, "logs").exists()


@pytest.mark.parametrize(("count", "is_valid"), [(3, True), (4, False), (99, False)])
def test_unlocked_count_must_freeze_something(train_model, count, is_valid):
    flags = {"lock_text": True, "lock_text_unlocked_layers": count, "dry_run": True}
    if is_valid:
        assert train_model(**flags) is None
    else:
        with pytest.raises(clipld.InputError, match=f"{count} freezes nothing.*at most 3"):
            train_model(**flags)
