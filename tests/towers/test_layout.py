import runpy
from pathlib import Path

import open_clip
import peft
import pytest
import timm
import tiny
import torch
import torch.distributed as dist
import transformers
from tiny import build_model, get_group_values
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import fully_shard

from clipld import InputError, UnsupportedTowerWarning, create_optimizer, lock_tower, register_tower
from clipld.towers import allowlist

HALF_DECAY_OPTIONS = {
    "lr": 7,
    "visual_lr": 1,
    "text_lr": 1,
    "visual_layer_decay": 0.5,
    "text_layer_decay": 0.5,
}
HF_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


def get_learning_rates(model, **options):
    return get_group_values(
        model, create_optimizer(model, strict=True, **HALF_DECAY_OPTIONS | options)
    )


def build_hf_model(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **HF_SIZES | options)
    return transformers.AutoModel.from_config(config)


def build_hf_dual_encoder(model_type):
    return build_hf_model(
        model_type, vision_config=HF_SIZES | {"image_size": 32}, text_config=HF_SIZES
    )


def build_custom_dual_encoder(model_type="gpt2", trunk=None):
    text = build_hf_model(model_type, vocab_size=32)
    return nn.ModuleDict(
        {
            "image_encoder": trunk or timm.create_model("test_convnext"),
            "text_encoder": text.encoder if text.config.is_encoder_decoder else text,
            "text_proj": nn.Linear(16, 4),
        }
    )


MODEL_BUILDERS = {
    "open_clip": build_model,
    "resnet": lambda: build_model(vision=tiny.RESNET),
    "timm": lambda: build_model(vision=tiny.TIMM, custom_text=True),
    "swin and gpt2": lambda: build_custom_dual_encoder(
        trunk=timm.models.SwinTransformer(embed_dim=6, depths=(1, 1), num_heads=(1, 1))
    ),
    "clip": lambda: build_hf_dual_encoder("clip"),
    "siglip": lambda: build_hf_dual_encoder("siglip"),
    "siglip2": lambda: build_hf_dual_encoder("siglip2"),
    "vit and bert": lambda: transformers.VisionTextDualEncoderModel(
        vision_model=build_hf_model("vit"), text_model=build_hf_model("bert")
    ),
    "convnext and gpt2": build_custom_dual_encoder,
    "convnext and t5": lambda: build_custom_dual_encoder("t5"),
}


def is_block(module):
    return type(module).__name__.endswith(("Block", "Layer", "Bottleneck"))


def apply_checkpointing(model):
    apply_activation_checkpointing(model, check_fn=is_block)
    return model


def compile_blocks_and_root(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if is_block(child) or parent is model:
                parent.add_module(name, torch.compile(child))
    return torch.compile(model)


def apply_fsdp(model):
    for module in filter(is_block, reversed(list(model.modules()))):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (1,)))
    scalars = {p for p in model.parameters() if p.ndim == 0}
    if isinstance(model, nn.ModuleDict):  # FSDP2 rejects a container as its root
        return model
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)), ignored_params=scalars)


@pytest.fixture(scope="module")
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def describe_groups(model):
    groups = create_optimizer(model, strict=True, **HALF_DECAY_OPTIONS).param_groups
    return [(g["name"], g["lr"], g["weight_decay"], [p.shape for p in g["params"]]) for g in groups]


@pytest.mark.parametrize("name", MODEL_BUILDERS)
@pytest.mark.parametrize(
    "wrap",
    [nn.parallel.DistributedDataParallel, apply_checkpointing, compile_blocks_and_root, apply_fsdp],
)
def test_wrappers_do_not_change_param_groups(process_group, name, wrap):
    model = MODEL_BUILDERS[name]()
    expected = describe_groups(model)
    assert describe_groups(wrap(model)) == expected


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_peft_adapter_gets_lr_of_adapted_layer(name):
    model = MODEL_BUILDERS[name]()
    expected = get_learning_rates(model)
    linear_names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    adapted = get_learning_rates(
        peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=linear_names))
    )
    assert len(adapted) == 2 * len(linear_names)
    for adapter, lr in adapted.items():
        layer = adapter.removeprefix("base_model.model.").partition(".lora_")[0]
        assert lr == expected[layer + ".weight"]


