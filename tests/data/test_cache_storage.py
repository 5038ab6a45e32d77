"""Where the image cache is allocated, and its budgets."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from clipld.data import spill
from clipld.data.cache_storage import StorageAllocator
from clipld.runtime import memory
from clipld.runtime.distributed import Ranks

CPU, SHAPE, IMAGE_BYTES = torch.device("cpu"), (4, 7, 3), 100  # including the slot


@pytest.mark.parametrize(
    ("host", "disk", "expected"),
    [
        (50, 99, ("host", 50)),
        (49, 50, ("disk", 50)),
        (30, 20, ("host", 30)),
        (0, 9, ("disk", 9)),
        (0, 0, None),
    ],
)
def test_auto_takes_first_location_that_fits_or_else_largest(
    monkeypatch, tmp_path, host, disk, expected
):
    monkeypatch.setattr(memory, "get_host_budget", lambda *_: host * IMAGE_BYTES)
    monkeypatch.setattr(memory, "get_disk_budget", lambda *_: disk * IMAGE_BYTES)
    storage = StorageAllocator("auto", CPU, Ranks(), tmp_path).allocate_storage(50, SHAPE)
    assert (storage and (storage.location, len(storage.pixels))) == expected
    assert not list(tmp_path.iterdir())  # so a kill leaves nothing


def test_full_disk_gives_no_cache(monkeypatch, tmp_path):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", fail)
    assert StorageAllocator("disk", CPU, Ranks(), tmp_path).allocate_storage(50, SHAPE) is None


def test_disk_budget_leaves_room_for_checkpoints(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9000, total=10**6))
    allocator = StorageAllocator("disk", CPU, Ranks(), tmp_path, parameter_count=100)
    assert len(allocator.allocate_storage(50, SHAPE).pixels) == (9000 - 6400) // 2 // IMAGE_BYTES


@pytest.mark.parametrize(
    ("line", "directory", "names", "prefix"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), ""),
        ("0::/unmounted", ".", ("memory.max", "memory.current"), ""),
        (
            "4:memory:/job",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_host_budget_respects_cgroup_limit(monkeypatch, tmp_path, line, directory, names, prefix):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (group := tmp_path / directory).mkdir(parents=True, exist_ok=True)
    for name, value in zip(names, (8000, 7000), strict=True):
        (group / name).write_text(f"{value}\n")
    (group / "memory.stat").write_text(f"{prefix}active_file 300\n{prefix}inactive_file 700\n")
    (tmp_path / "cgroup").write_text(f"5:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_host_budget(reserved_bytes=200) == 900


def test_spill_file_on_tmpfs_respects_memory_budget(monkeypatch):
    monkeypatch.setattr(spill, "is_in_memory", lambda _: True)
    monkeypatch.setattr(spill, "get_host_budget", lambda _: 10)
    file = spill.SpillFile()
    assert [file.append_images(key, [b"1234"]) for key in range(3)] == [0, 4, None]
