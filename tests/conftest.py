import gc
import os
import time
from types import SimpleNamespace

# Libraries read these on import, and child processes inherit them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # pytest-xdist already runs one process per core

import pytest
import servers
import tiny
import tokenizer_cache  # noqa: F401

import clipld


@pytest.fixture(scope="session")
def model_name(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), quick_gelu=True)


@pytest.fixture(scope="session")
def class_directory(tmp_path_factory):
    return tiny.write_class_directories(tmp_path_factory.mktemp("classes"), images_per_class=20)


@pytest.fixture(scope="session")
def val_directory(tmp_path_factory):
    return tiny.write_class_directories(tmp_path_factory.mktemp("val"), images_per_class=10, seed=1)


@pytest.fixture(scope="session")
def caption_table(class_directory):
    return tiny.write_table(
        class_directory / "captions.csv", tiny.make_caption_rows(class_directory)
    )


@pytest.fixture(scope="session")
def pretrained_model_name(model_name, caption_table, tmp_path_factory):
    """The tiny model, trained on `caption_table`."""
    flags = {"max_steps": 80, "batch_size": 16, "lr": 2e-3, "val_fraction": 0, "precision": "fp32"}
    logs = tmp_path_factory.mktemp("pretrained")
    result = clipld.finetune(model=model_name, train_data=caption_table, logs=logs, **flags)
    return f"local-dir:{result.model_path}"


@pytest.fixture
def default_flags(model_name, class_directory, tmp_path):
    return {
        "model": model_name,
        "train_data": class_directory,
        "output_dir": tmp_path / "logs",
        "max_steps": 4,
        "batch_size": 8,
        "lr": 1e-3,
        "device": "cpu",
        "precision": "fp32",
    }


@pytest.fixture
def train_model(default_flags):
    """`finetune` with `default_flags`, which the keywords override."""
    return lambda **flags: clipld.finetune(**default_flags | flags)


@pytest.fixture
def sleeps(monkeypatch):
    """Record the durations of HTTP backoffs, instead of sleeping."""
    durations = []
    clock = SimpleNamespace(sleep=durations.append, time=time.time)
    monkeypatch.setattr("urllib3.util.retry.time", clock)
    return durations


@pytest.fixture
def server(tmp_path, sleeps):
    (tmp_path / "s").mkdir()
    with servers.serve_directory(tmp_path / "s") as file_server:
        yield file_server


@pytest.fixture(autouse=True, scope="session")
def disable_run_reports():
    """Rendering report.html takes longer than a tiny run. Its own tests enable it again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clipld.run.results.write_report", lambda *_: None)
        yield


@pytest.fixture(autouse=True, scope="session")
def disable_slow_cleanup():
    """No test observes a power failure or freed GPU memory, and each costs 5% of a tiny run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: None)
        patch.setattr("clipld.api.gc", SimpleNamespace(collect=lambda: None))
        yield


@pytest.fixture(autouse=True, scope="session")
def use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLIPLD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish():
    gc.freeze()  # garbage collection then skips the objects that the imports created


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise extension modules report leaks at exit
