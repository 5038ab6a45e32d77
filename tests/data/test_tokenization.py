import random
import string

import pytest
from open_clip.tokenizer import SimpleTokenizer

from clipld.data.tokenization import SynchronizedTokenizer


@pytest.mark.parametrize("alphabet", [string.ascii_lowercase, "a", "猫犬鳥"])
def test_unbroken_caption_is_tokenized_from_short_prefix(alphabet, monkeypatch):
    caption = "".join(random.Random(0).choices(alphabet, k=32_000))
    tokenizer, lengths = SimpleTokenizer(context_length=16), []
    expected, merge_pairs = tokenizer([caption[:2000]]), tokenizer.bpe
    monkeypatch.setattr(
        tokenizer, "bpe", lambda word: lengths.append(len(word)) or merge_pairs(word)
    )
    assert SynchronizedTokenizer(tokenizer)([caption]).equal(expected)
    assert max(lengths) < 2000


def test_long_captions_keep_their_tokens():
    tokenizer = SimpleTokenizer(context_length=16)
    captions = ["a red barn, " * 200, "-" * 60 + " " * 2000 + "a barn", "x" * 300]
    assert SynchronizedTokenizer(tokenizer)(captions).equal(tokenizer(captions))
