"""Thread-safe tokenization, and a cache of each distinct caption's tokens."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from clipld.data.image_records import hash_content
from clipld.data.index import DatasetIndex, compute_class_id

type Tokenizer = Callable[..., Tensor]

MAX_CACHED_CAPTIONS = 200_000  # about 200 MB at a context length of 77
_MIN_PREFIX_LENGTH, _LONG_WORD = 512, re.compile(r"\S{50}")


class SynchronizedTokenizer:
    """Serializes calls to a tokenizer: an HF tokenizer raises if two threads use it at once."""

    _lock = threading.Lock()

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer

    def __call__(self, captions: list[str], **options: int) -> Tensor:
        with self._lock:
            return self._tokenizer(list(map(self._shorten_caption, captions)), **options)

    def _shorten_caption(self, caption: str) -> str:
        """Drop text far beyond the context, since BPE takes quadratic time in a word's length."""
        if len(caption) <= (length := _MIN_PREFIX_LENGTH) or not _LONG_WORD.search(caption):
            return caption
        padding = self._tokenizer([""])[0]
        while length < len(caption):
            tokens = self._tokenizer([caption[:length]], context_length=2 * len(padding))
            if tokens[0, -2] != padding[-2]:  # the prefix fills the context twice
                break
            length *= 2
        return caption[:length]


def compute_caption_id(tokens: np.ndarray) -> int:
    """Hash the tokens, so captions that differ only in case, or after truncation, share an id."""
    return hash_content(tokens.tobytes())


class TokenCache:
    def __init__(self, index: DatasetIndex, tokenizer: Tokenizer):
        self.index, self._context_length = index, tokenizer([""]).shape[1]

        @lru_cache(MAX_CACHED_CAPTIONS)
        def tokenize_text(text_id: int, prompt_index: int) -> tuple[np.ndarray, int]:
            tokens = tokenizer([index.get_captions(text_id)[prompt_index]])[0].numpy().copy()
            if index.is_labelled:
                return tokens, compute_class_id(index.get_text(text_id))
            return tokens, compute_caption_id(tokens)

        self._tokenize_text = tokenize_text

    def get_tokens(self, text_ids: np.ndarray, prompt_indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the tokens (N, context length), and the caption or class ids (N,)."""
        entries = list(map(self._tokenize_text, text_ids.tolist(), prompt_indices.tolist()))
        tokens = np.array([row for row, _ in entries], np.int64).reshape(-1, self._context_length)
        return torch.from_numpy(tokens), torch.tensor([i for _, i in entries], dtype=torch.long)
