"""Score a model on images with captions or labels, as the trainer does."""

import sys
from collections.abc import Sequence

from clipld.command import exit_code_of
from clipld.config.flags import parse_flags
from clipld.config.schema import EvaluateConfig

USAGE = "clipld evaluate --model NAME [--pretrained TAG] --val-data PATH [flags]"


def main(argv: Sequence[str] | None = None) -> int:
    return exit_code_of(lambda: _run(parse_flags(EvaluateConfig, argv, USAGE, __doc__)))


def _run(config: EvaluateConfig) -> None:
    from clipld.job.evaluation import run_evaluation  # late: a bad flag should not wait for torch

    run_evaluation(config)


if __name__ == "__main__":
    sys.exit(main())
