"""From flags, YAML or keywords to checked options, with errors that name the option."""

import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from strop.console import say
from strop.errors import OptionsError, StropError, suggestion
from strop.options.base import Options
from strop.options.data import TokenizerOptions
from strop.options.foreign import translate
from strop.options.foreign.names import NATIVE, foreign_keys, is_known

Schema = TypeVar("Schema", bound=Options)


def parse_options(
    schema: type[Schema], values: Mapping[str, Any], config: str | PathLike[str] | None = None
) -> Schema:
    """`values` override what the YAML or JSON file `config` says. Both may use other tools'
    keys."""
    written = read_config(Path(config)) if config else {}
    if not issubclass(schema, TokenizerOptions):  # such as `generate`'s keywords
        return _check(schema, {**written, **values}, {})
    translation = translate(schema, written, values)
    if translation.refusals:
        raise StropError("\n".join(translation.refusals))
    settings = translation.settings
    options = _check(
        schema,
        {name: setting.value for name, setting in settings.items()},
        {name: setting.key for name, setting in settings.items() if setting.key != name},
    )
    for notice in translation.notices(options):
        say(notice)
    return options


def read_config(path: Path) -> dict[str, Any]:
    kind = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if kind == "JSON":  # YAML would refuse its tabs
            content = json.loads(path.read_bytes(), object_pairs_hook=_unique)
        else:
            content = yaml.load(path.read_bytes(), _UniqueKeyLoader)
        if isinstance(content, dict | None):
            return _unique((str(k).replace("-", "_"), v) for k, v in (content or {}).items())
    except OSError as error:
        raise StropError(f"Can't read the config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise StropError(f"The config {path} is not valid {kind}: {error}") from None
    raise StropError(f"The config {path} should hold lines of the form `option: value`.")


def unknown_option(name: str, schema: type[Options]) -> str:
    known = list(schema.model_fields)
    if issubclass(schema, TokenizerOptions) and not is_known(name):
        known += [*NATIVE, *foreign_keys()]
    return f"Unknown option '{name}'.{suggestion(name, known)}"


def _check(schema: type[Schema], values: dict[str, Any], keys: dict[str, str]) -> Schema:
    """`keys` are what the user wrote for the options that they did not call by name."""
    try:
        return schema(**values)
    except ValidationError as error:
        # A union reports each of its members; the first complaint per option is enough.
        problems: dict[str, str] = {}
        for problem in sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden"):
            name = str(problem["loc"][0]) if problem["loc"] else ""
            problems.setdefault(name, _describe(schema, problem, keys))
        refusal = OptionsError("\n".join(problems.values()))
        refusal.problems = problems
        raise refusal from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, value in pairs:
        if name in content:
            raise ValueError(f"it sets '{name}' twice")
        content[name] = value
    return content


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets '{key.value}' again")
        return super().construct_mapping(node, deep)


def _describe(schema: type[Options], problem: Mapping[str, Any], keys: dict[str, str]) -> str:
    message = re.sub(r"^(Value error,|Input|Value|String) ", "", problem["msg"])
    if not problem["loc"]:
        words = re.findall(r"\w+", message)
        origins = [
            f" {key} sets {name}."
            for name, key in keys.items()
            if name in words
            or (isinstance(value := problem["input"][name], str) and value in words)
        ]
        return f"{message}.{''.join(origins)}"
    name = keys.get(problem["loc"][0], str(problem["loc"][0]))
    if problem["type"] == "extra_forbidden":
        return unknown_option(name, schema)
    if problem["type"] == "missing":
        return f"The option '{name}' is required."
    if problem["type"] == "too_short":
        return f"{name} is empty."
    return f"{name} {message}, not {problem['input']!r:.80}."
