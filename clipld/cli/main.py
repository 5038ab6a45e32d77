"""Dispatches a command, prints its diagnostics, and maps its exceptions to exit codes."""

import argparse
import io
import logging
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import clipld
from clipld.cli.commands import COMMANDS
from clipld.cli.parser import parse_arguments
from clipld.errors import InputError, SigtermExit, TrainingError, UnsupportedTowerWarning
from clipld.redaction import redact_text

logger = logging.getLogger("clipld")


def main() -> int:
    parser = argparse.ArgumentParser("clipld", usage="clipld COMMAND [flags]")
    parser.add_argument("--version", action="version", version=f"clipld {clipld.__version__}")
    subparsers = parser.add_subparsers(dest="command", title="commands", required=True)
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.handler.__doc__)
    return run_command(parser.parse_args(sys.argv[1:2]).command, sys.argv[2:])


def run_command(name: str, argv: Sequence[str] | None = None) -> int:
    """Run the command `name` with the arguments `argv`, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy console cannot encode every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    with _log_to_stderr():
        try:
            COMMANDS[name].handler(parse_arguments(name, argv))
        except (InputError, UnsupportedTowerWarning, TrainingError, OSError) as error:
            logger.error("%s", error)
            return 1 if isinstance(error, TrainingError | OSError) else 2
        except MemoryError:
            logger.error("Out of memory. Free some, or lower --workers or --batch-size.")
            return 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except SigtermExit:
            return 128 + signal.SIGTERM
    return 0


class _StderrHandler(logging.Handler):
    """Prints each distinct message once: every trial of a sweep logs the same data warnings."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.levelname.lower()}: {redact_text(record.getMessage())}"
        if line not in self._printed:
            self._printed.add(line)
            print(line, file=sys.stderr)  # looked up each time, since the progress bar replaces it


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger.addHandler(handler := _StderrHandler())
    propagate, logger.propagate = logger.propagate, False  # open_clip adds a root handler
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
