import pytest
import tiny
import torch
import transformers

from clipld import diagnose
from clipld.stability.diagnosis import Diagnosis


def make_step(model, images=None, factor=1.0):
    images = torch.randn(4, 3, 32, 32) if images is None else images

    def run_step():
        image_features, text_features, _ = model(images, torch.arange(64).view(4, 16))
        loss = factor * (image_features * text_features).sum()
        loss.backward()
        return loss

    return run_step


@pytest.mark.parametrize(
    ("module", "tower", "layer"),
    [
        ("visual.conv1", "visual", "stem"),
        ("visual.transformer.resblocks.1.mlp.c_fc", "visual", "block.1"),
        ("transformer.resblocks.0.ln_2", "text", "block.0"),
        ("token_embedding", "text", "stem"),
    ],
)
def test_diagnose_finds_first_non_finite_module_in_forward(module, tower, layer):
    model = tiny.build_model()
    model.get_submodule(module).weight.data[0] = torch.inf
    diagnosis = diagnose(model, make_step(model))
    assert diagnosis.stage == "forward"
    assert (diagnosis.module, diagnosis.tower, diagnosis.layer) == (module, tower, layer)
    assert f"{module} ({tower} tower, {layer})" in str(diagnosis)
    assert all(p.grad is None for p in model.parameters())
    assert not any(submodule._forward_hooks for submodule in model.modules())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_diagnose_finds_first_non_finite_module_in_backward(checkpointing):
    model = tiny.build_model()
    model.set_grad_checkpointing(checkpointing)
    model.visual.transformer.resblocks[1].mlp.gelu.forward = lambda x: (x * 0).sqrt() + x
    diagnosis = diagnose(model, make_step(model))
    assert (diagnosis.stage, diagnosis.layer) == ("backward", "block.1")
    assert diagnosis.module.endswith("1.mlp.gelu")


def test_diagnose_distinguishes_input_loss_and_no_fault():
    model, images = tiny.build_model(), torch.randn(4, 3, 32, 32)
    assert diagnose(model, make_step(model)).stage == "none"
    assert diagnose(model, make_step(model, factor=torch.nan)).stage == "loss"
    images[2, 0, 0, 0] = torch.nan
    assert str(diagnose(model, make_step(model, images))) == "The input is non-finite: row 2."


def test_diagnosis_keeps_stored_keys():
    stored = {"stage": "forward", "module": "visual.conv1", "tower": "visual", "layer": "stem"}
    stored |= {"samples": ["row 1"], "call": (1, 4)}
    assert Diagnosis.from_stored(stored).to_stored() == stored


def test_diagnose_supports_transformers_model():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 64})
    model = transformers.CLIPModel(config)
    model.text_model.encoder.layers[1].self_attn.k_proj.bias.data[0] = torch.nan
    inputs = {"pixel_values": torch.randn(2, 3, 64, 64), "input_ids": torch.randint(99, (2, 5))}

    def run_step():
        loss = model(**inputs, return_loss=True).loss
        loss.backward()
        return loss

    assert "self_attn.k_proj (text tower, block.1)" in str(diagnose(model, run_step))
