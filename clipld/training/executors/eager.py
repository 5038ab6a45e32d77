"""The eager forward and backward pass: a batch's exact gradient, in one microbatch's memory."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clipld.data.collation import Microbatch
from clipld.data.loader import Batch
from clipld.data.sampler import ClassPrompts
from clipld.losses.base import Embeddings, Loss, LossOutput, Targets
from clipld.model.compilation import disable_compilation
from clipld.runtime.device import Hardware, copy_to_device, seed_dropout
from clipld.runtime.distributed import Ranks
from clipld.training.batch_norm import BatchNormState

LOSS_CHECK_ROWS = 32


class _EncodedMicrobatch(NamedTuple):
    embeddings: Embeddings
    targets: Targets
    names: list[str]


@dataclass
class EagerExecutor:
    """The loss couples all rows, so a batch of several microbatches takes two passes (GradCache).

    The first computes the embeddings, and the loss gives their gradients. The second encodes each
    microbatch again, with the same random state, and backpropagates those gradients.
    """

    model: nn.Module  # a DualEncoder, or DDP around it
    loss: Loss
    batch_norm: BatchNormState
    hardware: Hardware
    ranks: Ranks
    seed: int
    _last_batch: list[_EncodedMicrobatch] = field(default_factory=list)

    def run_forward_backward(self, batch: Batch, max_size: int, loss_scale: float) -> LossOutput:
        self.model.train()
        step, microbatches = batch.step, batch.iter_microbatches(max_size)
        last = batch.shape.count_microbatches(max_size) - 1
        with torch.no_grad(), self.batch_norm.preserve_statistics():
            encoded = [self._encode_microbatch(step, i, *next(microbatches)) for i in range(last)]
        with self._sync_gradients(last == 0):
            # The last microbatch keeps its graph, so it is encoded only once.
            final = self._encode_microbatch(step, last, *next(microbatches))
            self._last_batch = [_detach_embeddings(part) for part in (*encoded, final)]
            output = self._compute_loss(self._last_batch)
            (output.loss * loss_scale).backward()
            self._backpropagate_embeddings(final, self._last_batch[last])
        for index, microbatch in enumerate(islice(batch.iter_microbatches(max_size), last)):
            with self._sync_gradients(index == last - 1):
                recomputed = self._encode_microbatch(step, index, *microbatch)
                self._backpropagate_embeddings(recomputed, self._last_batch[index])
        return output._replace(loss=output.loss.detach())

    @torch.no_grad()
    def evaluate_loss(self, batch: Batch, max_size: int) -> LossOutput:
        """Return the loss of the updated weights on the batch's first rows, with no side effect."""
        self.model.train()
        parts = enumerate(
            islice(batch.iter_microbatches(max_size), -(-LOSS_CHECK_ROWS // max_size))
        )
        with self.batch_norm.preserve_statistics(), disable_compilation():
            encoded = [self._encode_microbatch(batch.step + 1, i, *part) for i, part in parts]
            return self._compute_loss(encoded)

    def find_non_finite_samples(self) -> list[str]:
        """Return the last batch's samples with non-finite embeddings, or [] if that is all."""
        names = [name for part in self._last_batch for name in part.names]
        rows = torch.cat([torch.cat(part.embeddings[:2], dim=1) for part in self._last_batch])
        local = [n for n, ok in zip(names, rows.isfinite().all(1).tolist(), strict=True) if not ok]
        found = [name for part in self.ranks.all_gather_object(local) for name in part]
        return list(dict.fromkeys(found)) if len(found) < len(names) * self.ranks.world_size else []

    def _encode_microbatch(
        self, step: int, index: int, microbatch: Microbatch, classes: ClassPrompts
    ) -> _EncodedMicrobatch:
        seed_dropout(self.hardware.device, self.seed, step, self.ranks.rank, index)
        tokens = torch.cat([microbatch.tokens, classes.tokens]).numpy()
        with self.hardware.autocast():
            images, texts = self.model(microbatch.images, tokens)
        embeddings = Embeddings(images, *texts.tensor_split([len(images)]))
        return _EncodedMicrobatch(
            embeddings, Targets(microbatch.ids, classes.ids), microbatch.names
        )

    def _compute_loss(self, parts: list[_EncodedMicrobatch]) -> LossOutput:
        embeddings = map(torch.cat, zip(*(part.embeddings for part in parts), strict=True))
        targets = map(torch.cat, zip(*(part.targets for part in parts), strict=True))
        device_targets = (copy_to_device(ids, self.hardware.device) for ids in targets)
        return self.loss.compute_loss(Embeddings(*embeddings), Targets(*device_targets))

    def _backpropagate_embeddings(
        self, part: _EncodedMicrobatch, leaves: _EncodedMicrobatch
    ) -> None:
        # DDP and FSDP average over the ranks, but the ranks' gradients must be summed.
        outputs, gradients = [], []
        for output, leaf in zip(part.embeddings, leaves.embeddings, strict=True):
            if output.requires_grad and leaf.grad is not None:
                outputs.append(output)
                gradients.append(leaf.grad * self.ranks.world_size)
        with self.batch_norm.preserve_statistics():  # checkpointed blocks run forward again
            torch.autograd.backward(outputs, gradients)

    def _sync_gradients(self, enabled: bool) -> AbstractContextManager:
        """DDP reduces once per step. FSDP reduces every microbatch, to keep gradients sharded."""
        return nullcontext() if enabled else getattr(self.model, "no_sync", nullcontext)()


def _detach_embeddings(part: _EncodedMicrobatch) -> _EncodedMicrobatch:
    leaves: list[Tensor] = [embedding.detach().requires_grad_() for embedding in part.embeddings]
    return part._replace(embeddings=Embeddings(*leaves))
