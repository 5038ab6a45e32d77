"""Learning rate schedules with linear warmup and gradual unfreezing."""

import math

from torch.optim import Optimizer

from clipld.errors import InputError


class Schedule:
    """Learning rates as a pure function of the step, so there is no state to save.

    Args:
        optimizer: Any optimizer. Its current learning rates are the peak values.
        steps: Total number of steps.
        warmup: Number of linear warmup steps.
        shape: "cosine" (as in open_clip), "const" or "trapezoid" (linear decay from half-way).
        unfreeze: Number of steps over which the layers start to train, evenly from the head down.
            Until then a layer's learning rate is zero.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int,
        warmup: int = 0,
        shape: str = "cosine",
        unfreeze: int = 0,
    ):
        if shape not in ("cosine", "const", "trapezoid"):
            raise InputError(f"shape must be cosine, const or trapezoid, not {shape!r}.")
        if not all(count >= 0 and count % 1 == 0 for count in (steps, warmup, unfreeze)):
            raise InputError(f"{steps=}, {warmup=} and {unfreeze=} must be integers, 0 or more.")
        self.optimizer, self.steps = optimizer, steps
        self.warmup, self.shape, self.unfreeze = warmup, shape, unfreeze
        for group in optimizer.param_groups:  # as in torch's schedulers, state_dict saves this key
            group.setdefault("initial_lr", group["lr"])

    def _compute_factor(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.shape == "const":
            return 1.0
        if self.shape == "trapezoid":
            decay_steps = max(1, min(self.steps / 2, self.steps - self.warmup))
            return min(1.0, max(0, self.steps - step) / decay_steps)
        progress = min(1, (step - self.warmup) / max(1, self.steps - self.warmup))
        return 0.5 * (1 + math.cos(math.pi * progress))

    def apply(self, step: int, scale: float = 1.0) -> float:
        """Set the learning rates, and return them as a fraction of the peak values.

        Args:
            step: Zero-based step index.
            scale: Additional multiplier for all learning rates.
        """
        factor = self._compute_factor(step) * scale
        for group in self.optimizer.param_groups:
            is_frozen = step < group.get("depth", 0) * self.unfreeze
            group["lr"] = 0.0 if is_frozen else group["initial_lr"] * factor
        return factor
