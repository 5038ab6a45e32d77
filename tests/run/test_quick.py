"""The --quick preset, low-resolution steps, --backward-skip and the feature cache."""

import json
import shutil

import open_clip
import pytest
import tiny
import torch
from tiny import read_config

import clipld
from clipld.cli.main import run_command
from clipld.model.encoder import DualEncoder
from clipld.model.fast import text as fast_text

DEEP_TOWERS = {"vision": {"layers": 8}, "text": {"layers": 4}}


@pytest.fixture
def image_shapes(monkeypatch):
    """The shapes of the encoder's image inputs, except for its own probes."""
    shapes, forward = [], DualEncoder.forward

    def record_shape(self, images=None, tokens=None):
        if images is not None and images is not self._probes["visual"]:
            shapes.append(tuple(images.shape))
        return forward(self, images, tokens)

    monkeypatch.setattr(DualEncoder, "forward", record_shape)
    return shapes


def test_quick_freezes_planned_layers_and_config_reproduces_run(train_model, tmp_path, capsys):
    model = tiny.write_model(tmp_path / "m", **DEEP_TOWERS)
    result = train_model(model=model, quick=True, max_steps=10)
    plan = capsys.readouterr().out
    assert "visual stem to block.1, text stem to block.1" in plan
    assert "the first 6 on images of 16 x 16" in plan
    assert "skips the 75% of" in plan
    initial, tuned = tiny.load_initial_weights(model), tiny.read_weights(result.model_path)
    trained_prefixes = [f"visual.transformer.resblocks.{n}." for n in range(2, 8)]
    trained_prefixes += [
        "transformer.resblocks.2.",
        "transformer.resblocks.3.",
        "ln_final",
        "logit_scale",
    ]
    trained_prefixes += ["visual.ln_post", "visual.proj", "text_projection"]
    for name in initial:
        assert torch.equal(initial[name], tuned[name]) != name.startswith(
            tuple(trained_prefixes)
        ), name
    repeated = clipld.finetune(config=result.folder / "config.yaml")
    assert tiny.are_weights_equal(tiny.read_weights(repeated.model_path), tuned)


TOWERS = {
    "vit": ({}, (16, 16)),
    "non-square vit": ({"image_size": [32, 56]}, (16, 32)),
    "timm vit": (tiny.TIMM, (96, 96)),
}


