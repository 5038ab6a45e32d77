"""Files from earlier releases must load in this one. The files in stored/ are never rewritten."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest
import tiny

import clipld
from clipld.cli.main import run_command
from clipld.model.encoder import DualEncoder

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def test_interrupted_format_1_run_resumes_and_its_incident_replays(tmp_path):
    """The stored run overflowed in fp16 at step 1, was repaired, and got SIGTERM at step 3 of 6."""
    shutil.unpack_archive(STORED_DIRECTORY / "format-1.tar.xz", tmp_path, filter="data")
    open_clip.add_model_config(tmp_path / "stored-tiny.json")
    run_directory = tmp_path / "run"
    result = clipld.finetune(
        config=run_directory / "config.yaml", resume=run_directory, train_data=tmp_path / "data"
    )
    assert tiny.read_events(result, "resume")[0]["step"] == 3
    expected_losses = json.loads((tmp_path / "losses.json").read_text())
    losses = [event["loss"] for event in tiny.read_events(result, "step")]
    assert losses == pytest.approx(expected_losses, rel=5e-3)
    (incident,) = (run_directory / "incidents").iterdir()
    assert run_command("replay", [str(incident)]) == 0


def test_config_from_0_1_0_keeps_its_settings(model_name, class_directory, tmp_path):
    flags = {"model": model_name, "train_data": class_directory, "logs": tmp_path}
    result = clipld.finetune(config=STORED_DIRECTORY / "config-0.1.0.yaml", **flags)
    assert {event["clip_limit"] for event in tiny.read_events(result, "step")} == {1.0}
    rates = {layer["lr"] for layer in tiny.read_events(result, "start")[0]["plan"]}
    assert sorted(rates)[-2:] == pytest.approx([0.8 * 3e-5, 3e-5])


# The keys that 0.4.0 wrote. Other programs and later releases read them.
EVENT_KEYS = {
    "image_cache": "location capacity image_count gigabytes",  # since 0.5.0
    "start": "plan",
    "resume": "step folder",
    "step": "step loss grad_norm visual_grad_norm text_grad_norm other_grad_norm clip_limit "
    "clipped skipped lr_factor seconds",
    "eval": "step weights score top1 top5 examples",
    "mix": "share score retained examples",
    "skipped_sample": "name reason",
    "incident": "step stage module tower layer samples message folder",
    "repair": "step modules",
    "rollback": "step to_step reason message lr_scale",
    "out_of_memory": "chunk_size",
    "checkpoint": "step folder",
    "movement": "layers",
    "end": "status",
}
EVENT_ROW_KEYS = {
    ("start", "plan"): "tower layer parameters lr weight_decay",
    ("eval", "examples"): "text images",
    ("movement", "layers"): "tower layer moved",
}
IDENTITY_KEYS = {
    "batch": "chunk chunks ranks",
    "data": "train_data val_data retain_data",
    "settings": """model pretrained pretrained_image pretrained_text from_scratch force_quick_gelu
        force_image_size force_patch_dropout siglip train_num_samples val_fraction augment aug_cfg
        val_num_samples prompt lr visual_lr text_lr head_lr visual_layer_decay text_layer_decay wd
        visual_wd text_wd wd_exclude lock_image lock_image_unlocked_groups lock_text
        lock_text_unlocked_layers update_bn_stats lora_rank min_temperature max_classes
        retain_allowance mix imagenet_val opt beta1 beta2 eps momentum grad_clip_norm quick
        max_steps warmup lr_scheduler unfreeze_steps low_res_fraction backward_skip
        eval_every_n_steps select seed fp32_attention fp32_modules
        image_mean image_std image_interpolation image_resize_mode pixel_range
        caption_template force_context_length opt_kwargs class_names infer_layout
        train_data_upsampling_factors""",
}
STATE_KEYS = {
    "optimizer": "state groups",
    "progress": "step skipped_steps rollbacks lr_scale finished",
    "selection": "before last",
    "retained": "before",
    "health": "first_losses spreads skipped good_streak has_learned plateau streak doubt",
    "clipping": "norms spikes_in_a_row",
    "loss_scale": "value good_steps",
    "fp32": "names",
    "memory": "asked chunk_size",
    "skipped_samples": "seen",
}


def test_stored_keys_equal_those_of_0_4_0(
    train_model, class_directory, val_directory, tmp_path, monkeypatch
):
    def forward_with_limit(self, images=None, tokens=None):
        if images is not None and len(images) > 16:
            raise MemoryError
        return forward(self, images, tokens)

    forward, data = DualEncoder.forward, shutil.copytree(class_directory, tmp_path / "data")
    monkeypatch.setattr(DualEncoder, "forward", forward_with_limit)
    (data / "red/0.png").write_bytes(b"")
    # With these flags, the run and its resumption emit every kind of event.
    flags = {"model": tiny.write_overflowing_model(tmp_path / "model"), "precision": "amp"}
    flags |= {"train_data": data, "val_data": val_directory, "retain_data": val_directory}
    flags |= {"lr": 10, "batch_size": 32, "max_steps": 14, "save_every_n_steps": 13}
    directory = train_model(**flags).folder
    (directory / "summary.json").unlink()  # as after a kill
    train_model(**flags, resume=directory)

    events = list(map(json.loads, (directory / "events.jsonl").read_text().splitlines()))
    assert {event["event"] for event in events} == EVENT_KEYS.keys()
    for event in events:
        assert event.keys() == {"event", "time", *EVENT_KEYS[event["event"]].split()}
    for (kind, key), expected in EVENT_ROW_KEYS.items():
        assert tiny.read_events(directory, kind)[0][key][0].keys() == set(expected.split())

    identity = json.loads((directory / "identity.json").read_text())
    state = json.loads(min(directory.glob("checkpoints/*/state.json")).read_text())
    assert identity.keys() - {"split", "checksums"} == {
        "version",
        "precision",
        "workers",
        *IDENTITY_KEYS,
    }
    assert state.keys() == {"weights", "average", *STATE_KEYS}
    candidate_keys = {"step", "metrics", "weights", "share", "retained", "scale"}
    assert state["selection"]["last"].keys() == candidate_keys
    for stored, expected_keys in ((identity, IDENTITY_KEYS), (state, STATE_KEYS)):
        for section, expected in expected_keys.items():
            assert stored[section].keys() == set(expected.split()), section
