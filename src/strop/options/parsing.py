"""From flags, YAML or keywords to checked options, with errors that name the option."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from strop.errors import StropError, suggestion
from strop.options.base import Options

Schema = TypeVar("Schema", bound=Options)


def parse_options(
    schema: type[Schema], values: Mapping[str, Any], config: str | PathLike[str] | None = None
) -> Schema:
    """`values` override what the YAML file `config` says."""
    merged = {**(read_config(Path(config)) if config else {}), **values}
    try:
        return schema(**merged)
    except ValidationError as error:
        # A union reports each of its members; the first complaint per option is enough.
        problems: dict[Any, str] = {}
        for problem in sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden"):
            problems.setdefault(problem["loc"][:1], _describe(schema, problem))
        raise StropError("\n".join(problems.values())) from None


def read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    except OSError as error:
        raise StropError(f"Can't read the config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise StropError(f"The config {path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise StropError(f"The config {path} should hold lines of the form `option: value`.")
    return {str(name).replace("-", "_"): value for name, value in (content or {}).items()}


def unknown_option(name: str, schema: type[Options]) -> str:
    return f"Unknown option '{name}'.{suggestion(name, schema.model_fields)}"


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would let the last of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets '{key.value}' again")
        return super().construct_mapping(node, deep)


def _describe(schema: type[Options], problem: Mapping[str, Any]) -> str:
    message = re.sub(r"^(Value error,|Input|Value|String) ", "", problem["msg"])
    if not problem["loc"]:
        return f"{message}."
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return unknown_option(name, schema)
    if problem["type"] == "missing":
        return f"The option '{name}' is required."
    if problem["type"] == "too_short":
        return f"{name} is empty."
    return f"{name} {message}, not {problem['input']!r:.80}."
