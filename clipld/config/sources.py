"""The rules for data sources in config files, which neither hold secrets nor run commands."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from clipld.config.schema import DataConfig, RetainConfig, SourceConfig
from clipld.config.value_parsers import parse_source
from clipld.errors import InputError
from clipld.redaction import is_redacted, redact_source, redact_urls, split_sources

SOURCE_OPTIONS = [
    option.name
    for section in (DataConfig, SourceConfig, RetainConfig)
    for option in fields(section)
    if option.metadata["parse"] is parse_source
]


def redact_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return option values that are safe to store or to send to a tracker."""
    return {
        name: (redact_source if name in SOURCE_OPTIONS else redact_urls)(value)
        if isinstance(value, str)
        else value
        for name, value in values.items()
    }


def remove_commands(file_values: Mapping[str, Any]) -> dict[str, Any]:
    """Redact the `pipe:` commands among a file's parsed values, so that they cannot run."""
    return dict(file_values) | {
        name: redact_source(source)
        for name in SOURCE_OPTIONS
        if (source := file_values.get(name))
        and any(part.startswith("pipe:") for part in split_sources(source))
    }


def check_sources(values: Mapping[str, Any]) -> None:
    """Raise if a source is redacted, which means that it came from a file."""
    for name in SOURCE_OPTIONS:
        if is_redacted(source := values.get(name) or ""):
            cause = "its credentials were not stored"
            if "pipe:" in source:
                cause = "a command is never stored in a file, or run from one"
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is {source}: {cause}. Give {flag} again on the command line.")
