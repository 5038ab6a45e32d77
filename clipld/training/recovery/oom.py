"""Owns the microbatch size, and halves it on out-of-memory errors. The batch size is unchanged."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from clipld.data.loader import BatchShape
from clipld.data.sampler import ClassPrompts
from clipld.errors import TrainingError
from clipld.model.encoder import DualEncoder
from clipld.model.loading import LoadedModel
from clipld.runtime.device import Hardware, is_out_of_memory
from clipld.runtime.distributed import Ranks
from clipld.training.events import Callback, OutOfMemoryEvent


class OomHandler:
    """Frees optional memory first. Each of `release_hooks` returns whether it freed any."""

    def __init__(self, microbatch_size: int, ranks: Ranks, callback: Callback):
        self.microbatch_size = self.initial_size = microbatch_size
        self.ranks, self.callback = ranks, callback
        self.release_hooks: list[Callable[[], bool]] = []

    def run_with_retry[Result](self, function: Callable[[int], Result]) -> Result:
        """Call `function(microbatch_size)`, halving the size until it fits in memory."""
        if self.ranks.world_size > 1:  # a rank cannot abandon a step: see probe_microbatch_size
            return function(self.microbatch_size)

        def try_size(size: int) -> Result:
            if size != self.microbatch_size:
                self.microbatch_size = size
                self.callback.handle_event(OutOfMemoryEvent(size))
            return function(size)

        return _halve_until_fits(try_size, self.microbatch_size, self.release_hooks)

    def state_dict(self) -> dict[str, Any]:
        return {"asked": self.initial_size, "chunk_size": self.microbatch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["asked"] == self.initial_size:  # dropout masks depend on the microbatch size
            self.microbatch_size = state["chunk_size"]


def probe_microbatch_size(
    model: LoadedModel,
    encoder: DualEncoder,
    hardware: Hardware,
    shape: BatchShape,
    classes: ClassPrompts,
    shard_count: int,
) -> int:
    """Return the largest halving of the microbatch size that fits on this rank.

    Call it before wrapping the model, so that no rank waits for another. It uses captions of the
    maximum length, and reserves memory for the gradients, the optimizer state and the EMA.
    """
    trainable = [p for p in encoder.parameters() if p.requires_grad]
    weight_count = sum(p.numel() for p in encoder.parameters())
    count_reserved = partial(
        count_reserved_elements, weight_count, sum(p.numel() for p in trainable)
    )
    buffers = [buffer.clone() for buffer in encoder.buffers()]
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)) for p in trainable
    ]

    def try_size(size: int) -> int:
        reserved_count = count_reserved(shard_count, shape.count_microbatches(size))
        reserved = torch.empty(reserved_count, device=hardware.device)
        captions = model.tokenizer([f"{row} " + "a " * 1000 for row in range(size)])
        tokens = torch.cat(
            [captions, classes.split_evenly(shape.count_microbatches(size))[0].tokens]
        )
        with hardware.autocast():
            embeddings = encoder.train()(torch.zeros(size, *model.image_shape), tokens.numpy())
        torch.cat(embeddings).sum().backward()
        del reserved
        return size

    size = _halve_until_fits(try_size, shape.microbatch_size)
    for hook in hooks:
        hook.remove()
    for buffer, saved in zip(encoder.buffers(), buffers, strict=True):
        buffer.copy_(saved)
    return size


def count_reserved_elements(
    weight_count: int, trainable_count: int, shard_count: int, microbatch_count: int
) -> int:
    """Return the fp32 elements that training adds to the weights that a rank has loaded."""
    # The gradient, two moments and the EMA. DDP accumulates outside its buckets: a second gradient.
    copy_count = 4 + (shard_count == 1 and microbatch_count > 1)
    return max(0, (weight_count + copy_count * trainable_count) // shard_count - weight_count)


def _halve_until_fits[Result](
    function: Callable[[int], Result], size: int, release_hooks: Sequence[Callable[[], bool]] = ()
) -> Result:
    while True:
        try:
            return function(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        has_released = any(release() for release in release_hooks)
        if size == 1 and not has_released:
            raise TrainingError(
                "Out of memory at a microbatch size of 1. Try --grad-checkpointing, "
                "--lock-image or --lock-text, or --fsdp on several devices."
            )
        gc.collect()  # outside the handler, whose traceback references the activations
        torch.cuda.empty_cache()
        size = size if has_released else -(-size // 2)
