"""The fast path for open_clip's text transformer and HF towers. Tokens arrive on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from open_clip.hf_model import HFTextEncoder
from open_clip.model import CLIP
from open_clip.transformer import TextTransformer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from clipld.model.fast import blocks
from clipld.model.fast.packing import Packing, TextInputs, find_unique_rows, pack_captions
from clipld.runtime.device import copy_to_device


class TextForward(NamedTuple):
    """A text tower in two stages, so that the device stage never synchronizes with the host."""

    clip: Any
    prepare_inputs: Callable[[Tensor], TextInputs]  # on the host
    encode_inputs: Callable[[TextInputs], Tensor]  # on the device; returns (B, E)

    def __call__(self, inputs: Tensor | TextInputs) -> Tensor:
        """Map host tokens (rows, context), or prepared inputs on the device, to (rows, E)."""
        if not isinstance(inputs, TextInputs):
            to_device = partial(copy_to_device, device=self.clip.logit_scale.device)
            return self(tree_map_only(Tensor, to_device, self.prepare_inputs(inputs)))
        embeddings = self.encode_inputs(inputs)
        return (
            embeddings if inputs.rows is None else embeddings.float().index_select(0, inputs.rows)
        )


def build_stock_text_forward(clip: Any) -> TextForward:
    return TextForward(clip, TextInputs, lambda inputs: clip.encode_text(inputs.tokens))


def build_fast_text_forward(clip: Any) -> TextForward | None:
    """Return None if the tower has no fast path."""
    text: Any = getattr(clip, "text", clip)
    stock = build_stock_text_forward(clip)
    if isinstance(text, HFTextEncoder) and text.config.pad_token_id is not None:
        return stock._replace(prepare_inputs=partial(_trim_padding, text))
    if not (isinstance(text, CLIP | TextTransformer) and blocks.has_standard_blocks(text)):
        return None
    blocks.patch_blocks(text)
    has_class_token = getattr(text, "cls_emb", None) is not None
    pool_type = _get_setting(text, "pool_type")
    if text.attn_mask is not None and pool_type in ("argmax", "eos") and not has_class_token:
        return TextForward(clip, partial(_pack_tokens, text), partial(_encode_packed, text))
    if pool_type == "last" and not has_class_token and not getattr(text, "use_pad_mask", False):
        return TextForward(clip, _deduplicate_rows, partial(_encode_padded, text))
    return stock._replace(prepare_inputs=_deduplicate_rows)


def _get_setting(text: Any, name: str) -> Any:
    return getattr(text, f"text_{name}" if isinstance(text, CLIP) else name)


def _pack_tokens(text: Any, tokens: Tensor) -> TextInputs:
    """Pack for a causal tower that pools the end-of-text token, by default the highest id."""
    ids, has_eos_id = tokens.numpy(), _get_setting(text, "pool_type") == "eos"
    return pack_captions(
        ids, (ids == _get_setting(text, "eos_id") if has_eos_id else ids).argmax(1)
    )


def _deduplicate_rows(tokens: Tensor) -> TextInputs:
    """Keep each distinct caption once, which is exact without dropout."""
    unique, rows = map(torch.from_numpy, find_unique_rows(tokens.numpy()))
    return TextInputs(unique, rows)


def _trim_padding(text: Any, tokens: Tensor) -> TextInputs:
    """Drop the padding that an HF tower masks. In training, duplicates stay, for dropout."""
    has_tokens = (tokens != text.config.pad_token_id).any(dim=0)
    tokens = tokens[:, : int(has_tokens.cumsum(dim=0).argmax()) + 1]
    return TextInputs(tokens) if text.training else _deduplicate_rows(tokens)


def _encode_packed(text: Any, inputs: Any) -> Tensor:
    x = text.token_embedding(inputs.tokens)
    x = x + text.positional_embedding.index_select(0, inputs.positions)
    return _encode_pooled(text, x, inputs.packing)


def _encode_padded(text: Any, inputs: TextInputs) -> Tensor:
    """Run a tower that attends to padding and pools the last position, as SigLIP's does."""
    count, length = inputs.tokens.shape
    last_indices = torch.arange(count, device=inputs.tokens.device) * length + length - 1
    packing = Packing(count, last_indices, is_causal=text.attn_mask is not None)
    x = text.token_embedding(inputs.tokens) + text.positional_embedding[:length]
    return _encode_pooled(text, packing.pack_tokens(x), packing)


def _encode_pooled(text: Any, x: Tensor, packing: Packing) -> Tensor:
    x = blocks.run_blocks(text.transformer.resblocks, x, packing, pooled_only=True)
    return blocks.apply_projection(text.ln_final(x), text.text_projection)
