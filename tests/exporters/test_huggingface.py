"""Conversion of tiny models to and from transformers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import tiny
import torch
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from timm.models.vision_transformer import VisionTransformer
from torch.nn.functional import normalize

from clipld import InputError
from clipld.cli.main import run_command
from clipld.model.encoder import DualEncoder
from clipld.model.hf.support import find_unsupported_feature
from clipld.model.reload_check import ensure_reloadable
from clipld.model.saving import save_model
from clipld.reporting.model_card import convert_model_card
from clipld.runtime.distributed import Ranks

TEXTS = ["A red_tile, isn\u2019t it?", "Ünïcode ÉTÉ", "sss", "green " * 40]
IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, width, 3), dtype=np.uint8))
    for width in (32, 48)
]
CARD = """---
library_name: open_clip
base_model: timm/vit_base_patch32_clip_224.openai
---
# Tiles

Top-1 rose to 97.5 on `{directory}/val.csv`. See https://example.org/a/b.

## Use

open_clip.create_model("local-dir:{directory}")
"""


@timm.models.register_model
def vit_tiny_patch8_siglip_32(pretrained=False, num_classes=0, global_pool="map", img_size=32, **_):
    """Build a tiny SigLIP ViT. timm registers the function name as the model name."""
    sizes = {"img_size": img_size, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return VisionTransformer(
        **sizes, num_classes=num_classes, global_pool=global_pool, class_token=False
    )


def run_export(source, out):
    directory = str(source).removeprefix("local-dir:")
    return run_command("export", [directory, "--format", "transformers", "--out", str(out)])


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Return the source model's name and the export directory."""
    root = tmp_path_factory.mktemp("clip")
    name = tiny.write_model(root / "run/model", quick_gelu=True)
    (root / "run/model/README.md").write_text(CARD.format(directory=root))
    assert run_export(root / "run", root / "new/out") == 0
    return name, root / "new/out"


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    root = tmp_path_factory.mktemp("siglip")
    pieces = ["<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyzéA,?_'"]
    unigram = {"type": "Unigram", "unk_id": 2, "vocab": [[piece, -1.0] for piece in pieces]}
    # As in SigLIP's own file, the special tokens pass through the normalizer.
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False) | {"normalized": True}
    special = [{"id": n, "content": pieces[n], "special": True, **flags} for n in range(3)]
    pipeline = {
        "model": unigram,
        "added_tokens": special,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"},
    }
    (root / "pipeline.json").write_text(json.dumps(pipeline))
    transformers.TokenizersBackend(
        tokenizer_file=str(root / "pipeline.json"), pad_token="</s>", eos_token="</s>"
    ).save_pretrained(root / "tokenizer")
    name = tiny.write_model(
        root / "model",
        vision={
            "timm_model_name": "vit_tiny_patch8_siglip_32",
            "timm_pool": "map",
            "timm_proj": "none",
        },
        text={
            "vocab_size": len(pieces),
            "context_length": 32,
            "hf_tokenizer_name": str(root / "tokenizer"),
            "tokenizer_kwargs": {"clean": "canonicalize"},
            "no_causal_mask": True,
            "pool_type": "last",
            "proj_bias": True,
            "norm_kwargs": {"eps": 1e-6},
            "act_kwargs": {"approximate": "tanh"},
        },
        preprocess={"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"},
        custom_text=True,
        init_logit_bias=-7,
    )
    (root / "out").mkdir()  # an existing empty directory is accepted
    assert run_export(name, root / "out") == 0
    return name, root / "out"


@pytest.fixture(params=["clip", "siglip"])
def exported(request):
    return request.getfixturevalue(request.param)


@torch.no_grad()
def embed_with_open_clip(name):
    """Return the text embeddings, image embeddings and logits."""
    model, _, transform = open_clip.create_model_and_transforms(name)
    tokens, pixels = open_clip.get_tokenizer(name)(TEXTS), torch.stack([*map(transform, IMAGES)])
    texts, images = model.eval().encode_text(tokens, True), model.encode_image(pixels, True)
    return texts, images, model.get_logits(pixels, tokens)[0]


