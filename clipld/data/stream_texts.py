"""Gives a stream's samples the class names and captions that an index of them would have."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from clipld.config.schema import DEFAULT_PROMPTS, SourceConfig
from clipld.data.class_names import ClassNamer, find_class_namer
from clipld.data.discovery import Source
from clipld.data.index import apply_prompts
from clipld.data.readers.shard_samples import ShardSample
from clipld.data.readers.shards import SampleConverter, ShardList
from clipld.data.skipped import SkipLog

LABEL_PREVIEW_COUNT = 1_000  # samples whose labels choose the rule that names a source's classes


def make_sample_converters(
    sources: Sequence[Source], config: SourceConfig, skips: SkipLog
) -> list[SampleConverter | None]:
    """Return a converter for each shard of a labelled source, and None for each other shard."""
    namers = [_find_namer(source, config) for source in sources]
    prompts = () if all(namers) else config.prompt or DEFAULT_PROMPTS
    skips.layouts += [namer.description for namer in namers if namer and namer.description]
    return [
        namer and partial(_convert_labels, namer, prompts)
        for source, namer in zip(sources, namers, strict=True)
        for _ in source.files
    ]


def _find_namer(source: Source, config: SourceConfig) -> ClassNamer | None:
    samples, is_labelled = ShardList(source.files, config).open_shards(range(len(source.files)))
    if not is_labelled:
        return None
    valid = (s for s in islice(samples, LABEL_PREVIEW_COUNT) if isinstance(s, ShardSample))
    return find_class_namer({label for s in valid for label in s.labels}, source.directory, config)


def _convert_labels(
    namer: ClassNamer, prompts: tuple[str, ...], sample: ShardSample
) -> ShardSample:
    """With `prompts`, the stream also has captioned sources, so each label becomes a caption."""
    names = list(map(namer.get_name, sample.labels))
    captions = [apply_prompts(name, prompts)[0] for name in names] if prompts else sample.captions
    return sample._replace(labels=names, captions=captions)
