"""Estimates how many samples a truncated shard has lost. A tar file does not store its length."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from clipld.config.value_parsers import is_remote

MIN_NEIGHBOR_RATIO = 0.8  # a shard with fewer samples than this, per sample read, is no reference


def estimate_lost_count(
    location: str, read_count: int, unread_ratio: float, neighbor_counts: Iterable[int]
) -> int:
    """Use the first evidence available. `neighbor_counts`, of complete shards, may be lazy."""
    if (declared_count := _read_declared_count(location)) >= read_count:
        return max(1, declared_count - read_count)
    if unread_ratio:
        return round(read_count * unread_ratio) + 1
    references = (count for count in neighbor_counts if count >= MIN_NEIGHBOR_RATIO * read_count)
    # With no reference, the cut is equally likely to be before or after the middle.
    return max(1, next(references, 2 * read_count) - read_count)


def _read_declared_count(location: str) -> int:
    """Return the count in open_clip's sizes.json or img2dataset's statistics, or 0."""
    path = Path(location)
    candidates = {"sizes.json": path.name, f"{path.stem}_stats.json": "successes"}
    for name, key in () if is_remote(location) else candidates.items():
        with suppress(OSError, ValueError, LookupError, TypeError):
            return int(json.loads(path.with_name(name).read_bytes())[key])
    return 0
