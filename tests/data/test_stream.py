import functools
from collections import Counter

import pytest
import tiny

from clipld import InputError
from clipld.config.schema import SourceConfig
from clipld.data import stream
from clipld.data.discovery import find_sources
from clipld.data.skipped import SkipLog
from clipld.data.stream import StreamReader, open_stream
from clipld.training.step import TrainStep


@pytest.fixture
def rows(class_directory):
    return tiny.make_caption_rows(class_directory)[1::2]


@pytest.fixture
def server_url(server):
    return server.url


def open_pattern(pattern, val_fraction=0):
    sources = find_sources(pattern, SourceConfig())
    return open_stream(sources, SourceConfig(), None, val_fraction, SkipLog(0))


@pytest.mark.parametrize(("shard_count", "reader_count"), [(1, 1), (1, 4), (2, 5), (4, 4), (8, 2)])
def test_readers_partition_samples(class_directory, rows, tmp_path, shard_count, reader_count):
    source, *_ = open_pattern(tiny.write_shards(tmp_path / "s", class_directory, rows, shard_count))
    readers = [StreamReader(source, index, reader_count, [0]) for index in range(reader_count)]
    for _ in range(2):
        names = [
            reader.read_sample().name
            for reader in readers
            for _ in range(len(rows) // reader_count)
        ]
        assert len(set(names)) == len(rows)


def test_readers_yield_samples_despite_empty_shards(class_directory, rows, tmp_path):
    pattern = tiny.write_shards(tmp_path / "s", class_directory, rows[:2], shard_count=6)
    for reader_count in (3, 9):
        for index in range(reader_count):
            reader = StreamReader(open_pattern(pattern)[0], index, reader_count, [0])
            assert all(reader.read_sample().image for _ in range(5))


def test_buffer_is_bounded_and_excludes_validation_images(
    class_directory, rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(stream, "SHUFFLE_BUFFER_BYTES", 20_000)
    source, val = open_pattern(
        tiny.write_shards(tmp_path / "s", class_directory, rows), val_fraction=0.3
    )
    reader, counts = StreamReader(source, 0, 1, [0]), Counter()
    for _ in range(2 * len(source)):
        counts[reader.read_sample().image] += 1
        assert len(reader._buffer) < 5
    assert set(counts.values()) == {2}
    assert len(counts) + len(val) == len(rows)
    assert counts.keys().isdisjoint(val[row].image for row in range(len(val)))


def test_path_url_and_pipe_yield_identical_weights(
    train_model, class_directory, rows, tmp_path, server_url
):
    local = tiny.write_shards(tmp_path / "s", class_directory, rows, 3)
    sources = (local, server_url + "/{0..2}.tar", "pipe:cat " + local)
    results = [train_model(train_data=data, train_num_samples=32, max_steps=9) for data in sources]
    assert all(result.after for result in results)
    first, *others = (tiny.read_weights(result.model_path) for result in results)
    assert all(tiny.are_weights_equal(first, other) for other in others)


def test_length_is_required_only_beyond_preview(
    train_model, class_directory, rows, tmp_path, server_url, monkeypatch
):
    tiny.write_shards(tmp_path / "s", class_directory, rows)
    flags = {"train_data": server_url + "/0.tar", "val_data": server_url + "/0.tar"}
    assert train_model(**flags, max_steps=None, epochs=1).steps == 10
    monkeypatch.setattr(stream, "PREVIEW_SAMPLE_COUNT", 30)
    assert train_model(**flags).steps == 4
    with pytest.raises(InputError, match="--train-num-samples"):
        train_model(**flags, max_steps=None)


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_stream_samples_are_counted_once(train_model, class_directory, rows, tmp_path, workers):
    tiny.write_shards(tmp_path / "s", class_directory, rows)
    members = [
        ("a.png", b"invalid"),
        ("a.txt", "text"),
        ("b.png", b"unpaired"),
        ("c.txt", "unpaired"),
    ]
    tiny.write_tar(tmp_path / "s/1.tar", members)
    result = train_model(
        train_data=tmp_path / "s",
        train_num_samples=80,
        max_steps=30,
        workers=workers,
        val_fraction=0,
    )
    assert result.skipped_samples == len(tiny.read_events(result, "skipped_sample")) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [("{}/missing.tar", "404"), ("{}/unresponsive.tar", "timed out"), ("pipe:false", "status 1")],
)
def test_unreadable_stream_is_rejected(train_model, server, monkeypatch, source, message):
    monkeypatch.setattr("clipld.data.transports.http.TIMEOUT_SECONDS", 0.2)
    server.faults = ["stall"] * 20 * ("unresponsive" in source)
    with pytest.raises(InputError, match=message):
        train_model(train_data=source.format(server.url))


@pytest.mark.parametrize(("bad_interval", "should_raise"), [(40, False), (8, True)])
def test_skip_fraction_is_relative_to_samples_read(
    train_model, class_directory, tmp_path, bad_interval, should_raise
):
    image, members = (class_directory / "red/0.png").read_bytes(), []
    for n in range(1000):
        members += [
            (f"{n}.png", image),
            (f"{n}.txt", "" if n > 200 and n % bad_interval == 0 else str(n)),
        ]
    shard = tiny.write_tar(tmp_path / "0.tar", members)
    run_training = functools.partial(
        train_model, train_data=shard, train_num_samples=32, val_fraction=0
    )
    if should_raise:
        with pytest.raises(InputError, match="99 of 1,000 samples are unusable"):
            run_training()
    else:
        assert run_training().skipped_samples == 19


def test_extra_classes_require_fully_previewed_stream(
    train_model, class_directory, tmp_path, monkeypatch, capsys
):
    members = []
    for n, image in enumerate(sorted(class_directory.glob("*/*.png"))):
        members += [(f"{n}.png", image.read_bytes()), (f"{n}.cls", image.parent.name)]
    flags = {"train_data": tiny.write_tar(tmp_path / "0.tar", members), "train_num_samples": 80}
    train_model(**flags, dry_run=True)
    assert "against every class" in capsys.readouterr().out
    monkeypatch.setattr(stream, "PREVIEW_SAMPLE_COUNT", 50)
    train_model(**flags, dry_run=True)
    assert "softmax, against" not in capsys.readouterr().out


def test_stream_failure_saves_resumable_checkpoint(
    train_model, class_directory, rows, tmp_path, monkeypatch
):
    shards = tiny.write_shards(tmp_path / "s", class_directory, rows)
    flags = {"train_data": shards, "train_num_samples": 16, "max_steps": 6, "resume": "latest"}
    uninterrupted, step = train_model(**flags, name="uninterrupted"), TrainStep.run_step

    def remove_shard_and_step(self, batch):
        if batch.step == 1:
            (tmp_path / "s").rename(tmp_path / "moved")
        return step(self, batch)

    monkeypatch.setattr(TrainStep, "run_step", remove_shard_and_step)
    with pytest.raises(InputError, match="cannot be read"):
        train_model(**flags, name="run")
    (tmp_path / "moved").rename(tmp_path / "s")
    resumed = train_model(**flags, name="run")
    assert tiny.read_events(resumed, "resume")[0]["step"] == 2
    assert tiny.are_weights_equal(
        tiny.read_weights(resumed.model_path), tiny.read_weights(uninterrupted.model_path)
    )