@torch.no_grad()
def embed_with_transformers(directory):
    inputs = transformers.AutoProcessor.from_pretrained(directory)(
        text=TEXTS, images=IMAGES, padding="max_length", truncation=True, return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(directory)
    outputs = model(**inputs)
    logits = outputs.logits_per_image + getattr(model.config, "logit_bias", 0)
    return outputs.text_embeds, outputs.image_embeds, logits


def assert_outputs_close(actual, expected):
    """The text tolerance distinguishes GELU variants. Resized pixels may round differently."""
    for a, b, tolerance in zip(actual, expected, (1e-5, 1e-3, 2e-2), strict=False):
        torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


def edit_json(file, edit):
    content = json.loads(file.read_bytes())
    edit(content)
    file.write_text(json.dumps(content))


def test_transformers_and_sentence_transformers_match_open_clip(exported):
    name, out = exported
    expected = embed_with_open_clip(name)
    assert_outputs_close(embed_with_transformers(out), expected)
    model = SentenceTransformer(str(out), device="cpu")
    actual = [normalize(model.encode(items, convert_to_tensor=True)) for items in (TEXTS, IMAGES)]
    assert_outputs_close(actual, expected)
    single_embedding = model.encode(
        TEXTS[2:3], convert_to_tensor=True
    )  # without a longer caption to set the padding
    assert_outputs_close([normalize(single_embedding)], [expected[0][2:3]])


def test_clip_tokenizer_class_loads_export(clip):
    classes = transformers.AutoTokenizer, transformers.CLIPTokenizer
    generic, stock = (cls.from_pretrained(clip[1]) for cls in classes)
    assert dict(generic("A red tile")) == dict(stock("A red tile"))
    assert generic.decode(stock("A red tile").input_ids, skip_special_tokens=True) == "a red tile"


def test_export_contains_no_local_path(exported, tmp_path_factory):
    local_path = str(tmp_path_factory.getbasetemp()).encode()
    assert [file.name for file in exported[1].iterdir() if local_path in file.read_bytes()] == []


def test_card_preserves_source_content_and_example_runs(clip, tmp_path, monkeypatch):
    card = (clip[1] / "README.md").read_text()
    assert card.startswith("---\nlibrary_name: transformers\nbase_model: timm/vit_base_patch32")
    assert "97.5 on `val.csv`. See https://example.org/a/b." in card
    assert "open_clip" not in card
    assert convert_model_card(card, "") == card
    monkeypatch.chdir(tmp_path)
    IMAGES[0].save("photo.jpg")
    code, names = re.findall(r"```python\n(.*?)```", card, re.DOTALL)[0], {}
    exec(code.replace("path/to/this/model", clip[1].as_posix()), names)
    assert names["outputs"].logits_per_image.shape == (1, 2)


@pytest.mark.parametrize(
    ("source_card", "expected_text"),
    [
        ("", "AutoModel"),
        ("# Title\n\nNo metadata.", "No metadata."),
        ("---\nlicense: [mit\n---\nInvalid YAML.", "license: [mit\n---\nInvalid YAML."),
        ("---\n- a list\n---\nNot a mapping.", "- a list\n---\nNot a mapping."),
        ("---\nmodel-index:\n- unknown: 1\n---\n{{ text }}", "- unknown: 1\n"),
        ("## Use\n\nOld.\n\n## Limits\n\nSee `/home/me/notes.md`.", "## Limits\n\nSee `notes.md`."),
    ],
)
def test_edited_or_malformed_card_is_preserved(source_card, expected_text):
    card = convert_model_card(source_card, "A note.")
    assert yaml.safe_load(card.split("---\n")[1])["library_name"] == "transformers"
    assert expected_text in card
    assert card.count("## Use") == 1
    assert card.endswith("A note.\n")


def test_non_default_options_survive_round_trip(tmp_path, capsys):
    name = tiny.write_model(
        tmp_path / "model",
        vision={"patch_dropout": 0.5, "norm_kwargs": {"eps": 1e-2}, "mlp_ratio": 2.7},
        # 49 * (64 / 49) is just under 64.
        text={"width": 49, "heads": 7, "mlp_ratio": 1.31, "final_ln_after_pool": True},
        preprocess={"mean": [0.1, 0.2, 0.3], "resize_mode": "squash", "interpolation": "bilinear"},
        custom_text=True,
    )
    save_model(
        tiny.load_model(name, siglip=True, force_image_size=(48,)), tmp_path / "run", 0, Ranks()
    )
    assert run_export(tmp_path / "run", tmp_path / "out") == 0
    assert "logit_bias" in capsys.readouterr().out
    expected = embed_with_open_clip(f"local-dir:{tmp_path / 'run'}")
    assert_outputs_close(embed_with_transformers(tmp_path / "out"), expected)
    save_model(tiny.load_model(str(tmp_path / "out")), tmp_path / "reimported", 0, Ranks())
    assert_outputs_close(embed_with_open_clip(f"local-dir:{tmp_path / 'reimported'}"), expected)


def test_resized_siglip_survives_round_trip(siglip, tmp_path):
    ensure_reloadable(model := tiny.load_model(siglip[0], force_image_size=(48,)), is_resized=True)
    save_model(model, tmp_path / "run", None, Ranks())
    assert run_export(tmp_path / "run", tmp_path / "out") == 0
    expected = embed_with_open_clip(f"local-dir:{tmp_path / 'run'}")
    assert_outputs_close(embed_with_transformers(tmp_path / "out"), expected)
    save_model(tiny.load_model(str(tmp_path / "out")), tmp_path / "reimported", None, Ranks())
    assert_outputs_close(embed_with_open_clip(f"local-dir:{tmp_path / 'reimported'}"), expected)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"vision": tiny.RESNET}, "ResNet"),
        ({"vision": {"timm_model_name": "convnext_base"}}, "convnext_base"),
        ({"vision": {"ls_init_value": 0.1}}, "layer scale"),
        ({"vision": {"pool_type": "avg"}}, "pool_type=avg"),
        ({"vision": {"image_size": [32, 48]}}, "not square"),
        ({"vision": {"norm_kwargs": {"bias": False}}}, "norm_kwargs"),
        ({"vision": {"a_future_option": 1}}, "a_future_option"),
        ({"text": {"hf_model_name": "roberta-base"}}, "HF text tower"),
        ({"text": {"hf_tokenizer_name": "bert-base-uncased"}}, "tokenizer other than"),
        ({"text": {"proj_bias": True}}, "proj_bias"),
        ({"multimodal_cfg": {}}, "multimodal_cfg"),
        ({"resize_mode": "longest"}, "longest"),
    ],
)
def test_unsupported_feature_is_rejected_from_config(options, expected_message, tmp_path, capsys):
    preprocess = {"resize_mode": options.get("resize_mode", "shortest")}
    config = {"model_cfg": tiny.make_architecture(**options), "preprocess_cfg": preprocess}
    (tmp_path / "open_clip_config.json").write_text(json.dumps(config))
    (tmp_path / "open_clip_model.safetensors").touch()
    assert run_export(tmp_path, tmp_path / "out") == 2
    assert expected_message in capsys.readouterr().err.replace(str(tmp_path), "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["ViT-L-14-336", "ViT-bigG-14", "ViT-SO400M-14-SigLIP2"])
def test_common_architectures_are_supported(name):
    assert find_unsupported_feature(open_clip.get_model_config(name), {}) == ""


def test_invalid_directories_are_rejected(clip, tmp_path, capsys):
    (tmp_path / "existing.txt").write_text("kept")
    assert run_export(clip[0], tmp_path) == run_export(clip[0], tmp_path / "existing.txt") == 2
    assert capsys.readouterr().err.count("is not empty") == 2
    assert run_export(tmp_path, tmp_path / "out") == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_failed_parity_check_writes_nothing(siglip, tmp_path, capsys):
    source = shutil.copytree(siglip[0].removeprefix("local-dir:"), tmp_path / "model")
    tiny.edit_weights(str(source), lambda state: state["visual.trunk.norm.bias"].fill_(torch.nan))
    assert run_export(source, tmp_path / "new/out") == 1
    assert "image embeddings" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "clipld", "export", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--out" in process.stdout
    assert "torch" not in process.stderr


def test_round_trip_preserves_weights(exported, tmp_path):
    name, out = exported
    save_model(tiny.load_model(f"local-dir:{out}"), tmp_path / "reimported", None, Ranks())
    assert tiny.are_weights_equal(
        tiny.read_weights(tmp_path / "reimported"), tiny.load_initial_weights(name)
    )
    assert_outputs_close(
        embed_with_open_clip(f"local-dir:{tmp_path / 'reimported'}"), embed_with_transformers(out)
    )


def test_transformers_hub_checkpoint_trains(clip, train_model, tmp_path):
    repository = tmp_path / "cache/models--someone--tiny"
    snapshot = shutil.copytree(clip[1], repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 40}
    config = transformers.CLIPConfig(
        text_config=sizes | {"num_hidden_layers": 1, "eos_token_id": 2},  # as in OpenAI's configs
        vision_config=sizes | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 16},
    )
    transformers.CLIPModel(config).half().save_pretrained(snapshot)
    result = train_model(
        model="someone/tiny", cache_dir=tmp_path / "cache", val_fraction=0, max_steps=2
    )
    trained = open_clip.create_model(f"local-dir:{result.model_path}").visual.conv1.weight
    initial = load_file(snapshot / "model.safetensors")
    assert (
        0 < (trained - initial["vision_model.embeddings.patch_embedding.weight"]).abs().max() < 0.01
    )


