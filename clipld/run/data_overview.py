"""The lines of the plan that show how the data was understood."""

from collections import Counter
from collections.abc import Iterable

from clipld.data.index import DatasetIndex
from clipld.data.inspection import sample_evenly
from clipld.data.skipped import SkipLog
from clipld.redaction import redact_sample_name, redact_urls

EXAMPLE_COUNT = 3
MAX_REASON_COUNT = 12
MAX_CAPTION_LENGTH = 200


def describe_layouts(skips: SkipLog) -> str:
    return _join_lines(dict.fromkeys(skips.layouts))


def describe_examples(index: DatasetIndex) -> str:
    """Return the first, middle and last (image, caption) pairs, with any class in its prompt."""
    lines = []
    for row in sample_evenly(len(index), EXAMPLE_COUNT):
        name = redact_sample_name(index.images.get_value(index.image_ids[row], "name"))
        caption = redact_urls(index.get_captions(index.text_ids[row])[0])
        ellipsis = "..." * (len(caption) > MAX_CAPTION_LENGTH)
        lines.append(f"{name}  {caption[:MAX_CAPTION_LENGTH]!r}{ellipsis}")
    return _join_lines(lines)


def describe_omissions(skips: SkipLog) -> str:
    """Return the number of files and rows that were left out, for each reason."""
    skipped = Counter({f"skipped: {reason}": n for reason, n in skips.count_reasons().items()})
    counts = (skipped + skips.ignored_counts).most_common()
    if rest := counts[MAX_REASON_COUNT:]:
        counts[MAX_REASON_COUNT:] = [("for other reasons", sum(count for _, count in rest))]
    return _join_lines(f"{count:,} {reason}" for reason, count in counts)


def _join_lines(lines: Iterable[str]) -> str:
    """Escape control characters, which a terminal would interpret, and redact URLs."""
    escaped = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    return "\n".join(map(redact_urls, escaped))
