"""On import, memoizes open_clip's BPE tables: parsing them takes a third of a 4-step run."""

from functools import cache

from open_clip.tokenizer import SimpleTokenizer

_initialize_tokenizer = SimpleTokenizer.__init__


@cache
def _build_attributes(*args, **kwargs):
    tokenizer = object.__new__(SimpleTokenizer)
    _initialize_tokenizer(tokenizer, *args, **kwargs)
    return vars(tokenizer)


def _initialize_from_cache(self, *args, **kwargs):
    if any(isinstance(value, list) for value in (*args, *kwargs.values())):  # not hashable
        _initialize_tokenizer(self, *args, **kwargs)
    else:
        vars(self).update(_build_attributes(*args, **kwargs))


SimpleTokenizer.__init__ = _initialize_from_cache
SimpleTokenizer(context_length=16)  # the tiny models' tokenizer, so that forked children have it
