"""Checkpoints as training loops and other libraries save them."""

import argparse
import json
import shutil

import numpy as np
import open_clip
import peft
import pytest
import tiny
import torch
import transformers

from clipld import InputError
from clipld.cli.main import run_command


@pytest.fixture(scope="module")
def weights(model_name):
    return tiny.load_initial_weights(model_name)


@pytest.fixture(scope="module")
def export_directory(model_name, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    assert run_command("export", [model_name.removeprefix("local-dir:"), "--out", str(out)]) == 0
    return out


def load_file(content, tmp_path):
    (tmp_path / "Tiny-Checkpoint.json").write_text(json.dumps(tiny.make_architecture()))
    open_clip.add_model_config(tmp_path / "Tiny-Checkpoint.json")
    torch.save(content, tmp_path / "epoch.pt")
    return tiny.load_model("Tiny-Checkpoint", pretrained=str(tmp_path / "epoch.pt"))


@pytest.mark.parametrize(
    ("key", "prefix"),
    [("model_state_dict", ""), ("model", "module._orig_mod."), ("state_dict", "_orig_mod.module.")],
)
def test_wrapped_weights_are_loaded(weights, tmp_path, key, prefix):
    others = {"loss": np.float64(1), "rng": np.arange(3), "args": argparse.Namespace(out=tmp_path)}
    content = others | {key: {prefix + name: value for name, value in weights.items()}}
    assert tiny.are_weights_equal(load_file(content, tmp_path).clip.state_dict(), weights)


def test_pickled_code_is_not_run(weights, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "marker"))

    with pytest.raises(InputError, match=r"pickles shutil\.copy"):
        load_file({"model": weights, "hook": Payload()}, tmp_path)
    assert not (tmp_path / "marker").exists()


def test_checkpoint_without_weights_names_its_keys(weights, tmp_path):
    with pytest.raises(InputError, match=r"\['student', 'teacher'\]"):
        load_file({"student": weights, "teacher": weights}, tmp_path)


def test_sentence_transformers_layout_is_loaded(export_directory, weights, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    snapshot = repository / "snapshots" / ("0" * 40)
    shutil.copytree(export_directory, snapshot / "0_CLIPModel")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    model = tiny.load_model("hf-hub:someone/tiny", cache_dir=tmp_path)
    assert tiny.are_weights_equal(model.clip.state_dict(), weights)
    (snapshot / "1_Dense").mkdir()
    with pytest.raises(InputError, match="module 1_Dense"):
        tiny.load_model(str(snapshot))


def test_missing_tokenizer_files_are_reported(export_directory, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*", "vocab.json", "merges.txt")
    with pytest.raises(InputError, match=r"no tokenizer files.*save_pretrained"):
        tiny.load_model(str(shutil.copytree(export_directory, tmp_path / "m", ignore=ignore)))


def save_adapter(model, directory, *targets):
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(directory)
    return adapted.eval()


def test_peft_adapter_is_merged_into_its_base(export_directory, tmp_path):
    base = transformers.CLIPModel.from_pretrained(export_directory)
    images, adapter_directory = torch.randn(2, 3, 32, 32), str(tmp_path)
    initial = base.get_image_features(images).pooler_output
    expected = save_adapter(base, tmp_path, "v_proj").get_image_features(images).pooler_output
    assert not torch.allclose(initial, expected, atol=1e-3)
    clip = tiny.load_model(adapter_directory).clip
    torch.testing.assert_close(clip.encode_image(images), expected, atol=1e-4, rtol=0)

    file = tmp_path / "adapter_config.json"
    config = json.loads(file.read_text()) | {"base_model_name_or_path": "/moved"}
    file.write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"/moved, was not found.*--pretrained"):
        tiny.load_model(adapter_directory)
    file.write_text(json.dumps(config | {"target_modules": ["q_proj"]}))
    with pytest.raises(InputError, match="does not fit the adapter"):
        tiny.load_model(str(export_directory), pretrained=adapter_directory)


def test_peft_adapter_of_open_clip_model_is_merged(model_name, tmp_path):
    images = torch.randn(2, 3, 32, 32)
    expected = save_adapter(open_clip.create_model(model_name), tmp_path, "c_fc").encode_image(
        images
    )
    clip = tiny.load_model(model_name, pretrained=str(tmp_path)).clip
    torch.testing.assert_close(clip.encode_image(images), expected, atol=1e-4, rtol=0)
    assert all(parameter.requires_grad for parameter in clip.parameters())


def test_forced_context_length_is_trained_and_saved(train_model, model_name, export_directory):
    result = train_model(force_context_length=40, max_steps=1, val_fraction=0)
    name, texts = f"local-dir:{result.model_path}", ["word " * 30 + end for end in ("red", "blue")]
    tokens = open_clip.get_tokenizer(name)(texts)
    assert tokens.shape == (2, 40)
    assert not torch.allclose(*open_clip.create_model(name).encode_text(tokens))
    expected = open_clip.create_model(model_name, force_context_length=40).encode_text(tokens)
    converted = tiny.load_model(str(export_directory), force_context_length=40)
    torch.testing.assert_close(converted.clip.encode_text(converted.tokenizer(texts)), expected)
