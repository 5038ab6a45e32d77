"""Gradient clipping and the optimizer step, skipped if the loss or gradient is non-finite."""

import math
from collections import defaultdict
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipld.errors import InputError
from clipld.runtime.distributed import Ranks, get_local_shard, is_sharded
from clipld.stability.clipping import AutoClip


class StepReport(NamedTuple):
    loss: float  # the mean over the ranks
    grad_norm: float  # before clipping
    tower_norms: dict[str, float]  # by "visual", "text" and "other", with create_optimizer
    clip_limit: float = math.inf
    extra_scalars: Sequence[float] = ()

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.grad_norm)

    @property
    def clipped(self) -> bool:
        return self.grad_norm > self.clip_limit


class Guard:
    """Replaces clipping, `step` and `zero_grad`. Under DDP or FSDP2 all ranks skip together.

    Args:
        optimizer: Any optimizer.
        clip: "auto" for `AutoClip`, a fixed gradient norm limit, or 0 for no clipping.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, clip: str | float = "auto"):
        if clip != "auto" and not (isinstance(clip, Real) and float(clip) >= 0):
            raise InputError(f'clip must be "auto" or a number, 0 or more, not {clip!r}.')
        self.optimizer, self.clip, self.auto_clip = optimizer, clip, AutoClip()

    def step(self, loss: Tensor, loss_scale: float = 1.0) -> StepReport:
        """Clip and update, or skip a non-finite step. Call it after the backward pass.

        Args:
            loss: The unscaled loss.
            loss_scale: The factor by which the loss was multiplied for the backward pass.
        """
        return self.apply_update(self.measure_gradients(loss, loss_scale), loss_scale)

    @torch.no_grad()
    def measure_gradients(
        self, loss: Tensor, loss_scale: float = 1.0, extra_scalars: Sequence[Tensor] = ()
    ) -> StepReport:
        """Return the loss and gradient norms, with one device-to-host transfer. Modify nothing.

        Args:
            loss: The unscaled loss.
            loss_scale: As in `step`.
            extra_scalars: Scalar tensors to read in the same transfer.
        """
        ranks = Ranks.get_current()
        # Each rank contributes all of its shards, and 1 / world_size of each replicated value.
        by_tower = self._compute_squared_norms(loss.device, ranks.world_size)
        sums = torch.stack([loss.float().reshape(()) / ranks.world_size, *by_tower.values()])
        sums[1:] /= loss_scale**2
        ranks.all_reduce_sum(sums)
        mean_loss, *values = torch.stack([*sums, *extra_scalars]).tolist()
        squares, extras = values[: len(by_tower)], values[len(by_tower) :]
        norms = dict(zip(by_tower, map(math.sqrt, squares), strict=True))
        return StepReport(mean_loss, math.sqrt(sum(squares)), norms, extra_scalars=extras)

    @torch.no_grad()
    def apply_update(self, report: StepReport, loss_scale: float = 1.0) -> StepReport:
        """Clip and update unless `report.skipped`, then clear the gradients.

        Args:
            report: The result of `measure_gradients`.
            loss_scale: As in `step`.
        """
        if not report.skipped:
            limit = self.auto_clip(report.grad_norm) if self.clip == "auto" else float(self.clip)
            report = report._replace(clip_limit=limit or math.inf)
            self._step_optimizer((limit / report.grad_norm if report.clipped else 1.0) / loss_scale)
        self.optimizer.zero_grad()
        return report

    def _compute_squared_norms(self, device: torch.device, world_size: int) -> dict[str, Tensor]:
        squared_norms = {}
        for tower, gradients in self._group_gradients_by_tower().items():
            total = squared_norms[tower] = torch.zeros((), dtype=torch.float32, device=device)
            for sharded, copies in ((True, 1), (False, world_size)):
                if local := [get_local_shard(g) for g in gradients if is_sharded(g) == sharded]:
                    total += torch.stack(torch._foreach_norm(local)).square().sum() / copies
        return squared_norms

    def _step_optimizer(self, gradient_factor: float) -> None:
        by_tower = self._group_gradients_by_tower()
        shards = [get_local_shard(g) for gradients in by_tower.values() for g in gradients]
        if gradient_factor != 1 and shards:
            torch._foreach_mul_(shards, gradient_factor)
        self.optimizer.step()

    def _group_gradients_by_tower(self) -> dict[str, list[Tensor]]:
        by_tower: dict[str, list[Tensor]] = defaultdict(list)
        for group in self.optimizer.param_groups:
            tower = str(group.get("name", "other")).partition(".")[0]
            by_tower[tower] += [p.grad for p in group["params"] if p.grad is not None]
        return by_tower

    def state_dict(self) -> dict[str, Any]:
        return self.auto_clip.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the history of gradient norms.

        Args:
            state: A result of `state_dict`.
        """
        self.auto_clip.load_state_dict(state)
