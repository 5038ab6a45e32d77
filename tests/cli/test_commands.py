"""The commands at the process boundary: exit codes, messages and packaging."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from itertools import batched, chain
from pathlib import Path

import processes
import pytest
import tiny

import clipld
from clipld.cli.main import run_command

ROOT = Path(__file__).parents[2]


def override_flags(argv, *overrides):
    """Append `overrides` to the (flag, value) pairs of `argv` that they do not repeat."""
    kept = (pair for pair in batched(argv, 2) if pair[0] not in overrides)
    return [*chain(*kept), *overrides]


@pytest.fixture
def argv(model_name, caption_table, tmp_path):
    paths = ["--model", model_name, "--train-data", caption_table, "--logs", tmp_path / "logs"]
    return [*map(str, paths), "--max-steps", "2", "--name", "run"]


@pytest.mark.parametrize(
    ("invalid_flags", "message"),
    [
        ("--visual-rl 1", "Did you mean --visual-l"),
        ("--max-step 1", "Did you mean --max-steps"),
        ("--lr nan", "--lr must be"),
        ("--lr", "expected one argument"),
        ("--text-ld 1.5", "above 0 and at most 1"),
        ("--val-fraction 1", "--val-fraction must be"),
        ("--batch-size 1", "2 or more"),
        ("--prompt photo", "{}"),
        ("--name ../up", "no slashes"),
        ("--train-data missing.csv", "missing.csv: No such file"),
        ("--val-data missing", "--val-data"),
        ("--config missing.yaml", "missing.yaml"),
        ("--csv-caption-key words", "'filepath', 'title'"),
        ("--model vit-b32", "Did you mean ViT-B-32"),
        ("--model ViT-B-32", "--from-scratch"),
        ("--model ViT-B-32 --pretrained opnai", "openai"),
        ("--model local-dir:missing", "open_clip_config.json"),
        ("--model hf-hub:nobody/nothing", "nobody/nothing"),
        ("--pretrained openai", "Remove --pretrained"),
        ("--opt timm/unknown", "list_optimizers"),
        ("--momentum 0.9", "momentum"),
        ("--lock-image --lock-text", "nothing to train"),
        ("--lock-text-unlocked-layers 2", "needs --lock-text"),
        ("--unfreeze-steps 2", "Lower it"),
        ("--model ViT-B-32 --pretrained-image", "no timm tower"),
        ("--grad-clip-norm some", "auto, or a number"),
        ("--fp32-modules visual.mpl", "matches no module"),
        ("--aug-cfg zoom=2", "AugmentationCfg"),
        ("--encoding unknown", "a text encoding"),
        ("--resume weights.pt", "not a run directory"),
        ("--device tpu", "--device tpu"),
        (f"--logs {os.devnull}/logs", "--logs"),
    ],
)
def test_invalid_input_exits_2_with_one_line_and_no_run_directory(
    argv, tmp_path, capsys, invalid_flags, message
):
    assert run_command("train", override_flags(argv, *invalid_flags.split())) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "logs").exists()


def test_existing_run_is_never_overwritten(argv, tmp_path, capsys):
    assert run_command("train", argv) == 0
    files = tiny.read_files(tmp_path)
    assert run_command("train", [*argv, "--seed", "1"]) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert files == tiny.read_files(tmp_path)


def test_failed_run_exits_1_and_reports_cause(argv, tmp_path, capsys):
    assert run_command("train", [*argv, "--lr", "1e30"]) == 1
    summary = tiny.read_summary(tmp_path / "logs/run")
    assert (summary["status"], summary["rollbacks"]) == ("failed", 3)
    assert re.search(r"NaN or infinite, after 3 rollbacks .* Lower --lr", summary["error"])
    stderr = capsys.readouterr().err
    assert stderr.splitlines()[-1] == f"error: {summary['error']}"
    assert "Traceback" not in stderr


def test_help_is_grouped_and_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "clipld", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "\nlearning rates and decay:\n" in process.stdout
    assert "clipld.config" in process.stderr
    assert "torch" not in process.stderr


def test_version_flag_prints_package_version():
    command = [sys.executable, "-m", "clipld", "--version"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.fullmatch(r"\d+\.\d+\.\d+", clipld.__version__)
    assert process.stdout == f"clipld {clipld.__version__}\n"


@processes.requires_fork
def test_sigint_exits_130_and_saves_summary_and_model(argv, tmp_path):
    with processes.start_training(override_flags(argv, "--max-steps", "100000")) as process:
        processes.wait_until(lambda: "loss" in process.read_output())
        os.kill(process.pid, signal.SIGINT)
        assert process.wait_for_exit() == 130
    assert tiny.read_summary(tmp_path / "logs/run")["status"] == "interrupted"
    assert (tmp_path / "logs/run/model/open_clip_model.safetensors").exists()


def test_installed_wheel_trains_outside_checkout(argv, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "clipld", source / "clipld")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/*.whl")
    assert wheel.name.startswith(f"clipld-{clipld.__version__}-")
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("clipld/")}
    modules = {
        path.relative_to(ROOT).as_posix()
        for path in ROOT.glob("clipld/**/*.*")
        if path.suffix != ".pyc"
    }
    assert packaged == modules

    install = ["pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([site / "bin/clipld", "train", *argv], cwd=tmp_path, env=environment, check=True)
    assert tiny.read_summary(tmp_path / "logs/run")["steps"] == 2