def test_parametrized_weight_keeps_layer_index():
    model = build_model()
    nn.utils.parametrize.register_parametrization(model.visual, "proj", nn.Identity())
    nn.utils.parametrize.register_parametrization(model, "text_projection", nn.Identity())
    actual = get_learning_rates(model)
    assert actual["visual.parametrizations.proj.original"] == 1
    assert actual["parametrizations.text_projection.original"] == 1
    nn.utils.parametrize.register_parametrization(model, "positional_embedding", nn.Identity())
    decays = get_group_values(model, create_optimizer(model), "weight_decay")
    assert decays["parametrizations.positional_embedding.original"] == 0


def test_member_with_tower_name_is_head_or_makes_tower_unsupported():
    model = build_custom_dual_encoder()
    model["image_projector"], model["fc_text"] = nn.Linear(2, 2), nn.Linear(2, 2)
    assert (
        get_learning_rates(model)["image_projector.bias"]
        == get_learning_rates(model)["fc_text.bias"]
        == 1
    )
    model["ln_vision"] = nn.LayerNorm(2)
    with pytest.raises(UnsupportedTowerWarning, match="If ln_vision runs after"):
        get_learning_rates(model)
    assert get_learning_rates(model, visual_layer_decay=1)["ln_vision.bias"] == 1


def test_input_projection_is_not_classified_as_head():
    model = build_model(custom_text=True)
    model.text = nn.ModuleDict({"backbone": build_hf_model("bert"), "input_proj": nn.Linear(2, 2)})
    with pytest.raises(UnsupportedTowerWarning, match="input_proj"):
        get_learning_rates(model)


@pytest.fixture(scope="module")
def census():
    return runpy.run_path(Path(__file__).parents[2] / "scripts/census.py")


@pytest.fixture(scope="module")
def case_builders(census):
    builders = {}
    for _, _, name, build_case in census["generate_cases"](all_timm_models=True):
        builders.setdefault(name, build_case)
    return builders


@pytest.mark.parametrize(
    "name",
    [
        "RN50",
        "ViT-B-32",
        "coca_ViT-B-32",
        "EVA02-B-16",
        "MobileCLIP-S1",
        "ViT-B-16-SigLIP",
        "convnext_base",
        "mt5-base-ViT-B-32",
        "nllb-clip-base",
        "roberta-ViT-B-32",
        "vit_relpos_medium_patch16_cls_224",
        "mammut_ViT-L-14",
        "coca2-moderntext-naflex_ViT-B-32",
        "vit_small_patch14_reg4_dinov2",
        "beit_base_patch16_224",
        "swin_tiny_patch4_window7_224",
        "maxvit_nano_rw_256",
        "resnet18",
        "efficientnet_b0",
        "cait_xxs24_224",
        "coat_tiny",
        "poolformer_s12",
        "pit_ti_224",
        "bert",
        "roberta",
        "xlm-roberta",
        "distilbert",
        "mpnet",
        "deberta-v2",
        "t5",
        "mt5",
        "m2m_100",
        "modernbert",
        "gpt2",
        "qwen3",
        "clip",
        "siglip",
        "siglip2",
        "vit",
    ],
)
def test_learning_rates_follow_execution_order(census, case_builders, name):
    assert census["check_case"](case_builders[name]) == ("correct", "")


@pytest.fixture
def isolated_allowlist(monkeypatch):
    monkeypatch.setattr(allowlist, "FAMILIES", list(allowlist.FAMILIES))


@pytest.mark.parametrize(
    "patterns",
    [
        {"stem": "wte|wpe|ln_f", "block": r"h\.(\d+)"},
        {"stem": "wte|wpe", "block": r"h\.(0)", "head": r"h\.[12]|ln_f"},
    ],
)
def test_census_detects_incorrect_pattern(census, isolated_allowlist, patterns):
    register_tower("incorrect", **patterns)
    assert census["check_case"](lambda: census["build_hf_text_case"]("gpt2"))[0] == "incorrect"


@pytest.mark.parametrize(
    "name",
    [
        "ViT-B-32",
        "RN50",
        "ViT-B-16-SigLIP",
        "EVA02-B-16",
        "MobileCLIP-S1",
        "moderntext-ViT-B-32-256",
        "bert",
    ],
)
def test_lr_weight_decay_and_locks_match_open_clip(name, tmp_path):
    from open_clip_train import optim

    if name == "bert":
        name = tiny.write_model(tmp_path, text=tiny.write_hf_text_tower(tmp_path / "hf"))
    with torch.device("meta"):
        model, reference = (
            open_clip.create_model(name, device="meta", load_weights=False, pretrained_text=False)
            for _ in range(2)
        )
    config = optim.OptimizerCfg(lr=1, weight_decay=0.2, image_layer_decay=0.8, text_layer_decay=0.7)
    expected = optim.create_optimizer(reference, config)
    actual = create_optimizer(model, 1, 0.2, visual_layer_decay=0.8, text_layer_decay=0.7)
    for key in ("lr", "weight_decay"):
        assert get_group_values(model, actual, key) == pytest.approx(
            get_group_values(reference, expected, key)
        )

    reference.lock_image_tower(unlocked_groups=2)
    reference.lock_text_tower(unlocked_layers=3)
    lock_tower(model, "visual", 2)
    lock_tower(model, "text", 3)
    assert get_learning_rates(model).keys() == get_learning_rates(reference).keys()


