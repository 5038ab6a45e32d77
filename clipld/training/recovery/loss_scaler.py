"""Dynamic loss scaling for fp16. Unlike torch's GradScaler, it retries the failed batch."""

import math
from collections.abc import Callable
from typing import Any

from clipld.stability.guard import StepReport

type Attempt = Callable[[], StepReport]  # recomputes the current step's gradient

INITIAL_SCALE, MAX_SCALE, GROWTH_INTERVAL = 2.0**14, 2.0**24, 1000


class LossScaler:
    def __init__(self, enabled: bool):
        self.enabled, self.finite_step_count = enabled, 0
        self.scale = INITIAL_SCALE if enabled else 1.0

    def record_finite_step(self) -> None:
        self.finite_step_count += 1
        if self.enabled and self.finite_step_count % GROWTH_INTERVAL == 0:
            self.scale = min(2 * self.scale, MAX_SCALE)

    def reduce_until_finite(self, attempt: Attempt, report: StepReport) -> StepReport:
        while report.skipped and math.isfinite(report.loss) and self.scale > 1:
            self.scale, self.finite_step_count = max(1.0, self.scale / 4), 0
            report = attempt()
        return report

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.scale, "good_steps": self.finite_step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = state["value"] if self.enabled else 1.0
        self.finite_step_count = state["good_steps"]
