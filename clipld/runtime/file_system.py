"""File system checks that never mistake an I/O error, or another host's disk, for absence."""

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from clipld.errors import InputError
from clipld.runtime.distributed import Ranks

VISIBILITY_TIMEOUT_SECONDS = 5  # a network file system may show a new file late


def is_present(path: Path) -> bool:
    """Like `Path.exists`, which returns False on any error, but raise on EIO or EACCES."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def check_shared_directory(directory: Path, ranks: Ranks) -> None:
    """Raise on every rank unless all see a file that rank 0 creates at or above `directory`."""
    if ranks.world_size == 1:
        return
    ancestors = [directory, *directory.parents]

    def create_probe() -> tuple[int, str]:
        depth = next(depth for depth, path in enumerate(ancestors) if os.path.isdir(path))  # noqa: PTH112
        probe = tempfile.NamedTemporaryFile(prefix=".probe-", dir=ancestors[depth])  # noqa: SIM115
        return depth, Path(stack.enter_context(probe).name).name

    with ExitStack() as stack:
        depth, name = ranks.run_on_main(create_probe)
        parent = ancestors[min(depth, len(ancestors) - 1)]
        deadline = time.monotonic() + VISIBILITY_TIMEOUT_SECONDS
        # Listing the directory, unlike a lookup, refreshes NFS's cache of it.
        while not (is_visible := (parent / name).exists()) and time.monotonic() < deadline:
            time.sleep(0.1)
            list(parent.glob(".probe-*"))
        visibility = ranks.all_gather_object(is_visible)
    if not all(visibility):
        raise InputError(
            f"Rank {visibility.index(False)} does not see the files that rank 0 writes in "
            f"{directory}. Give all ranks the same --output-dir, on a shared file system."
        )
