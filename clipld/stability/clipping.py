"""An adaptive gradient norm limit."""

import math
from collections import deque
from typing import Any

WINDOW_SIZE = 50
QUANTILE, LIMIT_FACTOR = 0.95, 2.5  # the limit is LIMIT_FACTOR times this quantile of the window
SPIKE_FACTOR = 2.0  # a norm above this multiple of the limit is a spike, and is not recorded
MAX_CONSECUTIVE_SPIKES = 3  # from this count on, spikes are recorded as the new baseline
INITIAL_LIMIT = 1.0  # Adam's first update is nearly scale-invariant, but its moments keep a spike


class AutoClip:
    """A clipping limit from a quantile of recent gradient norms.

    Norms of small batches are heavy-tailed, so a mean and variance are unreliable. The quantile
    index is rounded down, so from the third step on no single norm determines the limit.
    """

    def __init__(self) -> None:
        self.norms: deque[float] = deque(maxlen=WINDOW_SIZE)
        self.spike_count = 0

    @property
    def current_limit(self) -> float:
        index = int(QUANTILE * (len(self.norms) - 1))
        return LIMIT_FACTOR * sorted(self.norms)[index] if self.norms else INITIAL_LIMIT

    def __call__(self, norm: float) -> float:
        """Return the clipping limit for this step.

        Args:
            norm: The step's gradient norm before clipping.
        """
        limit = self.current_limit
        if 0 < norm < math.inf:  # recording zeros would make the limit zero
            is_spike = bool(self.norms) and norm > SPIKE_FACTOR * limit
            self.spike_count = self.spike_count + 1 if is_spike else 0
            if not 0 < self.spike_count < MAX_CONSECUTIVE_SPIKES:
                self.norms.append(norm)
        return limit

    def state_dict(self) -> dict[str, Any]:
        return {"norms": list(self.norms), "spikes_in_a_row": self.spike_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the history of gradient norms.

        Args:
            state: A result of `state_dict`.
        """
        self.norms = deque(state["norms"], maxlen=WINDOW_SIZE)
        self.spike_count = state["spikes_in_a_row"]
