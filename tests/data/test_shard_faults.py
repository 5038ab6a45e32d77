"""Truncated shards, failing servers, and commands that fail or stall."""

import json
import signal
import tarfile
from functools import partial

import numpy as np
import processes
import psutil
import pytest
import tiny

from clipld import InputError
from clipld.config.schema import SourceConfig
from clipld.data import stream
from clipld.data.discovery import find_sources
from clipld.data.readers.shards import ShardList
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset

pytestmark = processes.requires_fork  # and a POSIX shell


def write_shard(file, sample_count=100, seed=0):
    rng, members = np.random.default_rng(seed), []
    for n in range(sample_count):
        members += [(f"{n}.jpg", rng.bytes(3000)), (f"{n}.txt", f"caption {n}")]
    file.parent.mkdir(exist_ok=True)
    return tiny.write_tar(file, members, "w:gz" if file.suffix == ".tgz" else "w")


def truncate_file(file, fraction):
    file.write_bytes(file.read_bytes()[: int(fraction * file.stat().st_size)])


def read_samples(pattern):
    shards = ShardList(find_sources(str(pattern), SourceConfig())[0].files, SourceConfig())
    return list(shards.open_shards(range(len(shards)))[0])


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
@pytest.mark.parametrize("transport", ["index", "stream", "http", "pipe"])
def test_lost_samples_are_counted_and_limited(server, suffix, transport):
    for index in range(3):
        write_shard(server.directory / f"{index}.{suffix}", seed=index)
    truncate_file(server.directory / f"1.{suffix}", 0.25)
    prefix = {"http": server.url, "pipe": f"pipe:cat {server.directory}"}
    pattern = f"{prefix.get(transport, server.directory)}/{{0..2}}.{suffix}"

    def count_usable_samples(skips):
        if transport == "index":
            return len(read_dataset(pattern, "--train-data", SourceConfig(), skips))
        sources = find_sources(pattern, SourceConfig())
        return len(stream.open_stream(sources, SourceConfig(), None, 0, skips)[0])

    assert count_usable_samples(skips := SkipLog(0.3)) + skips.sample_count == 300
    with pytest.raises(InputError, match=r"[78]\d of 300 samples are unusable.*truncated"):
        count_usable_samples(SkipLog(0.05))


@pytest.mark.parametrize("fault", ["half", "sizes.json", "0_stats.json", "zeros", "header", "pax"])
def test_loss_of_single_shard_is_estimated(tmp_path, fault):
    data = (shard := write_shard(tmp_path / "0.tar", 200)).read_bytes()
    cut = data.index(b"100.jpg" if fault in ("half", "pax") else b"30.jpg")
    extended = tarfile.TarInfo("x" * 200).tobuf(tarfile.PAX_FORMAT)[:1200]
    rest = {"zeros": bytes(len(data) - cut), "header": b"x" + data[cut + 1 :], "pax": extended}
    shard.write_bytes(data[:cut] + rest.get(fault, b""))
    (tmp_path / fault).write_text(json.dumps({"0.tar": 200, "successes": 200}))
    *samples, truncation = read_samples(shard)
    assert len(samples) + truncation.sample_count == pytest.approx(200, abs=8)


def test_padding_of_large_records_is_not_a_loss(tmp_path):
    data = (shard := write_shard(tmp_path / "0.tar")).read_bytes()
    shard.write_bytes(data.ljust(1 << 20, b"\0"))
    assert len(read_samples(shard)) == 100


def test_truncation_beyond_preview_is_relative_to_all_shards(
    train_model, class_directory, tmp_path, monkeypatch
):
    rows = tiny.make_caption_rows(class_directory)
    pattern = tiny.write_shards(tmp_path / "s", class_directory, rows, 4)
    truncate_file(tmp_path / "s/3.tar", 0.3)
    monkeypatch.setattr(stream, "PREVIEW_SAMPLE_COUNT", 20)
    train = partial(train_model, train_data=pattern, train_num_samples=32, resume="latest")
    with pytest.raises(InputError, match=r"2\d of 160 samples are unusable"):
        train(name="run")
    assert 25 <= train(name="run", max_skipped_fraction=0.2).skipped_samples <= 30


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
@pytest.mark.parametrize("supports_range", [True, False])
@pytest.mark.parametrize("sends_length", [True, False])
def test_http_faults_leave_samples_unchanged(server, sleeps, suffix, supports_range, sends_length):
    write_shard(server.directory / f"0.{suffix}")
    expected = read_samples(url := f"{server.url}/0.{suffix}")
    server.supports_range, server.sends_length = supports_range, sends_length
    server.faults = [429, 503, "reset", 0.3, 500, 0.6, 0.9]
    assert read_samples(url) == expected
    assert 7 in sleeps
    assert "Range" in server.requests[-1]


@pytest.mark.parametrize("faults", [[503] * 20, [0.5] + [0.0] * 20, [0.5, 403]])
def test_persistent_http_fault_is_an_error_and_not_a_truncation(server, faults, caplog):
    write_shard(server.directory / "0.tar")
    server.faults = ["reset", *faults]
    with pytest.raises(InputError, match=r"0\.tar cannot be read \(") as error:
        read_samples(f"{server.url}/0.tar?signature=hunter2")
    assert len(server.requests) <= 14
    assert "hunter2" not in str(error.value) + caplog.text


def test_failed_command_is_run_again(tmp_path):
    shard, marker = write_shard(tmp_path / "0.tar"), tmp_path / "marker"
    command = f"pipe:test -e {marker} && exec cat %s; touch {marker}; head -c 99999 {shard}; false"
    assert len(read_samples(command % shard)) == 100
    marker.unlink()
    with pytest.raises(InputError, match="content changed"):
        read_samples(command % write_shard(tmp_path / "1.tar", seed=1))


def test_silent_command_times_out(monkeypatch):
    monkeypatch.setattr("clipld.data.transports.reader.COMMAND_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match="timed out"):
        read_samples("pipe:sleep 60")


@pytest.mark.parametrize(("workers", "signal_number"), [(0, signal.SIGINT), (2, signal.SIGTERM)])
def test_signal_ends_stalled_stream_with_checkpoint(
    default_flags, class_directory, tmp_path, workers, signal_number
):
    tiny.write_shards(tmp_path / "s", class_directory, tiny.make_caption_rows(class_directory))
    run_directory, marker = tmp_path / "logs/run", tmp_path / "stalled"
    stall = f"test -e {run_directory} && touch {marker} && sleep 60"
    flags = default_flags | {"train_data": f"pipe:{stall}; cat {tmp_path}/s/0.tar"}
    with processes.start_training(tiny.format_flags(**flags, workers=workers, name="run")) as child:
        processes.wait_until(marker.exists)
        commands = (process := psutil.Process(child.pid)).children(recursive=True)
        process.send_signal(signal_number)
        child.process.join(20)
        assert child.process.exitcode == 128 + signal_number, child.read_output()
    assert not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in commands)
    assert tiny.read_summary(run_directory)["skipped_samples"] == 0
    assert tiny.read_events(run_directory, "checkpoint")
