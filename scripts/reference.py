"""Writes docs/reference.md from the option schema: python scripts/reference.py"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from strop.cli import COMMANDS
from strop.options import EngineOptions, SamplingOptions
from strop.options.base import OnlyFor, option_groups
from strop.options.tasks import TaskOptions

PAGE = Path(__file__).parents[1] / "docs/reference.md"
SCHEMAS = {name: command.schema for name, command in COMMANDS.items()} | {
    "strop.load": EngineOptions,
    "strop.load_task": TaskOptions,
    "engine.generate": SamplingOptions,
}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "text", dict: "object"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
INTRODUCTION = """\
<!-- Written by scripts/reference.py from src/strop/options. Change those, and run it. -->

# Reference

Each command is `strop COMMAND [CONFIG] [--option value ...]`. `strop COMMAND --help` lists its
options, and `strop --version` prints the version. A mistake ends a command with status 2, and in
Python raises `strop.StropError`.

- An option has one name as a flag (with `_` or `-`), a key of the YAML or JSON file `CONFIG`, and a
  Python keyword. Flags and keywords override the file. Relative paths start at the working folder.
- As a flag, a boolean is `--flag`, `--flag true` or `--flag false`, a list is words with spaces
  between them, and an object is JSON. One value may stand for a list of one.
- Where *Default* is blank, the option is off or its description gives the default.
- *Only for* says where an option has an effect. A condition on an option that the command lacks,
  such as `stage` in `strop infer`, does not count. With `eval_metrics`, the options that shape a
  greedy answer have an effect in any stage.
- [Other tools' names](migrating.md) work too.

`strop.train`, `strop.infer`, `strop.evaluate` and `strop.export` take their command's options, and
a config as their first argument. `engine.stream` takes those of `engine.generate`.
"""

Row = tuple[str, str, str, str, str]  # name, type, default, description, conditions


def render() -> str:
    groups: dict[str, dict[Row, list[str]]] = defaultdict(lambda: defaultdict(list))
    for caller, schema in SCHEMAS.items():
        for title, names in option_groups(schema):
            for name in names:
                groups[title][_row(name, schema.model_fields[name])].append(caller)
    parts = [INTRODUCTION, "## Commands\n", *_commands(), "## Options\n"]
    for title, rows in groups.items():
        parts += _group(title, rows)
    return "\n".join(parts)


def _commands() -> Iterator[str]:
    for caller, schema in SCHEMAS.items():
        command = COMMANDS.get(caller)
        links = ", ".join(f"[{title}](#{_anchor(title)})" for title, _ in option_groups(schema))
        yield f"### `{'strop ' * bool(command)}{caller}`\n"
        yield f"{command.summary if command else 'In Python.'} Options: {links}.\n"
        if command and command.switches:
            switches = [(f"`--{name}`", text) for name, text in command.switches.items()]
            yield _table(("Switch", "Description"), switches)


def _group(title: str, rows: dict[Row, list[str]]) -> Iterator[str]:
    """An option that differs between commands gets a row for each form."""
    callers = [name for name in SCHEMAS if any(name in users for users in rows.values())]
    names = [name for name, *_ in rows]
    lines = []
    for (*cells, conditions), users in sorted(rows.items(), key=lambda r: names.index(r[0][0])):
        limits = ["" if users == callers else _codes(users), conditions]
        lines.append((*cells, "; ".join(filter(None, limits))))
    width = 4 + any(line[-1] for line in lines)
    header = "Option", "Type", "Default", "Description", "Only for"
    yield f"### {title}\n\nIn {_codes(callers)}.\n"
    yield _table(header[:width], [line[:width] for line in lines])


def _row(name: str, info: FieldInfo) -> Row:
    marks = [mark for mark in info.metadata if isinstance(mark, OnlyFor)]
    conditions = "; ".join(f"`{mark.option}` {' or '.join(mark.values)}" for mark in marks)
    description = " ".join((info.description or "").split())
    kind = _type(info.annotation, info.metadata)
    return f"`{name}`", kind, _default(info), description, conditions


def _default(info: FieldInfo) -> str:
    if info.is_required():
        return "required"
    if info.default in (None, [], {}):
        return ""
    values = info.default if isinstance(info.default, list) else [info.default]
    return _codes(value if isinstance(value, str) else json.dumps(value) for value in values)


def _type(annotation: Any, marks: Iterable[Any] = ()) -> str:
    """Empty for what only Python can give, which descriptions mention."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(parts[0], [*marks, *parts[1:]])
    if origin in (Union, UnionType):
        return " or ".join(filter(None, (_type(p, marks) for p in parts if p is not NoneType)))
    if origin is Literal:
        return _codes(map(str, parts))
    if origin is list:
        return f"list: {_type(parts[0])}"
    marks = [inner for mark in marks for inner in getattr(mark, "metadata", [mark])]
    bounds = [
        f"{sign} {getattr(m, n)}" for m in marks for n, sign in BOUNDS.items() if hasattr(m, n)
    ]
    return f"{TYPES.get(origin or annotation, '')} {', '.join(bounds)}".strip()


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _codes(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _anchor(title: str) -> str:
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
