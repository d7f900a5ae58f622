"""Flags and help, derived from the option schema. Values stay text: the schema checks them."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from strop.errors import StropError, suggestion
from strop.options.base import Options, option_groups
from strop.options.foreign.names import NATIVE, is_known
from strop.options.foreign.table import RENAMED, SEVERAL_WORDS
from strop.options.parsing import unknown_option

_KEPT = "\0"  # goes before a value of `--`, which argparse would drop


@dataclass(frozen=True)
class Command:
    summary: str
    schema: type[Options]
    switches: dict[str, str] = field(default_factory=dict)  # flags that are not options


@dataclass(frozen=True)
class Call:
    name: str
    config: Path | None
    options: dict[str, Any]
    switches: set[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StropError(f"{message}. See `{self.prog} --help`.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(f"strop {version('strop')}")
        parser.exit()


def parse_command(commands: dict[str, Command], arguments: list[str]) -> Call:
    arguments = [_with_underscores(argument) for argument in arguments] or ["--help"]
    parser = _Parser(
        prog="strop",
        description="Fast post-training for language models.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in commands.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary} Flags take _ or -, and override the config.",
            usage=f"strop {name} [CONFIG] [--option value ...]",
            epilog="LLaMA-Factory's and ms-swift's options work too: see docs/migrating.md.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        subparser.register("type", None, lambda value: value.removeprefix(_KEPT))
        _add_flags(subparser, command)
        _add_unlisted_flags(subparser, command, arguments)

    if not arguments[0].startswith("-") and arguments[0] not in commands:
        raise StropError(f"Unknown command '{arguments[0]}'.{suggestion(arguments[0], commands)}")
    namespace, unknown = parser.parse_known_args(arguments)
    values = vars(namespace)
    name = values.pop("command")
    if flags := [argument for argument in unknown if argument.startswith("-")]:
        raise StropError(unknown_option(flags[0].lstrip("-").split("=")[0], commands[name].schema))
    for argument in unknown:
        if not (override := re.fullmatch(r"(\w+)=(.*)", argument, re.DOTALL)):
            raise StropError(f"Unexpected argument '{argument}'. Quote values that have spaces.")
        values[override[1]] = override[2]  # LLaMA-Factory's way to override a config
    switches = {switch for switch in commands[name].switches if values.pop(switch, False)}
    config = values.pop("config", None)
    return Call(name, Path(config) if config else None, values, switches)


def _with_underscores(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    if not flag.startswith("--") or " " in flag:
        return argument
    return f"--{flag[2:].replace('-', '_')}{equals}{_KEPT * (value == '--')}{value}"


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="A YAML or JSON file.")
    for switch, description in command.switches.items():
        parser.add_argument(f"--{switch}", action="store_true", help=description)
    for title, names in option_groups(command.schema):
        group = parser.add_argument_group(title)
        for name in names:
            info = command.schema.model_fields[name]
            group.add_argument(f"--{name}", help=_help(info).replace("%", "%%"), **_shape(info))


def _add_unlisted_flags(
    parser: argparse.ArgumentParser, command: Command, arguments: list[str]
) -> None:
    """Other tools' flags and, so that `train` can be swapped for `data`, those of training."""
    given = {argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--")}
    for key in filter(is_known, given - command.schema.model_fields.keys() - {*command.switches}):
        info = NATIVE.get(key) or NATIVE.get(RENAMED.get(key, key))
        shape = _shape(info) if info else {"nargs": "?", "const": True}
        if key in SEVERAL_WORDS.split() and key not in NATIVE:
            shape = {"nargs": "+", "action": "extend"}
        parser.add_argument(f"--{key}", help=argparse.SUPPRESS, **shape)


def _shape(info: FieldInfo) -> dict[str, Any]:
    kinds = {info.annotation, *get_args(info.annotation)}
    if bool in kinds:
        return {"nargs": "?", "const": True, "metavar": "true|false"}
    if get_origin(info.annotation) is list:
        return {"nargs": "+", "action": "extend", "metavar": "X"}
    return {"metavar": "X"}


def _help(info: FieldInfo) -> str:
    text = info.description or ""
    if get_origin(info.annotation) is Literal:
        text += f" One of: {', '.join(get_args(info.annotation))}."
    if info.is_required():
        return f"{text} Required."
    return text if info.default in (None, [], {}) else f"{text} Default: {info.default}."
