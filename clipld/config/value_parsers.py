"""Parsers from text to an option's value. Their ValueError describes the expected value."""

import ast
import codecs
import json
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from clipld.redaction import split_sources


def make_float_parser(expected: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse_float(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and is_valid(value)):
            raise ValueError(expected)
        return value

    return parse_float


def make_int_parser(minimum: int) -> Callable[[str], int]:
    def parse_int(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) < 2**63):
            raise ValueError(f"an integer, {minimum} or more")
        return int(text)

    return parse_int


def make_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text

    return parse_choice


parse_non_negative = make_float_parser("a number, 0 or more", lambda x: x >= 0)
parse_positive = make_float_parser("a number above 0", lambda x: x > 0)
parse_budget = make_float_parser("a number, 1 or more", lambda x: x >= 1)
parse_decay = make_float_parser("a number above 0 and at most 1", lambda x: 0 < x <= 1)
parse_alpha = make_float_parser("a number from 0 to 1", lambda x: 0 <= x <= 1)
parse_fraction = make_float_parser("a number, 0 or more and below 1", lambda x: 0 <= x < 1)


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "yes", "on")


def parse_path(text: str) -> Path:
    """Return an absolute path, so that a run's config.yaml works from any directory."""
    if not text:
        raise ValueError("a path")
    return Path(text).expanduser().absolute()


def is_remote(source: str) -> bool:
    return bool(re.match(r"pipe:|[a-z][a-z0-9+]+://", source))


def parse_source(text: str) -> str:
    """Make the local paths absolute in a `::`-separated list of paths, URLs and commands."""
    return "::".join(s if is_remote(s) else str(parse_path(s)) for s in split_sources(text))


def parse_factors(text: str) -> str:
    parse_factor = make_float_parser("numbers above 0, as in 1::3", lambda x: 1e-30 < x < 1e30)
    return "::".join(f"{parse_factor(part):.12g}" for part in text.split("::"))


def parse_class_names(text: str) -> str:
    return text if text in ("auto", "none") else str(parse_path(text))


def parse_encoding(text: str) -> str:
    try:
        "".encode(text)
        return codecs.lookup(text).name
    except LookupError:
        raise ValueError("a text encoding, such as windows-1252") from None


def parse_clip_norm(text: str) -> str | float:
    parse_norm = make_float_parser("auto, or a number, 0 or more", lambda x: x >= 0)
    return text if text == "auto" else parse_norm(text)


def parse_trackers(text: str) -> str:
    names = {name.strip() for name in text.lower().replace("all", "tensorboard,wandb").split(",")}
    if not names <= {"tensorboard", "wandb", "none", ""}:
        raise ValueError("tensorboard, wandb, or both with a comma")
    return ",".join(sorted(names - {"none", ""}))


def parse_assignment(text: str) -> str:
    if not re.match(r"\w+=.", text):
        raise ValueError("KEY=VALUE, as in scale=(0.5,1.0)")
    return text


def evaluate_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Convert results of `parse_assignment` to keywords. A value is a Python literal, or text."""
    keywords: dict[str, Any] = {}
    for key, _, text in (assignment.partition("=") for assignment in assignments):
        keywords[key] = text
        with suppress(ValueError, SyntaxError):
            keywords[key] = ast.literal_eval(text)
    return keywords


def parse_entry(text: str) -> str:
    try:
        json.loads(text.partition("=")[2])
    except (ValueError, RecursionError):
        raise ValueError("NAME=JSON, as clipld writes it") from None
    return text


def parse_run_name(text: str) -> str:
    if text in ("", "..") or Path(text).name != text:
        raise ValueError("a directory name with no slashes (--logs sets its parent)")
    return text


def parse_separator(text: str) -> str:
    text = "\t" if text in (r"\t", "tab") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise ValueError(r"one character, or \t for a tab")
    return text


def parse_template(text: str) -> str:
    if "{}" not in text:
        raise ValueError('a template with {} for the class name, as in "a photo of a {}."')
    return text
