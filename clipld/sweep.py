"""Search the towers' rates and layer decays, and write the best as best.yaml."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from clipld.command import exit_code_of
from clipld.config.flags import parse_flags
from clipld.config.schema import SweepConfig
from clipld.errors import InputError

USAGE = "clipld sweep --model NAME [--pretrained TAG] --train-data PATH [train's flags]"


def main(argv: Sequence[str] | None = None) -> int:
    return exit_code_of(lambda: _run(parse_flags(SweepConfig, argv, USAGE, __doc__)))


def _run(config: SweepConfig) -> None:
    if not find_spec("optuna"):
        raise InputError("A sweep needs Optuna: pip install optuna")
    from clipld.tuning.sweep import run_sweep  # late: a bad flag should not wait for torch

    run_sweep(config)


if __name__ == "__main__":
    sys.exit(main())
