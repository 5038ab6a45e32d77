"""Appends a run's events to a JSON Lines file."""

import json
import math
from datetime import datetime
from pathlib import Path

from clipld.runtime.atomic_write import translate_write_errors
from clipld.training.events import Event


class EventLog:
    def __init__(self, file: Path):
        self.file = file
        if file.exists():
            with file.open("r+b") as stream:  # a kill or a full disk may have truncated a line
                stream.truncate(stream.read().rfind(b"\n") + 1)

    def handle_event(self, event: Event) -> None:
        if not event.kind:
            return
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        entry = {"event": event.kind, "time": time} | {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in event.to_stored().items()  # JSON has no NaN or infinity
        }
        with translate_write_errors(self.file), self.file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(entry) + "\n")
