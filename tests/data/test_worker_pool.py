"""Parallel decoding, which is the default on a GPU."""

import multiprocessing.process
import os
import subprocess
import threading

import pytest
import tiny

from clipld.data import batch_crop, transforms
from clipld.data.images import decode_image


def test_run_starts_decoding_threads_once_and_stops_them(train_model, val_directory, monkeypatch):
    train_model(max_steps=1)  # libraries may start threads or processes on first use
    started_threads, decoding_threads, start_thread = [], set(), threading.Thread.start

    def record_start(thread):
        started_threads.append(thread)
        start_thread(thread)

    def record_decode(*args):
        decoding_threads.add(threading.current_thread())
        return decode_image(*args)

    def reject_child_process(*_, **__):
        pytest.fail("The run started a child process.")

    monkeypatch.setattr(threading.Thread, "start", record_start)
    for module in (transforms, batch_crop):  # validation and training
        monkeypatch.setattr(module, "decode_image", record_decode)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", reject_child_process)
    monkeypatch.setattr(subprocess.Popen, "__init__", reject_child_process)
    monkeypatch.setattr(os, "fork", reject_child_process, raising=False)

    result = train_model(workers=2, val_data=val_directory, max_steps=12, eval_every_n_steps=1)
    assert len(tiny.read_events(result, "eval")) > 12
    assert len(decoding_threads) == 2
    assert {t for t in started_threads if t.name.startswith("clipld-decode")} == decoding_threads
    for thread in started_threads:
        thread.join(timeout=60)
        assert not thread.is_alive(), thread.name


@pytest.mark.parametrize(
    "flags",
    [
        {"force_patch_dropout": 0.5},
        {
            "aug_cfg": [
                "color_jitter=(0.4,0.4,0.4,0.1)",
                "color_jitter_prob=0.8",
                "gray_scale_prob=0.3",
            ]
        },
        {"aug_cfg": ["use_timm=True", "re_prob=0.5", "color_jitter=0.4"]},
    ],
    ids=["patch dropout", "color jitter", "timm random erasing"],
)
def test_weights_are_independent_of_worker_count(train_model, flags):
    baseline, serial, parallel = (
        tiny.read_weights(train_model(**overrides, accum_freq=2, val_fraction=0).model_path)
        for overrides in ({}, flags | {"workers": 0}, flags | {"workers": 3})
    )
    assert tiny.are_weights_equal(serial, parallel)
    assert not tiny.are_weights_equal(serial, baseline)


def test_hf_tokenizer_weights_are_independent_of_worker_count(train_model, caption_table, tmp_path):
    model = tiny.write_model(tmp_path / "model", text=tiny.write_hf_text_tower(tmp_path / "hf"))
    flags = {"model": model, "train_data": caption_table, "max_steps": 12, "eval_every_n_steps": 3}
    serial, parallel = (train_model(**flags, select="last", workers=count) for count in (0, 3))
    assert tiny.read_outputs(serial.folder) == tiny.read_outputs(parallel.folder)
