"""Fine-tune a pretrained CLIP on images with captions or labels."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clipld.command import exit_code_of
from clipld.config.flags import parse_flags
from clipld.config.parsing import build_config
from clipld.config.schema import TrainConfig

if TYPE_CHECKING:
    from clipld.reporting.folder import RunResult

USAGE = "clipld train --model NAME [--pretrained TAG] --train-data PATH [flags]"


def finetune(**flags: Any) -> "RunResult | None":
    """Run the trainer. The keywords are the flags of `clipld train`, with `_` for `-`.

    Returns None after a dry run. Raises InputError for bad flags or input, and TrainingError if
    the run fails.
    """
    return _run(build_config(TrainConfig, flags))


def main(argv: Sequence[str] | None = None) -> int:
    return exit_code_of(lambda: _run(parse_flags(TrainConfig, argv, USAGE, __doc__)))


def _run(config: TrainConfig) -> "RunResult | None":
    from clipld.job.training import run_training  # late, so that a bad flag does not wait for torch

    return run_training(config)


if __name__ == "__main__":
    sys.exit(main())
