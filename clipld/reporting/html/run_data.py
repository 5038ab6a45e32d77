"""The data of a run's report: parsed events, and example retrievals before and after training."""

import base64
import io
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json
from PIL import Image, ImageOps

from clipld.config.sources import redact_options
from clipld.data.images import decode_image
from clipld.data.index import DatasetIndex
from clipld.data.pixel_values import PixelRange
from clipld.redaction import redact_sample_name
from clipld.reporting.paths import Anonymizer

type Event = dict[str, Any]

THUMBNAIL_SIZE = (128, 128)
_STEP_FIELDS = ("step", "loss", "grad_norm", "visual_grad_norm", "text_grad_norm", "clip_limit")
_STEP_SCHEMA = pa.schema(dict.fromkeys(_STEP_FIELDS, pa.float64()))
_READ_BUFFER_BYTES = 1 << 23


@dataclass(frozen=True)
class RunData:
    summary: dict[str, Any]
    config: dict[str, Any]
    events: dict[str, list[Event]]  # by name, except "step"; a missing name gives []
    curves: dict[str, np.ndarray]  # the fields of the step events in file order; null is NaN
    layers: list[Event]  # the rows of the optimizer plan, each with its weight change, `moved`
    interpolations: list[Event]  # the "mix" events, sorted by their coefficient, `share`

    def get_evaluations(self, step: int | None, weights: str) -> list[Event]:
        events = self.events["eval"]
        return [e for e in events if e["step"] == step and e.get("weights", "raw") == weights]

    @property
    def selected_evaluations(self) -> list[Event]:
        weights = self.summary.get("selected_weights", "raw")
        return self.get_evaluations(self.summary.get("selected_step"), weights)


class Hit(NamedTuple):
    name: str
    thumbnail: str | None  # a data: URL, or None if the image cannot be read
    is_match: bool


def load_run_data(summary: dict, config: dict, events_file: Path) -> RunData:
    events, curves = _read_events(events_file)
    config = redact_options(config)  # an earlier release may have written it
    anonymize = Anonymizer([*config.values(), events_file]).anonymize_value
    summary, config = anonymize(summary), anonymize(config)
    events.update({kind: anonymize(events[kind]) for kind in ("incident", "rollback")})
    plan = events["start"][-1]["plan"] if events["start"] else []
    movement = events["movement"][-1]["layers"] if events["movement"] else []
    changes = {(row["tower"], row["layer"]): row["moved"] for row in movement}
    layers = [row | {"moved": changes.get((row["tower"], row["layer"]))} for row in plan]
    by_alpha = {event["share"]: event for event in events["mix"]}  # a resumed run may repeat them
    return RunData(summary, config, events, curves, layers, [by_alpha[a] for a in sorted(by_alpha)])


def _read_events(file: Path) -> tuple[dict[str, list[Event]], dict[str, np.ndarray]]:
    """Parse step events with Arrow, because a million dicts would take a gigabyte."""
    events: dict[str, list[Event]] = defaultdict(list)
    tables = [_STEP_SCHEMA.empty_table()]
    options = pyarrow.json.ParseOptions(_STEP_SCHEMA, unexpected_field_behavior="ignore")
    with file.open("rb") as stream:
        while lines := stream.readlines(_READ_BUFFER_BYTES):
            step_lines = []
            for line in lines if lines[-1].endswith(b"\n") else lines[:-1]:  # drop a partial write
                if line.startswith(b'{"event": "step",'):
                    step_lines.append(line)
                else:
                    event = json.loads(line)
                    events[event["event"]].append(event)
            if step_lines:
                block = io.BytesIO(b"".join(step_lines))
                tables.append(pyarrow.json.read_json(block, parse_options=options))
    table = pa.concat_tables(tables)
    return events, {name: table[name].to_numpy() for name in _STEP_FIELDS}


def collect_queries(
    run: RunData, val: DatasetIndex, pixel_range: PixelRange | None
) -> list[tuple[str, dict[str, list[Hit]]]]:
    """Return each example text with the images that it retrieves "Before" and "After" training."""
    alpha = run.summary.get("selected_share", 1)
    after = _get_ranking([event for event in run.interpolations if event["share"] == alpha])
    if not after and alpha == 1:  # "eval" events never describe interpolated weights
        after = _get_ranking(run.selected_evaluations)
    rankings = {"Before": _get_ranking(run.get_evaluations(0, "raw")), "After": after}
    image_ids = {i for ranking in rankings.values() for ids in ranking.values() for i in ids}
    # Sorted, because Parquet images are read one row group at a time.
    thumbnails = {
        image_id: _make_thumbnail(val, image_id, pixel_range) for image_id in sorted(image_ids)
    }

    def make_hits(text_id: int, ids: list[int]) -> list[Hit]:
        matches = val.image_ids[val.text_ids == text_id]
        names = {i: Path(redact_sample_name(val.get_image_name(i))).name for i in ids}
        return [Hit(names[i], thumbnails[i], i in matches) for i in ids]

    anonymize = Anonymizer([val.root]).anonymize_value
    return [
        (
            anonymize(val.get_text(i)),
            {s: make_hits(i, ids[i]) for s, ids in rankings.items() if ids},
        )
        for i in rankings["Before"] or rankings["After"]
    ]


def _get_ranking(events: list[Event]) -> dict[int, list[int]]:
    """Return image ids by text id from the last event. Earlier ones were rolled back or redone."""
    examples = events[-1].get("examples") if events else None
    return {example["text"]: example["images"] for example in examples or []}


def _make_thumbnail(val: DatasetIndex, image_id: int, pixel_range: PixelRange | None) -> str | None:
    try:
        image = decode_image(val.get_image(image_id)[1], max(THUMBNAIL_SIZE), pixel_range)
    except (OSError, pa.ArrowException):  # its shard or Parquet file no longer exists
        return None
    if isinstance(image, str):
        return None
    ImageOps.fit(image, THUMBNAIL_SIZE, Image.Resampling.HAMMING).save(file := io.BytesIO(), "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
