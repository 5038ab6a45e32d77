"""The output of a `pipe:` command, which is run again if it fails after making progress."""

import re
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from subprocess import Popen

import psutil

from clipld.data.transports.base import CHUNK_BYTES, Transport
from clipld.redaction import REDACTED, redact_urls

_WORD = re.compile(r"\w{4,}")


class CommandTransport(Transport):
    def __init__(self, location: str):
        super().__init__(location)
        self._command = location.removeprefix("pipe:")
        self._process: Popen | None = None
        self._lock, self._is_aborted = threading.Lock(), False

    def read_chunks(self) -> Generator[bytes]:
        while True:
            previous_position = self.position
            yield from self._run_command()
            if not self.failure or self.has_end_marker or self.position == previous_position:
                return

    def abort(self) -> None:
        with self._lock, suppress(psutil.Error):
            self._is_aborted = True
            if self._process and self._process.poll() is None:
                shell = psutil.Process(self._process.pid)
                for process in [shell, *shell.children(recursive=True)]:
                    with suppress(psutil.Error):
                        process.kill()

    def _run_command(self) -> Iterator[bytes]:
        from webdataset.gopen import Pipe  # imported lazily, since webdataset imports torch

        with tempfile.TemporaryFile() as stderr:  # not inherited, since it may echo the command
            with self._lock:
                if self._is_aborted:
                    return
                options = {"shell": True, "bufsize": 0, "stderr": stderr, "ignore_errors": True}
                pipe = Pipe(self._command, mode="rb", **options)
                self._process = pipe.proc
            with pipe.proc:
                yield from self._skip_received(iter(partial(pipe.stream.read, CHUNK_BYTES), b""))
            stderr.seek(max(0, stderr.tell() - 4096))
            lines = stderr.read().decode(errors="replace").strip().splitlines()
        parts = [f"the command exited with status {pipe.proc.returncode}"]
        parts += map(self._redact_line, lines[-1:])
        self.failure = ": ".join(parts) if pipe.proc.returncode else ""

    def _redact_line(self, line: str) -> str:
        """Remove each word that occurs in the command, any of which may be a secret."""
        words = set(_WORD.findall(self._command))
        return _WORD.sub(lambda word: REDACTED if word[0] in words else word[0], redact_urls(line))