@pytest.mark.parametrize("tower", TOWERS)
def test_low_resolution_run_learns_and_saves_native_size(
    train_model, val_directory, tmp_path, capsys, image_shapes, tower
):
    vision, low_resolution = TOWERS[tower]
    model = tiny.write_model(tmp_path / "m", vision=vision)
    flags = {"max_steps": 60, "lr": 2e-3, "visual_ld": 1}
    result = train_model(model=model, val_data=val_directory, quick=True, **flags)
    assert result.after["score"] > result.before["score"] + 20
    assert sum(shape[2:] == low_resolution for shape in image_shapes) == 40
    assert image_shapes[-1][2:] != low_resolution
    capsys.readouterr()
    flags = tiny.format_flags(model=result.model_path, val_data=val_directory, precision="fp32")
    assert run_command("evaluate", [*flags, "--no-fast-path", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == result.after


def test_resnet_is_partly_frozen_at_native_resolution(train_model, tmp_path, image_shapes, capsys):
    train_model(model=tiny.write_model(tmp_path / "m", vision=tiny.RESNET), quick=True)
    assert "visual stem to block.0" in capsys.readouterr().out
    assert {shape[2:] for shape in image_shapes} == {(32, 32)}


@pytest.mark.parametrize("vision", [{}, tiny.TIMM_SIGLIP], ids=["open_clip", "timm"])
def test_backward_skip_is_invariant_to_accumulation_and_checkpointing(
    train_model, tmp_path, vision
):
    model_name = tiny.write_model(tmp_path / "m", vision, quick_gelu=True)
    flags = {"model": model_name, "opt": "timm/sgd", "lr": 0.05, "val_fraction": 0}
    baseline, skipped, accumulated = (
        tiny.read_weights(train_model(**flags | overrides).model_path)
        for overrides in (
            {},
            {"backward_skip": 0.75},
            {"backward_skip": 0.75, "batch_size": 2, "accum_freq": 4, "grad_checkpointing": True},
        )
    )
    update = tiny.compute_distance(tiny.load_initial_weights(model_name), baseline)
    assert (
        tiny.compute_distance(skipped, accumulated)
        < 1e-3 * update
        < tiny.compute_distance(skipped, baseline) / 10
    )


@pytest.mark.parametrize(
    ("vision", "flags"),
    [
        ({"pool_type": "avg"}, {}),
        (tiny.TIMM | {"timm_pool": "avg"}, {}),
        (tiny.RESNET, {}),
        ({}, {"fast_path": False}),
        ({}, {"lock_image": True}),
    ],
)
def test_backward_skip_is_disabled_where_unsupported(train_model, tmp_path, caplog, vision, flags):
    flags = flags | {"model": tiny.write_model(tmp_path / "m", vision), "max_steps": 1}
    assert read_config(train_model(**flags, quick=True))["backward_skip"] is None
    train_model(**flags, backward_skip=0.5)
    assert "--backward-skip 0.5 is ignored" in caplog.text


def test_low_resolution_update_is_equal_on_both_paths(train_model, model_name):
    flags = {"low_res_fraction": 0.75, "opt": "timm/sgd", "lr": 0.05, "val_fraction": 0}
    fast, stock = (
        tiny.read_weights(train_model(**flags, fast_path=fast_path).model_path)
        for fast_path in (True, False)
    )
    initial = tiny.load_initial_weights(model_name)
    assert tiny.compute_distance(fast, stock) < 1e-3 * tiny.compute_distance(initial, stock)


def test_low_resolution_embeddings_match_resized_open_clip_model(model_name):
    model, images = tiny.load_model(model_name), torch.randn(2, 3, 16, 16)
    resized = open_clip.create_model(model_name, force_image_size=16).encode_image(images, True)
    (actual,) = DualEncoder(model, torch.device("cpu"), fast_path=True)(images)
    assert (actual * resized).sum(dim=1).min() > 0.999
    actual.sum().backward()
    assert model.clip.visual.positional_embedding.grad.abs().sum(dim=1).all()


def test_stream_switches_resolution_at_configured_step(
    train_model, class_directory, tmp_path, image_shapes
):
    shards = tiny.write_shards(
        tmp_path / "s", class_directory, tiny.make_caption_rows(class_directory)
    )
    flags = {"train_num_samples": 48, "accum_freq": 2, "val_fraction": 0, "max_steps": 5}
    flags |= {"val_frequency": 0}
    train_model(train_data=shards, low_res_fraction=0.8, **flags)
    assert [shape[2] for shape in image_shapes[:15]] == [16] * 12 + [32] * 3


@pytest.mark.parametrize(("trainable", "frozen"), [("image", "text"), ("text", "image")])
def test_no_lock_flag_overrides_quick_freezing(train_model, tmp_path, trainable, frozen):
    model = tiny.write_model(tmp_path / "m", **DEEP_TOWERS)
    result = train_model(model=model, quick=True, val_fraction=0, **{f"no_lock_{trainable}": True})
    initial, tuned = tiny.load_initial_weights(model), tiny.read_weights(result.model_path)
    stems = {"image": "visual.conv1.weight", "text": "positional_embedding"}
    assert not torch.equal(initial[stems[trainable]], tuned[stems[trainable]])
    assert torch.equal(initial[stems[frozen]], tuned[stems[frozen]])


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize(
    ("lock", "unlocked"),
    [("lock_image", "lock_image_unlocked_groups"), ("lock_text", "lock_text_unlocked_layers")],
)
def test_unlocked_layer_count_implies_lock_flag(train_model, lock, unlocked, count):
    flags = {"quick": True, "val_fraction": 0, unlocked: count}
    implicit, explicit = train_model(**flags), train_model(**flags, **{lock: True})
    assert read_config(implicit)[unlocked] == count
    torch.testing.assert_close(
        tiny.read_weights(implicit.model_path),
        tiny.read_weights(explicit.model_path),
        rtol=0,
        atol=0,
    )


def test_explicit_flags_override_quick_and_random_towers_stay_trainable(train_model, caplog):
    actual = read_config(train_model(quick=True, lock_text=True, low_res_fraction=0))
    assert (actual["lock_text_unlocked_layers"], actual["low_res_fraction"]) == (None, 0)
    actual = read_config(train_model(quick=True, from_scratch=True))
    assert not (actual["lock_image"] or actual["lock_text"] or actual["backward_skip"])
    assert read_config(train_model(quick=True, force_patch_dropout=0.5))["backward_skip"] is None
    train_model(lock_image=True, low_res_fraction=0.5)
    assert "--low-res-fraction 0.5 is ignored" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"accum_freq": 2, "workers": 2}])
