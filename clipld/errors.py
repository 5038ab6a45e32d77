"""Exception types, and helpers that format messages. Each message names a cause and a remedy."""

from collections.abc import Iterable
from difflib import get_close_matches

from clipld.redaction import redact_text


class _RedactedError(Exception):
    """Messages quote settings and libraries' errors, either of which may hold a secret."""

    def __init__(self, message: object = ""):
        super().__init__(redact_text(str(message)))


class InputError(_RedactedError, ValueError):
    """An invalid setting, file or model. Commands exit with code 2."""


class TrainingError(_RedactedError, RuntimeError):
    """A run that started and failed. Commands exit with code 1."""


class SigtermExit(SystemExit):
    """SIGTERM stopped a run, after it saved a checkpoint."""


class UnsupportedTowerWarning(UserWarning):
    """Layer decay was requested for a tower whose parameter names are not on the allowlist."""


def format_suggestions(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the closest of `valid_names`, or "" if none is close."""
    by_lower_case = {valid.lower(): valid for valid in valid_names}
    matches = get_close_matches(name.lower(), by_lower_case, cutoff=0.8)
    return f" Did you mean {' or '.join(by_lower_case[m] for m in matches)}?" if matches else ""


def format_count(count: float, noun: str) -> str:
    """Return, for example, "1 image", "1,000 images" or "2 classes"."""
    suffix = "" if count == 1 else "es" if noun.endswith(("s", "tch")) else "s"
    return f"{count:,.12g} {noun}{suffix}"


def summarize_error(error: BaseException) -> str:
    """Return the message of `error` on one line, truncated to 300 characters."""
    text = " ".join(redact_text(str(error)).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "..."
