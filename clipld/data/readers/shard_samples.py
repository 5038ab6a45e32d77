"""Groups a shard's members into samples, and extracts their captions and labels."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from clipld.config.schema import SourceConfig
from clipld.data import limits
from clipld.data.readers.caption_files import split_captions
from clipld.data.readers.columns import CAPTION_NAMES, LABEL_NAMES
from clipld.data.readers.encoding import decode_text
from clipld.data.readers.json_rows import extract_texts, parse_json
from clipld.data.readers.tar_members import UNUSED_MEMBERS, Member
from clipld.data.skipped import BadSample
from clipld.errors import InputError, summarize_error

# "title" comes last, because in img2dataset's JSON, as in most, it is not the caption.
_CAPTION_KEYS = (*CAPTION_NAMES[0][1:], *CAPTION_NAMES[1], "title")
# webdataset's key ends at the first dot. Here it includes numbers: cat.1.jpg is not cat.2.txt's.
_SAMPLE_KEY = re.compile(r"(.*/)?[^.]*(\.\d+(?=\.))*")
_KEY_FLAGS = {"image": "--image-key", "txt": "--text-key"}


class ShardSample(NamedTuple):
    name: str
    image: bytes
    captions: list[str]
    labels: list[str]
    location: dict[str, Any]  # the image's `file` and `offset`; empty if the shard is not seekable

    def get_texts(self, is_labelled: bool) -> list[str]:
        return self.labels if is_labelled else self.captions


def group_members(
    members: Iterable[Member], ignored_counts: Counter[str]
) -> Iterator[dict[str, Member]]:
    """Yield the members of each sample, keyed by kind.

    x.jpg, x.mask.png and x.txt form one sample, whose image is x.jpg. As in webdataset, so do
    x.input.jpg and x.outputs.txt. But x.a.jpg and x.b.jpg form two if each has its own text.
    """
    pending: list[dict[str, Member]] = []  # incomplete groups with one key
    for group in _group_by_stem(members, ignored_counts):
        is_complete = "image" in group and len(group) > 1
        if pending and (is_complete or _get_key(group) != _get_key(pending[0]) or pending[16:]):
            yield from _merge_groups(pending)
            pending = []
        if is_complete:
            yield group
        else:
            pending.append(group)
    yield from _merge_groups(pending)


def _get_key(group: dict[str, Member]) -> str:
    match = _SAMPLE_KEY.match(next(iter(group.values())).name)
    return match[0] if match else ""


def _merge_groups(groups: list[dict[str, Member]]) -> list[dict[str, Member]]:
    merged = {kind: member for group in groups for kind, member in group.items()}
    if "image" not in merged or len(merged) < 2:
        return groups
    for kind, flag in _KEY_FLAGS.items():
        if len(names := [group[kind].name for group in groups if kind in group]) > 1:
            suffix = names[0].removeprefix(_get_key(merged) + ".")
            raise InputError(
                f"{names[0]} and {names[1]} belong to one sample. Select one, as in {flag} "
                f"{suffix}. If they do not, pack the shard with tar --sort=name."
            )
    return [merged]


def _group_by_stem(
    members: Iterable[Member], ignored_counts: Counter[str]
) -> Iterator[dict[str, Member]]:
    group: dict[str, Member] = {}
    prefix = ""
    for member in members:
        stem = member.name.rpartition(".")[0] + "."
        if group and not (stem.startswith(prefix) or prefix.startswith(stem)):
            yield group
            group = {}
        prefix = min(stem, prefix, key=len) if group else stem
        if member.kind in group:
            ignored_counts[UNUSED_MEMBERS] += 1
        if member.kind not in group or len(member.name) < len(group[member.kind].name):
            group[member.kind] = member
    if group:
        yield group


def parse_sample(
    shard: str, shard_name: str, members: dict[str, Member], config: SourceConfig
) -> ShardSample | BadSample:
    image = members.pop("image", None)
    name = f"{shard_name}/{(image or next(iter(members.values()))).name}"
    if not (image and members):
        missing = "caption" if image else "image"
        return BadSample(name, f"no {missing} next to it; pack shards with tar --sort=name")
    try:
        texts = {kind: decode_text(m.data, config.encoding) for kind, m in members.items()}
        captions, labels = _extract_captions_and_labels(texts, config)
        for text in captions + labels:
            limits.check_size("the caption", len(text.encode()), limits.MAX_CAPTION_BYTES)
    except ValueError as error:
        return BadSample(name, summarize_error(error))
    location = {} if image.offset is None else {"file": shard, "offset": image.offset}
    return ShardSample(name, image.data, captions, labels, location)


def _extract_captions_and_labels(texts: dict[str, str], config: SourceConfig) -> list[list[str]]:
    """Prefer .txt and .cls members to the .json member, unless a column flag names a JSON field."""
    needs_json = config.csv_caption_key or config.csv_label_key or not texts.get("txt")
    row = parse_json(texts["json"]) if needs_json and "json" in texts else {}
    fields = {key.lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    json_text = texts.get("json", "") if config.infer_layout else ""

    def select_texts(key: str | None, default_keys: Iterable[str], kind: str) -> list[str]:
        if key:
            field = next(
                filter(bool, (extract_texts(fields.get(k)) for k in key.lower().split(";"))), []
            )
            lines = field or split_captions(texts.get(key, ""), json_text)
        else:
            value = next(filter(None, map(fields.get, default_keys)), None)
            lines = split_captions(texts.get(kind, ""), json_text)
            lines = lines or extract_texts(value)
        return [line.strip() for line in lines if line.strip()]

    captions = select_texts(config.csv_caption_key, _CAPTION_KEYS, "txt")
    return [captions, select_texts(config.csv_label_key, chain(*LABEL_NAMES), "cls")]
