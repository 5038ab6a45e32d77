"""Reproduce a step that was NaN or infinite, from its folder in a run's incidents/."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from clipld.command import exit_code_of


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("clipld replay", description=__doc__)
    parser.add_argument("incident", metavar="INCIDENT", type=Path, help="the incident's folder")
    parser.add_argument("--device", default="auto", help="cpu, cuda, ...; auto prefers cuda")
    flags = parser.parse_args(argv)
    return exit_code_of(lambda: _run(flags.incident, flags.device))


def _run(incident: Path, device: str) -> None:
    from clipld.job.replaying import run_replay  # late: a bad flag should not wait for torch

    run_replay(incident, device)


if __name__ == "__main__":
    sys.exit(main())