def test_converted_model_supports_force_flags_and_fast_path(clip):
    flags = {"force_image_size": (48, 64), "force_patch_dropout": 0.25, "siglip": True}
    actual, expected = tiny.load_model(str(clip[1]), **flags), tiny.load_model(clip[0], **flags)
    assert tiny.are_weights_equal(actual.clip.state_dict(), expected.clip.state_dict())
    assert (actual.image_shape, actual.clip.visual.patch_dropout.prob) == ((3, 48, 64), 0.25)
    assert DualEncoder(actual, torch.device("cpu"), fast_path=True).fast_towers == [
        "visual",
        "text",
    ]


def add_token(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["<my-dog>"])
    tokenizer.save_pretrained(directory)


def remove_merges(directory):
    edit_json(directory / "tokenizer.json", lambda content: content["model"].update(merges=[]))


def remove_weight(directory):
    weights = load_file(directory / "model.safetensors")
    del weights["text_projection.weight"]
    save_file(weights, directory / "changed", {"format": "pt"})
    (directory / "changed").replace(directory / "model.safetensors")


def make_json_edit(file, section=None, **values):
    return lambda directory: edit_json(directory / file, lambda c: c.get(section, c).update(values))


@pytest.mark.parametrize(
    ("modify", "expected_message"),
    [
        (add_token, "tokenizer other than"),
        (remove_merges, "produces different tokens"),
        (remove_weight, "text_projection.weight"),
        (
            lambda directory: Path.unlink(directory / "preprocessor_config.json"),
            "no usable processor",
        ),
        (
            make_json_edit("preprocessor_config.json", size={"shortest_edge": 48}),
            "image embeddings",
        ),
        (make_json_edit("config.json", "text_config", eos_token_id=49406), "text embeddings"),
        (make_json_edit("config.json", "text_config", hidden_act="relu"), "activation relu"),
        (make_json_edit("config.json", model_type="bert"), "model_type bert"),
    ],
)
def test_non_equivalent_checkpoint_is_rejected(modify, expected_message, clip, tmp_path):
    modify(shutil.copytree(clip[1], tmp_path / "changed"))
    with pytest.raises(InputError, match=expected_message):
        tiny.load_model(str(tmp_path / "changed"))


@pytest.mark.parametrize("mistyped_name", ["ViT-B/33", "logs/rnu"])
def test_mistyped_name_is_not_treated_as_hub_id(mistyped_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    with pytest.raises(InputError, match="not an open_clip name"):
        tiny.load_model(mistyped_name)