def test_feature_cache_gives_equal_update(
    train_model, model_name, class_directory, tmp_path, image_shapes, flags
):
    corrupt_data = shutil.copytree(class_directory, tmp_path / "damaged")
    (corrupt_data / "red/0.png").write_bytes(b"")
    flags = flags | {"train_data": corrupt_data, "lock_image": True, "no_augment": True}
    flags |= {"max_steps": 30, "opt": "timm/sgd", "lr": 0.02, "prompt": ["{}", "a {} tile"]}
    cached = train_model(**flags, select="last")
    assert (
        sum(shape[0] for shape in image_shapes if len(shape) == 4) == 80
    )  # including the validation images
    stock = train_model(**flags, select="last", fast_path=False)
    assert cached.skipped_samples == stock.skipped_samples == 1
    actual, expected = tiny.read_weights(cached.model_path), tiny.read_weights(stock.model_path)
    initial = tiny.load_initial_weights(model_name)
    assert tiny.compute_distance(actual, expected) < 1e-3 * tiny.compute_distance(initial, expected)


@pytest.mark.parametrize(
    "overrides",
    [{"augment": True}, {"lock_image_unlocked_groups": 1}, {"max_steps": 3}, "too large"],
)
def test_feature_cache_is_disabled_where_invalid_or_unprofitable(
    train_model, image_shapes, monkeypatch, overrides
):
    if overrides == "too large":
        overrides = {}
        monkeypatch.setattr("clipld.run.plan.MAX_FEATURE_CACHE_BYTES", 1000)
    train_model(**{"lock_image": True, "augment": False, "max_steps": 12} | overrides)
    assert {len(shape) for shape in image_shapes} == {4}


@pytest.mark.parametrize("case", ["captions", "classes", "short run", "random tokenizer"])
def test_locked_text_tower_encodes_each_caption_once(
    train_model, caption_table, tmp_path, monkeypatch, case
):
    model = tiny.write_model(
        tmp_path / "m",
        text={"tokenizer_kwargs": {"reduction_mask": "random"}}
        if case == "random tokenizer"
        else {},
    )
    flags = {"model": model, "lock_text": True, "val_fraction": 0, "opt": "timm/sgd", "lr": 0.05}
    flags |= (
        {"prompt": ["{}", "a {} tile"], "accum_freq": 2}
        if case == "classes"
        else {"train_data": caption_table}
    )
    flags |= {"max_steps": 1, "batch_size": 2} if case == "short run" else {"max_steps": 12}
    expected = tiny.read_weights(train_model(**flags, fast_path=False).model_path)
    modes, encode_pooled = [], fast_text._encode_pooled

    def record_mode(*args):
        modes.append(torch.is_grad_enabled())
        return encode_pooled(*args)

    monkeypatch.setattr(fast_text, "_encode_pooled", record_mode)
    actual = tiny.read_weights(train_model(**flags).model_path)
    assert sum(modes) == {"short run": 1, "random tokenizer": 12}.get(case, 0)
    update = tiny.compute_distance(tiny.load_initial_weights(model), expected)
    assert tiny.compute_distance(actual, expected) < 1e-3 * update
