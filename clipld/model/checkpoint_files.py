"""Reads the weights in a training checkpoint, without running any code that it pickles."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Any

import torch
from open_clip import factory
from safetensors.torch import load_file
from torch import Tensor

from clipld.errors import InputError

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module")
_OPENAI_METADATA = ("input_resolution", "context_length", "vocab_size")  # stored as tensors
# What training loops save beside the weights: a metric, a random state, their flags.
_DISCARDED_GLOBALS = (
    *(
        f"numpy.{core}.multiarray.{n}"
        for core in ("core", "_core")
        for n in ("scalar", "_reconstruct")
    ),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
    *(f"pathlib.{m}{system}Path" for m in ("", "_local.") for system in ("Posix", "Windows")),
)


class _DiscardedValue:
    """Is unpickled in place of each of `_DISCARDED_GLOBALS`, so none of them is ever called."""

    def __init__(self, *args: Any):
        pass

    def __setstate__(self, state: Any) -> None:
        pass


@contextmanager
def patch_checkpoint_reader() -> Iterator[None]:
    """Make open_clip read files with `read_weights`. It then converts and resizes the result."""
    original = factory.load_state_dict
    factory.load_state_dict = lambda file, **_: read_weights(str(file))
    try:
        yield
    finally:
        factory.load_state_dict = original


def read_weights(file: str) -> dict[str, Tensor]:
    """Return the state dict in `file`, without the prefixes of DDP, torch.compile or a wrapper."""
    content = load_file(file) if file.endswith(".safetensors") else _load_pickle(file)
    while isinstance(content, Mapping) and (
        key := next((k for k in _WEIGHT_KEYS if isinstance(content.get(k), Mapping)), None)
    ):
        content = content[key]
    items = content.items() if isinstance(content, Mapping) else ()
    weights = {
        re.sub(r"(^|(?<=\.))_orig_mod\.", "", name): value
        for name, value in items
        if isinstance(value, Tensor)
    }
    if len(weights) < 2:
        raise InputError(
            f"finds no weights in {file}, whose keys are {[key for key, _ in items][:10]}. Save "
            f"the state dict alone, or under one of {', '.join(_WEIGHT_KEYS)}."
        )
    while len({name.partition(".")[0] for name in weights}) == 1 and _is_wrapped(weights):
        weights = {name.partition(".")[2]: value for name, value in weights.items()}
    return {name: value for name, value in weights.items() if name not in _OPENAI_METADATA}


def _is_wrapped(weights: dict[str, Tensor]) -> bool:
    """A CLIP's `logit_scale` is a top-level parameter. A single tower has none."""
    return any(name.endswith(".logit_scale") for name in weights)


def _load_pickle(file: str) -> Any:
    try:
        with torch.serialization.safe_globals([(_DiscardedValue, n) for n in _DISCARDED_GLOBALS]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        if not (match := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise
        raise InputError(
            f"cannot load {file}, which pickles {match[1]}: that could run code. Save only the "
            "weights, with torch.save(model.state_dict(), FILE)."
        ) from None
