"""Converts between a config and its flat form: keywords, or the keys of a YAML file."""

import io
from collections.abc import Mapping
from dataclasses import Field, fields
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import yaml

from clipld.config.open_clip_flags import find_remedy
from clipld.config.provenance import revert_derived_values
from clipld.config.schema import NO_OP_FLAGS, ProvenanceConfig, is_switch
from clipld.config.sources import check_sources, redact_options, remove_commands
from clipld.errors import InputError, format_suggestions, summarize_error

MAX_CONFIG_BYTES = 256 << 10


def get_sections(config_class: Any) -> dict[str, Any]:
    """Return the section classes of a config, by attribute name."""
    return {section.name: section.type for section in fields(config_class)}


def format_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_config[Config](config_class: type[Config], keywords: Mapping[str, Any]) -> Config:
    """Parse `keywords`, which override the YAML file named by the keyword `config`."""
    keywords = dict(keywords)
    file = keywords.pop("config", None)
    values = parse_keywords(config_class, keywords)
    if file is not None:
        file_values = read_config_file(config_class, Path(file).expanduser())
        if "epochs" in values:  # the file's max_steps would override it
            file_values.pop("max_steps", None)
        if "imagenet_val" in values:  # the file stores it as retain_data
            file_values.pop("retain_data", None)
        values = file_values | values
        check_sources(values)
    values["given"] = tuple(sorted(values.keys() - vars(ProvenanceConfig()).keys()))
    sections = {
        name: section(**{f.name: values[f.name] for f in fields(section) if f.name in values})
        for name, section in get_sections(config_class).items()
    }
    return config_class(**sections)


def read_config_file(config_class: type, file: Path) -> dict[str, Any]:
    """Return the options that `file` sets, except the values that clipld derived."""
    try:
        values = revert_derived_values(parse_keywords(config_class, _read_yaml(file)))
        return remove_commands(parse_keywords(config_class, values))  # validates reverted values
    except InputError as error:
        raise InputError(f"--config {file}: {error}") from None


def to_yaml(config: Any) -> str:
    return "".join(
        f"# {section.__doc__}\n"
        + yaml.safe_dump(to_plain_values(section), sort_keys=False, allow_unicode=True)
        for section in vars(config).values()
    )


def to_plain_values(*sections: Any) -> dict[str, Any]:
    """Return the options of `sections` as YAML- and JSON-serializable values, less secrets."""
    values = {key: value for section in sections for key, value in vars(section).items()}
    for key, value in values.items():
        if isinstance(value, Path | tuple):
            values[key] = str(value.absolute()) if isinstance(value, Path) else list(value)
    return redact_options(values)


def parse_keywords(config_class: type, keywords: Mapping[Any, Any]) -> dict[str, Any]:
    options: dict[str, Field] = {}
    for section in get_sections(config_class).values():
        for option in fields(section):
            names = [option.name, *option.metadata.get("aliases", ())]
            options |= dict.fromkeys(names + [f"no_{option.name}"] * is_switch(option), option)

    values: dict[str, Any] = {}
    for raw_key, raw_value in keywords.items():
        key = str(raw_key).lstrip("-").replace("-", "_")
        if key not in options and key not in NO_OP_FLAGS:
            raise_unknown_flag(format_flag_name(key), list(map(format_flag_name, options)))
        if key in NO_OP_FLAGS or raw_value is None:
            continue
        option = options[key]
        is_list = isinstance(raw_value, list | tuple)
        is_text_list = is_list and all(isinstance(v, str | Path | Real) for v in raw_value)
        if is_text_list and option.metadata.get("is_joined"):
            raw_value = "::".join(map(str, raw_value))
        if isinstance(option.default, tuple):
            items = raw_value if is_list else [raw_value]
            value = tuple(_parse_value(option, key, item) for item in items) or option.default
            if value and len(value) not in (
                lengths := option.metadata.get("lengths", [len(value)])
            ):
                counts = " or ".join(map(str, lengths))
                raise InputError(
                    f"{format_flag_name(key)} takes {counts} values, not {len(value)}."
                )
        else:
            value = _parse_value(option, key, raw_value)
        set_once(values, option.name, not value if key == f"no_{option.name}" else value)
    return values


def set_once(values: dict[str, Any], name: str, value: Any) -> None:
    """Set an option, or raise if it already has a different value."""
    if values.setdefault(name, value) != value:
        flag = format_flag_name(name)
        raise InputError(f"{flag} is given twice, as {values[name]!r} and {value!r}. Keep one.")


def raise_unknown_flag(flag: str, known_flags: list[str]) -> NoReturn:
    if remedy := find_remedy(flag):
        raise InputError(f"{flag} is an open_clip flag that clipld does not support. {remedy}")
    suggestions = format_suggestions(flag, known_flags)
    raise InputError(f"{flag} is not a flag.{suggestions} --help lists the flags.")


def _parse_value(option: Field, key: str, value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        raise InputError(f"{format_flag_name(key)} takes one value, not a {type(value).__name__}.")
    try:
        return option.metadata["parse"](str(value))
    except ValueError as expected:
        raise InputError(f"{format_flag_name(key)} must be {expected}, not {value!r}.") from None


class _TextLoader(yaml.SafeLoader):
    """Loads every scalar except null as text, for the option's parser: YAML reads `010` as 8."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[str, Any] = {}
        for key, value in self.construct_pairs(node, deep=True):  # YAML keeps the last duplicate
            set_once(mapping, str(key), value)
        return mapping


def _read_yaml(file: Path) -> dict[Any, Any]:
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_CONFIG_BYTES + 1)
        _check_yaml_limits(text)
        content = yaml.load(io.BytesIO(text), _TextLoader) or {}  # a stream is not quoted in errors
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot be read: {summarize_error(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"is a {type(content).__name__}. Write one `flag: value` per line.")
    return content


def _check_yaml_limits(text: bytes) -> None:
    """Limit size and depth before loading, since nested aliases expand exponentially."""
    if len(text) > MAX_CONFIG_BYTES:
        raise InputError(f"is over the limit of {MAX_CONFIG_BYTES >> 10} KB. Check the path.")
    depth = 0
    for event in yaml.parse(io.BytesIO(text), _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        if depth > 2 or (depth == 2 and isinstance(event, yaml.MappingStartEvent)):
            raise InputError(
                f"is nested too deeply at line {getattr(event.start_mark, 'line', 0) + 1}. "
                "Give each flag a value or a list of values, without sections."
            )
        depth -= isinstance(event, yaml.CollectionEndEvent)
