"""Training on two gloo ranks. Each run has its own processes and timeout."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import processes
import pytest
import tiny
import torch
from tiny import compute_distance, load_initial_weights, read_events, read_summary, read_weights

import clipld
from clipld.cli.main import run_command
from clipld.config.parsing import build_config
from clipld.config.schema import TrainConfig
from clipld.run.plan import plan_run
from clipld.runtime.device import select_hardware
from clipld.runtime.distributed import Ranks
from clipld.training.recovery.oom import count_reserved_elements

pytestmark = processes.requires_fork

ADAMW = {"opt": "adamw", "lr": 1e-3, "max_steps": 6, "save_every_n_steps": 3}
parametrize_fsdp = pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])


@pytest.fixture
def flags(default_flags, caption_table, val_directory):
    """Flags for one device. `train_on_two_ranks` halves their batch size."""
    flags = default_flags | {"train_data": caption_table, "val_data": val_directory}
    flags |= {"opt": "timm/sgd", "lr": 0.05, "max_steps": 3, "batch_size": 32, "select": "last"}
    return flags | {"visual_ld": 0.5, "grad_clip_norm": 2}


@pytest.fixture
def shard(class_directory, tmp_path):
    return tiny.write_shards(
        tmp_path / "shards", class_directory, tiny.make_caption_rows(class_directory)
    )


def train_on_two_ranks(flags, fsdp, setup=None):
    name = "fsdp" if fsdp else "ddp"
    flags = flags | {"batch_size": flags["batch_size"] // 2, "fsdp": fsdp or None, "name": name}
    processes.train_on_ranks(tiny.format_flags(**flags), setup)
    return flags["output_dir"] / name


def copy_at_first_checkpoint(run_directory):
    """Return a copy of the run without its model/ and its later checkpoints."""
    copy = shutil.copytree(run_directory, run_directory.with_name("copy"))
    shutil.rmtree(copy / "model")
    for checkpoint in sorted((copy / "checkpoints").iterdir())[1:]:
        shutil.rmtree(checkpoint)
    return copy


@pytest.mark.parametrize(
    "case",
    [
        "softmax",
        "sigmoid",
        "one shard",
        "corrupt images",
        "accumulation",
        "resnet and bert",
        "locked tower",
        "feature cache",
        "quick",
        "lora",
        "ema",
    ],
)
def test_two_ranks_match_one_device(flags, class_directory, shard, tmp_path, case):
    corrupt_data = shutil.copytree(class_directory, tmp_path / "corrupt")
    for image in ("red/0.png", "blue/1.png"):
        (corrupt_data / image).write_bytes(b"")
    if case == "sigmoid":
        flags["model"] = tiny.write_model(tmp_path / "model", init_logit_bias=-5)
    elif case == "resnet and bert":
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        text = tiny.write_hf_text_tower(tmp_path / "hf", **no_dropout)
        flags["model"] = tiny.write_model(tmp_path / "model", tiny.RESNET, text)
    else:
        flags |= {
            "softmax": {},
            "one shard": {"train_data": shard},
            "corrupt images": {"train_data": corrupt_data, "val_data": corrupt_data},
            "accumulation": {"batch_size": 8, "accum_freq": 4, "grad_checkpointing": True},
            "locked tower": {"lock_image": True},
            "feature cache": {"lock_image": True, "no_augment": True, "train_data": corrupt_data},
            "quick": {"quick": True, "no_lock_image": True},
            "lora": {
                "lora_rank": 2,
                "mix": 0.5,
                "train_data": class_directory,
                "max_classes": 3,
                "batch_size": 2,
            },
            "ema": {"select": "best", "train_data": class_directory, "max_steps": 12},
        }[case]
    reference = clipld.finetune(**flags)
    expected = read_weights(reference.model_path)
    update_norm = compute_distance(load_initial_weights(flags["model"]), expected)
    expected_norms = [event["grad_norm"] for event in read_events(reference, "step")]
    for fsdp in (False, True):
        directory = train_on_two_ranks(flags, fsdp)
        distance = compute_distance(read_weights(directory / "model"), expected)
        assert distance < 1e-3 * update_norm, directory.name
        assert read_summary(directory) == read_summary(reference.folder), directory.name
        norms = [event["grad_norm"] for event in read_events(directory, "step")]
        assert norms == pytest.approx(expected_norms, rel=1e-3), directory.name


def test_bf16_update_is_equal_under_ddp_and_fsdp(flags):
    flags["precision"] = "amp_bf16"
    ddp, fsdp = (read_weights(train_on_two_ranks(flags, fsdp) / "model") for fsdp in (False, True))
    assert {tensor.dtype for tensor in fsdp.values()} == {torch.float32}
    update_norm = compute_distance(ddp, load_initial_weights(flags["model"]))
    assert compute_distance(ddp, fsdp) < 1e-3 * update_norm


@parametrize_fsdp
def test_nan_on_one_rank_skips_step_on_all_and_names_sample(flags, fsdp):
    directory = train_on_two_ranks(flags, fsdp, processes.inject_nan_on_rank_1)
    assert [event["skipped"] for event in read_events(directory, "step")] == [False, True, False]
    (incident,) = read_events(directory, "incident")
    assert incident["stage"] == "input"
    assert [Path(name).suffix for name in incident["samples"]] == [".png"]


@parametrize_fsdp
def test_overflow_is_repaired_and_replayed(flags, tmp_path, fsdp):
    flags |= {"model": tiny.write_overflowing_model(tmp_path / "model"), "precision": "amp"}
    directory = train_on_two_ranks(flags, fsdp)
    assert read_summary(directory)["skipped_steps"] == 0
    assert run_command("replay", [str(next((directory / "incidents").iterdir()))]) == 0


@parametrize_fsdp
def test_unstable_run_rolls_back(flags, fsdp):
    flags |= {"opt": "adamw", "lr": 1, "max_steps": 20}
    assert read_summary(train_on_two_ranks(flags, fsdp))["rollbacks"] >= 1


@parametrize_fsdp
@pytest.mark.parametrize("case", ["stream", "dropout"])
def test_resume_is_bit_identical(flags, shard, fsdp, case):
    if case == "stream":
        flags |= ADAMW | {"train_data": shard, "train_num_samples": 128, "workers": 2}
    else:
        flags |= ADAMW | {"force_patch_dropout": 0.5, "grad_clip_norm": "auto"}
    directory = train_on_two_ranks(flags, fsdp)
    copy = copy_at_first_checkpoint(directory)
    train_on_two_ranks(flags | {"resume": copy}, fsdp)
    assert read_events(copy, "resume")[0]["step"] == 3
    assert tiny.are_weights_equal(read_weights(copy / "model"), read_weights(directory / "model"))
    if case == "stream":
        with pytest.raises(clipld.InputError, match="a stream requires the same ranks"):
            clipld.finetune(**flags, resume=directory)


@parametrize_fsdp
def test_one_device_resumes_two_ranks_with_same_global_batch(flags, fsdp):
    flags |= ADAMW
    directory = train_on_two_ranks(flags, fsdp)
    result = clipld.finetune(
        **flags | {"batch_size": 16}, resume=copy_at_first_checkpoint(directory)
    )
    expected = read_weights(directory / "model")
    update_norm = compute_distance(load_initial_weights(flags["model"]), expected)
    assert compute_distance(read_weights(result.model_path), expected) < 1e-2 * update_norm


def test_error_on_one_rank_ends_torchrun_job_with_its_message(default_flags, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "from clipld import TrainingError\n"
        "from clipld.cli.main import run_command\n"
        "from clipld.run import results\n"
        "from clipld.stability.guard import Guard\n"
        "def raise_error(*args): raise TrainingError('injected failure on rank 1')\n"
        "if os.environ['RANK'] == '1': Guard.apply_update = raise_error\n"
        "results.write_report = lambda *_: None\n"
        "sys.exit(run_command('train'))\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", tmp_path / "job.py"]
    command += tiny.format_flags(**default_flags, name="run")
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 1
    assert "error: injected failure on rank 1" in process.stderr
    assert "[rank0]: Traceback" not in process.stderr


def test_fsdp_rejects_non_elementwise_optimizer(default_flags):
    config = build_config(TrainConfig, default_flags | {"opt": "timm/lamb", "fsdp": True})
    with pytest.raises(clipld.InputError, match="cannot shard --opt timm/lamb"):
        plan_run(config, select_hardware("cpu", "fp32"), Ranks(0, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="ranks share the cache through /proc")
@pytest.mark.parametrize("image_cache", ["host", "disk"])
def test_ranks_of_a_node_share_image_cache(flags, tmp_path, image_cache):
    flags |= {"train_data": flags["val_data"], "val_data": None, "val_fraction": 0, "batch_size": 8}
    flags |= {"max_steps": 20, "image_cache": image_cache}
    train_on_two_ranks(flags, False, partial(processes.log_decodes, log := tmp_path / "decodes"))
    # The first step precedes the allocation. Private caches would decode about 75 images.
    assert 40 <= len(log.read_text().splitlines()) <= 40 + 8


def test_rank_that_waits_too_long_names_timeout_flag(flags):
    with pytest.raises(AssertionError, match=r"waited 0\.05 minutes .* raise --dist-timeout"):
        train_on_two_ranks(flags | {"dist_timeout": 0.05}, False, processes.stall_rank_1)


@pytest.mark.parametrize(
    ("shard_count", "microbatch_count", "expected"), [(1, 1, 40), (1, 2, 50), (2, 2, 20 - 10)]
)
def test_probe_reserves_second_gradient_for_ddp_accumulation(
    shard_count, microbatch_count, expected
):
    assert count_reserved_elements(20, 10, shard_count, microbatch_count) == expected
