"""Per-thread random state for transforms, which draw from torch's and Python's global generators.

Seeding those would race with the other decoding threads, and with dropout in the training thread.
"""

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RANDOM_FUNCTIONS = {torch.rand, torch.randn, torch.randint, torch.randperm}
_RANDOM_FUNCTIONS |= {Tensor.uniform_, Tensor.normal_}


class _GeneratorMode(TorchFunctionMode):
    """Passes its generator to torch's random functions. torch's mode stack is thread-local."""

    def __init__(self, seed: int):
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = {"generator": self.generator} if func in _RANDOM_FUNCTIONS else {}
        return func(*args, **generator | (kwargs or {}))


class _RandomProxy(threading.local):
    """Delegates to the `random` module, except within this thread's `seed_current_thread`."""

    delegate: Any = random

    def __getattr__(self, name: str) -> Any:
        return getattr(self.delegate, name)


_random_proxy = _RandomProxy()


def install_random_proxy(transforms: Iterable[object]) -> None:
    """Replace the global `random` by the proxy in the modules that define `transforms`."""
    for namespace in (vars(sys.modules[type(transform).__module__]) for transform in transforms):
        if namespace.get("random") is random:
            namespace["random"] = _random_proxy


@contextmanager
def seed_current_thread(seed: int) -> Iterator[None]:
    _random_proxy.delegate = random.Random(seed)
    try:
        with _GeneratorMode(seed):
            yield
    finally:
        _random_proxy.delegate = random
