"""Removes secrets from text: a URL's userinfo and query, and the whole of a `pipe:` command."""

import re

REDACTED = "REDACTED"

_SCHEME = r"(?:\b[a-z][a-z0-9+]{1,30}://|\bhttps?:/(?!/))"  # pathlib collapses the two slashes
# A password may contain an unescaped "/", "?" or "@". A port number is not a password.
_USER_AND_PASSWORD = r"[^/?\s:\[]+:(?!\d+(?:[/?\s]|$)|\{)[^\s@]*(?:@[^/?\s@]*)*"
# A user name alone may be a token, except in schemes where it is a login or an Azure container.
_LONE_USER = r"(?<!ftp://)(?<!ssh://)(?<!abfs://)(?<!abfss://)[^/?\s]*"
_USERINFO = re.compile(rf"(?i)({_SCHEME})(?:{_USER_AND_PASSWORD}|{_LONE_USER})@")
_QUERY = re.compile(rf"""(?i)({_SCHEME}[^\s?]*)\?(?!{REDACTED})\S+?(?=['",:.)]*(?:\s|$))""")
# In free text, an unquoted command has no delimiter, so it extends to the end.
_COMMAND = re.compile(
    rf"""(?s)(?<![\w/\\-])(?<!Broken )(?:(['"])pipe:(?!{REDACTED})(?:\\.|[^\\])*?\1(?=[\s.,\]]|$)"""
    rf"|pipe:(?!{REDACTED})(?! command).*)"
)
_SHARD_FILE = re.compile(r"(?<![\w.-])[\w.-]+\.(?:tar(?:\.gz)?|tgz)\b")


def split_sources(pattern: str) -> list[str]:
    """Split a `::`-separated list, except within an IPv6 address."""
    return re.split(r"::(?![\da-fA-F:.]*\])", pattern)


def redact_urls(text: str) -> str:
    return _QUERY.sub(rf"\1?{REDACTED}", _USERINFO.sub(rf"\1{REDACTED}@", text))


def redact_text(text: str) -> str:
    """Redact a message. Pass a source through `redact_source` first, to keep what follows it."""
    return redact_urls(_COMMAND.sub(rf"\1pipe:{REDACTED}\1", text))


def redact_source(pattern: str) -> str:
    """Redact a `::`-separated list of paths, URLs and commands."""
    parts: list[str] = []
    for part in split_sources(pattern):
        if part.startswith("pipe:"):  # the remaining parts may belong to the command
            return "::".join([*parts, f"pipe:{REDACTED}"])
        parts.append(redact_urls(re.sub(r"\s", "%20", part)) if "://" in part else part)
    return "::".join(parts)


def is_redacted(pattern: str) -> bool:
    return bool(re.search(rf"pipe:{REDACTED}|://{REDACTED}@|://.*\?{REDACTED}", pattern))


def get_public_name(location: str) -> str:
    """Return a name for one file, which is the same whatever the credentials in `location`."""
    if location.startswith("pipe:"):
        return "/".join([f"pipe:{REDACTED}", *_SHARD_FILE.findall(redact_urls(location))[-1:]])
    return redact_source(location).replace(f"{REDACTED}@", "").replace(f"?{REDACTED}", "")


def redact_sample_name(name: str) -> str:
    """Return the name of a table's URL, or of a shard's member in a checkpoint of 0.4.0."""
    if ":" not in name:
        return name
    match = re.fullmatch(r"(?s)(the rest of )?((?:pipe:|[a-z][a-z0-9+]+://).*)", name)
    if not match or redact_text(name) == name:
        return redact_urls(name)
    if match[1]:
        return match[1] + get_public_name(match[2])
    shard, _, member = name.rpartition("/")
    return redact_urls(f"{get_public_name(shard)}/{member}")
