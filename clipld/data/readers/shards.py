"""The webdataset reader: the samples of a list of tar shards."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data.readers.shard_samples import ShardSample, group_members, parse_sample
from clipld.data.readers.tar_members import Member, TruncatedTarError, read_members
from clipld.data.readers.truncation import estimate_lost_count
from clipld.data.skipped import BadSample
from clipld.errors import InputError, format_count, summarize_error
from clipld.redaction import get_public_name

MAX_NEIGHBOR_COUNT = 3  # shards that may be read to estimate the length of a truncated one
KIND_SAMPLE_COUNT = 20  # the first samples of a source decide between captions and labels

type SampleConverter = Callable[[ShardSample], ShardSample]
type SampleIterator = Iterator[ShardSample | BadSample]


class ShardList:
    """Reads shards by index. Samples and errors have `names`, which hold no credentials."""

    def __init__(
        self,
        locations: list[str],
        config: SourceConfig,
        converters: Sequence[SampleConverter | None] = (),
    ):
        self._locations, self._config = locations, config
        self._converters = converters or [None] * len(locations)
        names = [get_public_name(shard) if is_remote(shard) else shard for shard in locations]
        counts = Counter(dict(zip(locations, names, strict=True)).values())
        self.names = [f"{n}#{index}" if counts[n] > 1 else n for index, n in enumerate(names)]
        self._sample_counts: dict[int, int] = {}  # by shard index; 0 if it is truncated

    def __len__(self) -> int:
        return len(self._locations)

    def open_shards(self, order: Iterable[int]) -> tuple[SampleIterator, bool]:
        """Return (samples, is_labelled)."""
        samples = chain.from_iterable(self.read_shard(i, threading.Event()) for i in order)
        first_samples = list(islice(samples, KIND_SAMPLE_COUNT))
        valid = [sample for sample in first_samples if isinstance(sample, ShardSample)]
        captions, labels = [s.captions for s in valid], [s.labels for s in valid]
        is_labelled = uses_labels(captions, labels, self._config)
        return chain(first_samples, samples), is_labelled

    def read_shard(
        self, index: int, stop_event: threading.Event, ignored_counts: Counter[str] | None = None
    ) -> SampleIterator:
        """Yield samples up to the end or a truncation. Raise on an I/O error or an invalid file."""
        location, name, read_count = self._locations[index], self.names[index], 0
        convert = self._converters[index]
        try:
            for members in self._read_groups(index, stop_event, ignored_counts):
                sample = parse_sample(location, name, members, self._config)
                yield convert(sample) if convert and isinstance(sample, ShardSample) else sample
                read_count += 1
            self._sample_counts[index] = read_count
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        except OSError as error:
            problem = f"{name} cannot be read ({summarize_error(error)})"
            raise InputError(f"{problem}. Check that it exists and is accessible.") from None
        except TruncatedTarError as error:
            if not read_count:
                problem = f"{name} cannot be read as a tar file ({error})"
                raise InputError(f"{problem}. Check that it exists and is complete.") from None
            self._sample_counts[index] = 0
            neighbor_counts = self._count_neighbor_samples(index, stop_event)
            lost = estimate_lost_count(location, read_count, error.unread_ratio, neighbor_counts)
            reason = f"truncated after {format_count(read_count, 'sample')}, losing about {lost:,}"
            source_count = len(self) * (read_count + lost)
            yield BadSample(f"the rest of {name}", f"{reason} ({error})", lost, source_count)

    def _read_groups(
        self, index: int, stop_event: threading.Event, ignored_counts: Counter[str] | None = None
    ) -> Iterator[dict[str, Member]]:
        counts = Counter[str]() if ignored_counts is None else ignored_counts
        members = read_members(self._locations[index], stop_event, self._config, counts)
        return group_members(members, counts)

    def _count_neighbor_samples(self, index: int, stop_event: threading.Event) -> Iterator[int]:
        """Yield the sample counts of the nearest shards. The last one is often short."""
        nearby = range(max(0, index - MAX_NEIGHBOR_COUNT), index + MAX_NEIGHBOR_COUNT + 1)
        others = [other for other in nearby if other != index and other < len(self)]
        others.sort(key=lambda other: (other == len(self) - 1, abs(other - index)))
        for other in others[:MAX_NEIGHBOR_COUNT]:
            if other not in self._sample_counts:
                with suppress(OSError, InputError, TruncatedTarError):
                    samples = self._read_groups(other, stop_event)
                    self._sample_counts[other] = sum(1 for _ in samples)
            if stop_event.is_set():
                raise InputError("The run is stopping.")
            yield self._sample_counts.get(other, 0)


def uses_labels(captions: list[list[str]], labels: list[list[str]], config: SourceConfig) -> bool:
    """Decide from the texts of a source's first samples. Captions have priority."""
    has_only_labels = any(labels) and not any(captions)
    return bool(config.csv_label_key) or (has_only_labels and not config.csv_caption_key)


def has_tar_suffix(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def is_shard(file: str) -> bool:
    if is_remote(file):
        return True
    with Path(file).open("rb") as stream:
        return stream.read(512)[257:262] == b"ustar" or has_tar_suffix(file)
