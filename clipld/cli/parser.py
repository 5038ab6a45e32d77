"""Builds each command's argument parser from the fields of its config."""

import argparse
from collections.abc import Sequence
from dataclasses import MISSING, Field, fields
from typing import Any, NoReturn

from clipld.cli.commands import COMMANDS
from clipld.config.parsing import (
    build_config,
    format_flag_name,
    get_sections,
    raise_unknown_flag,
    set_once,
)
from clipld.config.schema import NO_OP_FLAGS, is_switch
from clipld.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. --help lists the flags.")


class _StoreOnce(argparse.Action):
    """Rejects a flag that is repeated with another value, where argparse would keep the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        set_once(vars(namespace), self.dest, values)


class _SwitchOnce(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        set_once(vars(namespace), self.dest, not str(flag).startswith("--no-"))


def parse_arguments(command_name: str, argv: Sequence[str] | None) -> Any:
    """Return the command's config, from `argv` and any --config file."""
    config_class, handler, usage = COMMANDS[command_name]
    parser = _Parser(
        usage=f"clipld {command_name} {usage}",
        description=handler.__doc__,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # an omitted flag must not override --config
    )
    known_flags, sections = ["--config"], get_sections(config_class)
    for section in (s for s in sections.values() if not getattr(s, "is_internal", False)):
        group = parser.add_argument_group(section.__doc__)
        for option in fields(section):
            known_flags += _add_argument(group, option).option_strings
    if "model" in sections:
        parser.add_argument(
            "--config",
            action=_StoreOnce,
            metavar="FILE",
            help="YAML; the command line overrides it",
        )
        group = parser.add_argument_group("open_clip flags that are accepted and always on")
        for name in NO_OP_FLAGS:
            group.add_argument(format_flag_name(name), action="store_true")
    values, unknown = parser.parse_known_args(argv)
    if unknown and not unknown[0].startswith("-"):
        raise InputError(f"Unexpected argument {unknown[0]}. Quote patterns and paths with spaces.")
    if unknown:
        raise_unknown_flag(unknown[0].partition("=")[0], known_flags)
    return build_config(config_class, vars(values))


def _add_argument(group: argparse._ArgumentGroup, option: Field) -> argparse.Action:
    default, help, metavar = option.default, option.metadata["help"], option.metadata["metavar"]
    if positional_name := option.metadata.get("positional"):
        return group.add_argument(option.name, metavar=positional_name, help=help)
    names = map(format_flag_name, (option.name, *option.metadata.get("aliases", ())))
    if is_switch(option):
        return group.add_argument(*names, action=_SwitchOnce, help=help)
    keywords: dict[str, Any] = {"action": _StoreOnce, "required": default is MISSING}
    if option.metadata.get("is_joined"):
        keywords["action"] = "append"
    if isinstance(default, tuple):
        keywords |= {
            "action": _StoreOnce if "lengths" in option.metadata else "extend",
            "nargs": "+",
        }
        default = " ".join(map(repr, default))
    help += "" if default in (None, "", MISSING) else f" (default: {default})"
    return group.add_argument(*names, metavar=metavar, help=help, **keywords)
