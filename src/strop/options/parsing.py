"""From flags, YAML or keywords to checked options, with errors that name the option."""

import math
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from strop.console import say
from strop.errors import OptionsError, StropError, suggestion
from strop.limits import MOST_CONFIG_BYTES, TOO_DEEP, is_too_deep, load_json, read_small
from strop.options.base import Options
from strop.options.data import TokenizerOptions
from strop.options.foreign import translate
from strop.options.foreign.names import NATIVE, foreign_keys, is_known

Schema = TypeVar("Schema", bound=Options)
_ONLY_READ = "dataset", "val_dataset"  # a file may have any name, and rows are checked one by one


def parse_options(
    schema: type[Schema], values: Mapping[str, Any], config: str | PathLike[str] | None = None
) -> Schema:
    """`values` override what the YAML or JSON file `config` says. Both may use other tools'
    keys."""
    written = read_config(Path(config)) if config else {}
    if not issubclass(schema, TokenizerOptions):  # such as `generate`'s keywords
        return check_options(schema, {**written, **values}, {})
    translation = translate(schema, written, values)
    if translation.refusals:
        raise StropError("\n".join(translation.refusals))
    settings = translation.settings
    options = check_options(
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
            content = load_json(read_small(path), object_pairs_hook=_unique)
        else:
            content = yaml.load(read_small(path), _Loader)
        if is_too_deep(content):
            raise RecursionError
        if isinstance(content, dict | None):
            return _unique((str(k).replace("-", "_"), v) for k, v in (content or {}).items())
    except OSError as error:
        raise StropError(f"Can't read the config {path}: {error.strerror}.") from None
    except RecursionError:
        raise StropError(f"The config {path} is {TOO_DEEP}.") from None
    except Exception as error:  # a tag, such as !!bool, fails in its own way
        raise StropError(f"The config {path} is not valid {kind}: {error}") from None
    raise StropError(f"The config {path} should hold lines of the form `option: value`.")


def unknown_option(name: str, schema: type[Options]) -> str:
    known = list(schema.model_fields)
    if issubclass(schema, TokenizerOptions) and not is_known(name):
        known += [*NATIVE, *foreign_keys()]
    return f"Unknown option '{name}'.{suggestion(name, known)}"


def check_options(schema: type[Schema], values: dict[str, Any], keys: dict[str, str]) -> Schema:
    """`keys` are what the user wrote for the options that they did not call by name."""
    for name, value in values.items():
        if name not in _ONLY_READ and not _is_unicode(value):
            raise StropError(f"{name} is not UTF-8 text: {value!a:.80}. Type it again as UTF-8.")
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


def _is_unicode(value: Any) -> bool:
    """Python keeps a command line's stray bytes as surrogates, which tokenizers can't take."""
    if isinstance(value, list | dict):
        return all(map(_is_unicode, value.values() if isinstance(value, dict) else value))
    return not (isinstance(value, str) and re.search("[\ud800-\udfff]", value))


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for name, value in pairs:
        if name in content:
            raise ValueError(f"it sets '{name}' twice")
        content[name] = value
    return content


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._sizes: dict[yaml.Node, float] = {}
        self._repeated = 0.0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Aliases of aliases let a few lines stand for gigabytes."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._repeated
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self._repeated += self._sizes.get(node, math.inf)  # or it holds itself
        else:
            written = node.end_mark.index - node.start_mark.index
            self._sizes[node] = written + self._repeated - before
        if self._repeated > MOST_CONFIG_BYTES:
            raise yaml.YAMLError(
                f"its aliases repeat over the limit of {MOST_CONFIG_BYTES:,} bytes"
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let the last of two equal keys win in silence."""
        names = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if (name := str(key.value)) in names:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets '{name:.80}' again")
            names.add(name)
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