def test_caption_decoder_belongs_to_neither_tower():
    with torch.device("meta"):
        actual = get_learning_rates(open_clip.create_model("coca_ViT-B-32", device="meta"))
    assert {lr for name, lr in actual.items() if name.startswith("text_decoder.")} == {7}


def test_tied_weight_is_in_one_group_at_lowest_lr():
    model = build_custom_dual_encoder()
    model["text_proj"].weight = model["text_encoder"].wte.weight
    model["image_encoder"].head.fc.bias = model["text_encoder"].ln_f.bias
    optimizer = create_optimizer(model, **HALF_DECAY_OPTIONS)
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(
        get_learning_rates(model)
    )
    assert get_learning_rates(model)["text_encoder.wte.weight"] == 1 / 8
    assert get_learning_rates(model)["image_encoder.head.fc.bias"] == 1 / 2


@pytest.mark.parametrize(
    ("tower", "build_tower", "description"),
    [
        ("text", lambda: build_hf_model("albert"), "HF AlbertModel"),
        ("visual", lambda: timm.create_model("efficientvim_m1"), "timm EfficientViM"),
        ("text", lambda: nn.GRU(4, 4), "GRU, neither HF nor timm"),
    ],
)
def test_unsupported_tower_warns_and_rejects_partial_lock(tower, build_tower, description):
    model = build_model(custom_text=True)
    model.add_module(tower, build_tower())
    with pytest.warns(UnsupportedTowerWarning, match=f"{description}.*register_tower") as records:
        actual = get_group_values(model, create_optimizer(model, **HALF_DECAY_OPTIONS))
    assert [warning.filename for warning in records] == [__file__]
    assert {lr for name, lr in actual.items() if name.startswith(tower)} == {1}
    with pytest.raises(InputError, match="Lock the whole tower"):
        lock_tower(model, tower, 1)
    lock_tower(model, tower)
    assert not any(p.requires_grad for p in model.get_submodule(tower).parameters())


def test_registered_family_matches_inside_wrapper(isolated_allowlist):
    model = build_model()
    stack = nn.ModuleList(nn.Linear(2, 2) for _ in range(11))
    trunk = nn.ModuleDict({"first": nn.Linear(2, 2), "mixers": stack, "norm_out": nn.LayerNorm(2)})
    model.visual = nn.Sequential(trunk, nn.Linear(2, 2))
    with pytest.raises(UnsupportedTowerWarning):
        get_learning_rates(model)
    register_tower("mixer", stem="first", block=r"mixers\.(\d+)", final_norm="norm_out")
    actual = get_learning_rates(model)
    names = ["0.first", "0.mixers.2", "0.mixers.10", "0.norm_out", "1"]
    assert [actual[f"visual.{name}.bias"] for name in names] == [2**-12, 2**-9, 0.5, 0.5, 1]
    for block in ("mixers", "mixers(."):
        with pytest.raises(InputError):
            register_tower("bad", stem="first", block=block)


def test_towers_are_found_in_training_wrapper_or_by_explicit_names():
    model = build_custom_dual_encoder()
    expected = list(get_learning_rates(model).values())
    assert list(get_learning_rates(nn.ModuleDict({"net": model})).values()) == expected
    renamed = nn.ModuleDict(dict(zip("abc", model.values(), strict=True)))
    with pytest.raises(InputError, match=r"a, b, c.*towers="):
        get_learning_rates(renamed)
    assert (
        list(get_learning_rates(renamed, towers={"visual": "a", "text": ["b", "c"]}).values())
        == expected
    )
    with pytest.raises(InputError, match="'d'"):
        get_learning_rates(renamed, towers={"visual": "a", "text": "d"})
    with pytest.raises(InputError, match="two distinct towers"):
        get_learning_rates(nn.ModuleDict({"visual": renamed["a"], "text": renamed["a"]}))
