"""The log of samples that were skipped as unusable."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from clipld.errors import InputError
from clipld.redaction import redact_sample_name, redact_urls

MAX_WARNING_COUNT = 10
TOLERATED_SKIP_COUNT = 10  # this many never stop a run, unless they are over half of its data


class BadSample(NamedTuple):
    name: str
    reason: str
    # Only for the rest of a truncated shard, the estimated numbers of samples:
    sample_count: int = 1  # that were lost
    source_count: int = 0  # in all the shards of its source


class SkipLog:
    """Records each bad sample once, by name, and raises if they exceed `max_fraction`."""

    def __init__(self, max_fraction: float):
        self.max_fraction = max_fraction
        self.reasons: dict[str, str] = {}  # by sample name
        self.layouts: list[str] = []  # how each source was understood, for the plan
        self.labels = set[str]()  # as stored in the sources so far, so that all are named alike
        self.ignored_counts = Counter[str]()  # files and rows that are not samples, by reason
        self._extra_counts: dict[str, int] = {}  # for a name that stands for several samples
        self._listener: Callable[[BadSample], None] = lambda sample: None
        self._restored: dict[str, str] = {}  # already reported before the run was resumed

    @property
    def sample_count(self) -> int:
        return len(self.reasons) + sum(self._extra_counts.values())

    def count_reasons(self) -> Counter[str]:
        counts = Counter(self.reasons.values())
        for name, extra_count in self._extra_counts.items():
            counts[self.reasons[name]] += extra_count
        return counts

    def set_listener(self, listener: Callable[[BadSample], None]) -> None:
        """Call `listener` for every bad sample, including those already recorded."""
        self._listener = listener
        for name in sorted(self.reasons.keys() - self._restored.keys()):
            listener(BadSample(name, self.reasons[name]))

    def record_failures(
        self,
        bad_samples: Sequence[BadSample],
        failure_count: int,
        read_count: int,
        total_count: int,
    ) -> None:
        """Record the latest of `failure_count` in `read_count` reads of `total_count` samples."""
        for sample in bad_samples:
            name, reason = redact_sample_name(sample.name), redact_urls(sample.reason)
            if sample.sample_count > 1:
                self._extra_counts[name] = sample.sample_count - 1
            if name not in self.reasons:
                self.reasons[name] = reason
                self._listener(BadSample(name, reason))
                if len(self.reasons) <= MAX_WARNING_COUNT:
                    logging.getLogger(__name__).warning("Skipping %r: %s", name, reason)
        tolerated_count = min(TOLERATED_SKIP_COUNT, total_count // 2)
        is_tolerated = min(failure_count, self.sample_count) <= tolerated_count
        if bad_samples and not is_tolerated and failure_count > self.max_fraction * read_count:
            raise InputError(
                f"{failure_count:,} of {read_count:,} samples are unusable, such as "
                f"{bad_samples[0].name!r} ({bad_samples[0].reason}). Repair the data, or raise "
                f"--max-skipped-fraction from {self.max_fraction:g}."
            )

    def check_truncations(
        self, bad_samples: Iterable[BadSample], total_count: int | None = None
    ) -> None:
        """Compare a stream's truncations with all of its shards, not only those read so far."""
        if truncations := sorted({s.name: s for s in bad_samples if s.source_count}.values()):
            total_count = total_count or max(sample.source_count for sample in truncations)
            lost_count = sum(sample.sample_count for sample in truncations)
            self.record_failures(truncations, lost_count, total_count, total_count)

    def state_dict(self) -> dict[str, Any]:
        """Each entry is [name, reason], followed by its number of further samples, if any."""
        extras = {name: [count] for name, count in self._extra_counts.items()}
        return {
            "seen": [[*item, *extras.get(item[0], ())] for item in sorted(self.reasons.items())]
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stored_name, reason, *extra_count in state["seen"]:
            self._restored[name := redact_sample_name(stored_name)] = redact_urls(reason)
            if extra_count:
                self._extra_counts.setdefault(name, extra_count[0])
        self.reasons |= self._restored
