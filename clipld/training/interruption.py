"""Defers SIGTERM and SIGINT until every rank can stop at the same step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from clipld.errors import SigtermExit
from clipld.runtime.distributed import Ranks

INTERRUPTIONS = (KeyboardInterrupt, SigtermExit)


class SignalHandler:
    def __init__(self, ranks: Ranks):
        self.ranks = ranks
        self.received_signal = 0
        self.is_synchronized_stop = False  # all ranks have stopped between the same two steps
        self.on_signal: Callable[[], None] = lambda: None  # cancels reads that may be stalled

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()  # others receive none
        previous = {number: signal.signal(number, self._record_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def raise_if_signalled(self) -> None:
        if number := self.ranks.all_reduce_max(self.received_signal):
            self.is_synchronized_stop = True
            raise KeyboardInterrupt if number == signal.SIGINT else SigtermExit(128 + number)

    def _record_signal(self, number: int, _: object) -> None:
        previous, self.received_signal = self.received_signal, number
        if not previous:
            self.on_signal()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.ranks.is_main and number == signal.SIGINT:
            # Buffered streams are not reentrant, and the signal may have interrupted a write.
            os.write(2, b"\nStopping after this step. Ctrl-C again stops without saving.\n")
