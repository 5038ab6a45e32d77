"""`--torchcompile`, per block: blocks of the same structure share one compiled graph."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from clipld.errors import InputError, summarize_error
from clipld.model.forward_patches import Patch, set_forward_patch

# The blocks of both towers (first, middle or last, frozen or not, in either pass of an accumulated
# step) all count as recompilations of one function. torch stops compiling after 8 by default.
RECOMPILE_LIMIT = 64


def compile_blocks(blocks: Iterable[nn.Module], device: torch.device) -> None:
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=device))
    except Exception as error:  # each backend raises a different class for a missing compiler
        remedy = "Install a C++ compiler, or remove the flag."
        raise InputError(f"--torchcompile failed ({summarize_error(error)}). {remedy}") from None
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, RECOMPILE_LIMIT)
    # dynamic: the token count varies by batch. fallback_random: an eager retry of a step must
    # draw the same dropout masks.
    wrap = partial(torch.compile, dynamic=True, options={"fallback_random": True})
    for block in blocks:
        set_forward_patch(block, Patch.COMPILE, wrap)


def disable_compilation() -> AbstractContextManager:
    """Run eagerly: for work that is too rare to amortize compilation, or that adds hooks."""
    return torch.compiler.set_stance("force_eager")
