"""Rolls a run back to its best weights, with lower learning rates."""

import copy

from clipld.errors import TrainingError, format_count
from clipld.stability.guard import Guard
from clipld.training.events import RollbackEvent
from clipld.training.recovery.divergence import DivergenceMonitor, TrainingInstabilityError
from clipld.training.selection import ModelSelector
from clipld.training.state import TrainState
from clipld.training.weight_average import WeightAverage

MAX_ROLLBACKS, LR_DIVISOR = 3, 10


class RollbackHandler:
    """Also resets the optimizer and the clipping, whose state holds the unstable gradients."""

    def __init__(
        self,
        state: TrainState,
        selector: ModelSelector,
        monitor: DivergenceMonitor,
        average: WeightAverage,
        guard: Guard,
    ):
        self.state, self.selector, self.monitor, self.average = state, selector, monitor, average
        self._initial_states = [
            (x, copy.deepcopy(x.state_dict())) for x in (guard, guard.optimizer)
        ]

    def roll_back(self, error: TrainingInstabilityError) -> None:
        state, best = self.state, self.selector.best_candidate
        if state.rollback_count == MAX_ROLLBACKS or best is None:
            remedy = "and check that the captions match their images"
            if error.reason == "non-finite":
                remedy = "or try --precision fp32; incidents/ shows where the failure began"
            rollbacks = format_count(state.rollback_count, "rollback")
            raise TrainingError(
                f"At step {state.step}, {error}, after {rollbacks} had scaled the "
                f"learning rates by {state.lr_scale:g}. Lower --lr, {remedy}."
            )
        state.rollback_count += 1
        state.lr_scale = 1 / LR_DIVISOR**state.rollback_count
        event = RollbackEvent(state.step, best.step, error.reason, str(error), state.lr_scale)
        self.selector.callback.handle_event(event)
        self.selector.store.load_best_weights()
        self.average.reset_to_model()
        for component, initial_state in self._initial_states:
            component.load_state_dict(copy.deepcopy(initial_state))
        self.monitor.reset_after_rollback()
        state.step, self.selector.last_candidate = best.step, best
