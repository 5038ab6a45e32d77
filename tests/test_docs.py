"""Runs the Python examples of the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import open_clip
import pytest
import tiny
import torch
import transformers
from torch import nn

from clipld.towers import allowlist

ROOT = Path(__file__).parents[1]
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


def read_example(page, substring):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (code,) = [
        block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if substring in block
    ]
    return code


def run_example(page, substring, **namespace):
    exec(read_example(page, substring), namespace)
    return namespace


def get_learning_rates(optimizer):
    return {group["name"]: group["lr"] for group in optimizer.param_groups}


def test_training_loop_example():
    model = tiny.build_model()
    initial = model.visual.proj.clone()
    loader = [(torch.randn(4, 3, 32, 32), torch.randint(100, (4, 16)))] * 3
    assert run_example("optimizer.md", "backward", model=model, loader=loader)["loss"].isfinite()
    assert not torch.equal(model.visual.proj, initial)


def test_open_clip_scheduler_example():
    learning_rates = get_learning_rates(
        run_example("optimizer.md", "cosine_lr", model=tiny.build_model())["optimizer"]
    )
    assert (learning_rates["visual.head"], learning_rates["visual.block.2"]) == pytest.approx(
        (2e-5, 1.7e-5)
    )


def test_transformers_trainer_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = transformers.CLIPConfig(text_config=SIZES, vision_config=SIZES | {"image_size": 64})
    model = transformers.CLIPModel(config)
    initial = {name: p.clone() for name, p in model.named_parameters()}
    dataset = [
        {
            "pixel_values": torch.randn(3, 64, 64),
            "input_ids": torch.randint(99, (5,)),
        }
        for _ in range(8)
    ]
    run_example("optimizer.md", "Trainer", clip_model=model, dataset=dataset)
    # Adam's first step changes each weight by its learning rate.
    changes = {
        name: (p.cpu() - initial[name]).abs().median().item()
        for name, p in model.named_parameters()
    }
    assert changes["visual_projection.weight"] == pytest.approx(3e-5, rel=0.05)
    assert changes["vision_model.encoder.layers.0.mlp.fc1.weight"] == pytest.approx(
        3e-5 * 0.64, rel=0.05
    )


def test_lock_tower_example():
    learning_rates = get_learning_rates(
        run_example("optimizer.md", "lock_tower", model=tiny.build_model())["optimizer"]
    )
    text = {name.removesuffix(".no_decay") for name in learning_rates if name.startswith("text")}
    assert text == {"text.block.1", "text.head"}


def test_register_tower_examples(monkeypatch):
    monkeypatch.setattr(allowlist, "FAMILIES", list(allowlist.FAMILIES))
    run_example("towers.md", "register_tower")
    eye = nn.ModuleDict({"patchify": nn.Linear(2, 2), "mixers": nn.Sequential(nn.Linear(2, 2))})
    model = nn.ModuleDict({"eye": eye, "ear": nn.Linear(2, 2), "ear_out": nn.Linear(2, 2)})
    learning_rates = get_learning_rates(
        run_example("towers.md", "towers=", my_model=model)["optimizer"]
    )
    assert {"visual.stem", "visual.block.0", "text.all"} <= learning_rates.keys()


def test_guard_example(capsys):
    model, loss = tiny.build_model(), open_clip.ClipLoss()
    initial = model.visual.proj.clone()
    loader = [(torch.randn(4, 3, 32, 32), torch.randint(100, (4, 16))) for _ in range(3)]
    loader[1][0][2] = torch.nan
    run_example("recovery.md", "Guard", model=model, loader=loader, loss_fn=loss)
    assert capsys.readouterr().out == "The input is non-finite: row 2.\n"
    assert model.visual.proj.isfinite().all()
    assert not torch.equal(model.visual.proj, initial)


def test_finetune_example_runs_once_as_unguarded_script(model_name, class_directory, tmp_path):
    code, pretrained = (
        read_example("trainer.md", "finetune("),
        'model="ViT-B-32", pretrained="openai"',
    )
    assert pretrained in code
    assert "__main__" not in code
    code = code.replace(pretrained, f"model={model_name!r}, max_steps=4, workers=2")
    (tmp_path / "example.py").write_text(code)
    rows = [
        (class_directory / path, text) for path, text in tiny.make_caption_rows(class_directory)
    ]
    tiny.write_table(tmp_path / "pairs.csv", rows)
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    (run_directory,) = (tmp_path / "logs").iterdir()
    assert tiny.read_summary(run_directory)["status"] == "completed"
    assert "2 decoding threads" in process.stdout
    assert process.stdout.splitlines()[-1].endswith(str(run_directory / "model"))
