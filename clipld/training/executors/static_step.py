"""The forward and backward pass on fixed input buffers, with no host synchronization."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from clipld.data.loader import Batch
from clipld.losses.base import Embeddings, LossOutput, Targets
from clipld.model.fast.packing import TextInputs, TextShape
from clipld.training.executors.eager import EagerExecutor

MAX_TEXT_SHAPES = 4
TEXT_HEADROOM_PERCENT = TextShape(token_count=25, sequence_count=25, length=50)
TEXT_ALIGNMENT = TextShape(token_count=64, sequence_count=8, length=8)


class _Inputs(NamedTuple):
    images: Tensor
    text: TextInputs
    targets: Targets
    loss_scale: Tensor


class StaticStep:
    """Computes the gradient of `eager` for one microbatch, with the text padded to a bucket."""

    def __init__(self, eager: EagerExecutor):
        self.eager, self.text_shapes = eager, list[TextShape]()
        self.buffers: Any = None  # replaced whenever a shape changes
        self._encoder: Any = eager.model
        self._backend: Any = torch.cuda if eager.hardware.device.type == "cuda" else torch.cpu
        self._text_stream = self._backend.Stream()

    def load_inputs(self, batch: Batch, loss_scale: float) -> bool:
        """Copy `batch` into the buffers. Return False if its text exceeds the last bucket."""
        (microbatch,), old = batch.buffered, self.buffers
        if not self._encoder.training:  # after a validation; the call visits every module
            self._encoder.train()
        tokens = torch.cat([microbatch.tokens, batch.classes.tokens])
        text = self._encoder.towers["text"].get_forward().prepare_inputs(tokens)
        if not (shape := self._find_text_bucket(text.shape, *tokens.shape)):
            return False
        targets = Targets(microbatch.ids, batch.classes.ids)
        inputs = _Inputs(microbatch.images, text.pad_to(shape), targets, torch.tensor(loss_scale))
        if not (old and old.images.shape == inputs.images.shape and old.text.shape == shape):
            device = self.eager.hardware.device
            self.buffers = tree_map_only(
                Tensor, lambda x: x.new_empty(x.shape, device=device), inputs
            )
        for buffer, value in zip(tree_leaves(self.buffers), tree_leaves(inputs), strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value, non_blocking=True)
        return True

    def run_forward_backward(self) -> LossOutput:
        """Run the towers on two streams, since neither fills a GPU at a small batch size."""
        inputs, main_stream = self.buffers, self._backend.current_stream()
        self._text_stream.wait_stream(main_stream)
        try:
            with self.eager.hardware.autocast():
                (images,) = self._encoder(images=inputs.images)
                with self._backend.stream(self._text_stream):
                    (texts,) = self._encoder(tokens=inputs.text)
        finally:  # a capture cannot end while a stream is forked
            main_stream.wait_stream(self._text_stream)
        embeddings = Embeddings(images, *texts.tensor_split([len(images)]))
        output = self.eager.loss.compute_loss(embeddings, inputs.targets)
        with self.eager.batch_norm.preserve_statistics():  # checkpointed blocks run forward again
            (output.loss * inputs.loss_scale).backward()
        return output._replace(loss=output.loss.detach())

    def _find_text_bucket(
        self, needed: TextShape, row_count: int, context: int
    ) -> TextShape | None:
        """Return the current bucket, or a larger one while there are under MAX_TEXT_SHAPES."""
        current = self.text_shapes[-1] if self.text_shapes else TextShape(0, 0, 0)
        if all(map(int.__le__, needed, current)):
            return current
        if len(self.text_shapes) == MAX_TEXT_SHAPES:
            return None
        growth = zip(needed, TEXT_HEADROOM_PERCENT, TEXT_ALIGNMENT, strict=True)
        grown = (unit * math.ceil(size * (1 + extra / 100) / unit) for size, extra, unit in growth)
        maximum = row_count * context, row_count, context
        shape = TextShape(*map(min, map(max, grown, current), maximum))
        if len(self.text_shapes) == MAX_TEXT_SHAPES - 1:  # padding these dimensions costs little
            shape = shape._replace(sequence_count=row_count, length=context)
        self.text_shapes.append(shape)
        return shape
