"""Text encoding detection."""

import codecs
import io
import json
from functools import partial
from itertools import islice
from typing import BinaryIO

from clipld.errors import InputError


def detect_encoding(
    stream: BinaryIO, fallback: str | None, max_megabytes: int | None = None
) -> str:
    """Return UTF-8 or the byte-order mark's encoding if `stream` decodes so, else `fallback`.

    Unicode has priority because one --encoding covers every source. No other encoding is guessed.
    """
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    try:
        chunks = iter(partial(stream.read, 1 << 20), b"")
        for _ in islice(codecs.iterdecode(chunks, encoding), max_megabytes):
            pass
    except UnicodeDecodeError as error:
        if fallback:
            return fallback
        excerpt = error.object[max(0, error.start - 30) : error.end + 10]
        raise InputError(
            f"the file is not valid UTF-8 or UTF-16 at {excerpt!r}. Save it as UTF-8, or pass its "
            "encoding, such as --encoding windows-1252."
        ) from None
    return encoding


def decode_text(data: bytes, fallback_encoding: str | None) -> str:
    return data.decode(detect_encoding(io.BytesIO(data), fallback_encoding))
