import math
import random
import subprocess
import sys

import pytest
import torch
from tiny import build_model, get_group_values

from clipld import UnsupportedTowerWarning, create_optimizer, show_plan


@pytest.mark.parametrize("prefix", ["", "text."])
def test_learning_rates_decay_with_depth(prefix):
    model = build_model(custom_text=bool(prefix))
    optimizer = create_optimizer(
        model, lr=7, visual_lr=2, text_lr=3, visual_layer_decay=0.5, text_layer_decay=0.1
    )
    expected = {
        "visual.proj": 2,
        "visual.ln_post.weight": 1,
        "visual.transformer.resblocks.2.mlp.c_fc.weight": 1,
        "visual.transformer.resblocks.0.attn.in_proj_bias": 1 / 4,
        "visual.ln_pre.bias": 1 / 8,
        "visual.class_embedding": 1 / 8,
        "visual.positional_embedding": 1 / 8,
        "visual.conv1.weight": 1 / 8,
        prefix + "text_projection": 3,
        prefix + "ln_final.weight": 0.3,
        prefix + "transformer.resblocks.1.ln_1.weight": 0.3,
        prefix + "transformer.resblocks.0.ln_1.weight": 0.03,
        prefix + "positional_embedding": 0.003,
        prefix + "token_embedding.weight": 0.003,
        "logit_scale": 7,
    }
    lrs = get_group_values(model, optimizer)
    assert {name: lrs[name] for name in expected} == pytest.approx(expected)


def test_weight_decay_is_per_tower_and_skips_vectors_and_excluded_names():
    model = build_model()
    optimizer = create_optimizer(
        model, weight_decay=0.3, text_weight_decay=0.0, wd_exclude=["*resblocks.1.*"]
    )
    decayed = {
        name for name, wd in get_group_values(model, optimizer, "weight_decay").items() if wd == 0.3
    }
    matrices = [
        "attn.in_proj_weight",
        "attn.out_proj.weight",
        "mlp.c_fc.weight",
        "mlp.c_proj.weight",
    ]
    blocks = {f"visual.transformer.resblocks.{k}.{name}" for k in (0, 2) for name in matrices}
    assert decayed == blocks | {"visual.conv1.weight", "visual.proj"}


@pytest.mark.parametrize("seed", range(10))
def test_trainable_parameters_are_grouped_once_and_freezing_preserves_lr(seed):
    rng = random.Random(seed)
    model = build_model(vision={"layers": rng.randint(1, 12)}, custom_text=rng.random() < 0.5)
    decays = {"visual_layer_decay": rng.uniform(0.1, 1), "text_layer_decay": rng.uniform(0.1, 1)}
    unfrozen = get_group_values(model, create_optimizer(model, **decays))
    for parameter in model.parameters():
        parameter.requires_grad = rng.random() < 0.4
    optimizer = create_optimizer(model, **decays)
    grouped = [id(p) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(grouped) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    assert get_group_values(model, optimizer).items() <= unfrozen.items()


@pytest.mark.parametrize("opt", ["adamw", "timm/lamb", "timm/sgd", "timm/lookahead_adamw"])
def test_step_does_not_update_parameters_with_zero_lr(opt):
    model = build_model()
    initial = {name: p.clone() for name, p in model.named_parameters()}
    optimizer = create_optimizer(model, lr=0, visual_lr=0.1, visual_layer_decay=0.9, opt=opt)
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    updated = {name for name, p in model.named_parameters() if not torch.equal(p, initial[name])}
    assert updated == {name for name in initial if name.startswith("visual.")}


def test_options_are_forwarded_and_adamw_is_fused():
    group = create_optimizer(build_model(), betas=(0.8, 0.9), eps=1e-3).param_groups[0]
    assert (group["betas"], group["eps"], group["fused"]) == ((0.8, 0.9), 1e-3, True)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"text_lr": math.nan},
        {"visual_weight_decay": math.inf},
        {"visual_layer_decay": 0},
        {"text_layer_decay": 1.01},
        {"text_layer_decay": math.nan},
        {"lr": None},
        {"layer_decay": 0.5, "opt": "timm/lamb"},
        {"visual_ld": 0.5},
        {"opt": "sgd"},
        {"opt": "timm/unknown"},
    ],
)
def test_invalid_value_raises_with_keyword_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        create_optimizer(build_model(), **options)


@pytest.mark.parametrize(
    "options", [{"momentum": 0.5, "opt": "timm/lamb"}, {"wd_exclude": ["proj"]}]
)
def test_ineffective_option_warns(options):
    with pytest.warns(UserWarning, match=next(iter(options))):
        create_optimizer(build_model(), **options)


def test_partially_matched_tower_warns_once_and_gets_no_layer_decay():
    model = build_model()
    model.visual.adapter = torch.nn.Linear(2, 2)
    with pytest.warns(
        UnsupportedTowerWarning, match="VisionTransformer.*visual.adapter"
    ) as records:
        optimizer = create_optimizer(
            model, visual_lr=1, visual_layer_decay=0.5, text_layer_decay=0.5
        )
    assert len(records) == 1
    lrs = get_group_values(model, optimizer)
    assert {lr for name, lr in lrs.items() if name.startswith("visual.")} == {1}
    assert lrs["token_embedding.weight"] == pytest.approx(1e-5 / 8)

    create_optimizer(model, text_layer_decay=0.5, strict=True)
    with pytest.raises(UnsupportedTowerWarning):
        create_optimizer(model, visual_layer_decay=0.5, strict=True)


def test_show_plan_counts_every_parameter(capsys):
    model = build_model()
    plan = show_plan(create_optimizer(model, text_lr=0.5, text_layer_decay=0.5))
    assert sum(row.parameters for row in plan.layers) == sum(p.numel() for p in model.parameters())
    text_lrs = [(row.layer, row.lr) for row in plan.layers if row.tower == "text"]
    assert text_lrs == [("stem", 0.0625), ("block.0", 0.125), ("block.1", 0.25), ("head", 0.5)]
    assert "6.25e-02" in capsys.readouterr().out


def test_importing_factory_does_not_import_trainer_libraries():
    code = "from clipld import create_optimizer; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in loaded
    assert not {"open_clip", "timm", "transformers", "pyarrow", "rich", "PIL"} & set(loaded)
