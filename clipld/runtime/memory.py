"""Budgets for a cache: half of what is free, up to a quarter of the total."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MAX_DISK_BYTES = 100 * 10**9
CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which is "" in cgroup v2: the limit's file, the usage's file, and the prefix of
# the hierarchical counters in memory.stat.
_CGROUP_LAYOUTS = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def get_host_budget(reserved_bytes: int) -> int:
    """Respect the memory limit of a container or a Slurm job, which psutil does not see."""
    memory = psutil.virtual_memory()
    limits = [(memory.available, memory.total), *_read_cgroup_limits()]
    return min(compute_budget(free - reserved_bytes, total) for free, total in limits)


def get_disk_budget(directory: Path, reserved_bytes: int) -> int:
    """Files on a tmpfs take memory, so its budget is at most the host's."""
    usage = shutil.disk_usage(directory)
    budget = min(MAX_DISK_BYTES, compute_budget(usage.free - reserved_bytes, usage.total))
    return min(budget, get_host_budget(reserved_bytes)) if is_in_memory(directory) else budget


def is_in_memory(directory: Path) -> bool:
    mounts = {Path(p.mountpoint): p.fstype for p in psutil.disk_partitions(all=True)}
    path = directory.resolve()
    return next(filter(None, map(mounts.get, [path, *path.parents])), "") == "tmpfs"


def compute_budget(free_bytes: int, total_bytes: int) -> int:
    return max(0, min(free_bytes // 2, total_bytes // 4))


def _read_cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield (free, total) for this process's cgroup and each ancestor that has a limit."""
    for line in CGROUP_FILE.read_text().splitlines() if CGROUP_FILE.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_LAYOUTS:
            continue
        limit_file, usage_file, prefix = _CGROUP_LAYOUTS[controller]
        for group in (path := Path(name.lstrip("/")), *path.parents):
            directory = CGROUP_ROOT / controller / group
            with suppress(OSError, ValueError):  # no such group is mounted, or its limit is "max"
                limit, usage = (int((directory / f).read_text()) for f in (limit_file, usage_file))
                stat = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(stat[f"{prefix}{key}_file"]) for key in ("active", "inactive"))
                yield limit - usage + page_cache, limit
