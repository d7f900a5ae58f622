"""From flags, YAML or keywords to checked options, with errors that name the option."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from strop.console import say
from strop.errors import OptionsError, StropError, suggestion
from strop.options.base import Options
from strop.options.config_file import read_config
from strop.options.data import TokenizerOptions
from strop.options.foreign import translate
from strop.options.foreign.names import NATIVE, foreign_keys, is_known

_ONLY_READ = "dataset", "val_dataset"  # a file may have any name, and rows are checked one by one


def parse_options[Schema: Options](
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


def unknown_option(name: str, schema: type[Options]) -> str:
    known = list(schema.model_fields)
    if issubclass(schema, TokenizerOptions) and not is_known(name):
        known += [*NATIVE, *foreign_keys()]
    return f"Unknown option '{name}'.{suggestion(name, known)}"


def check_options[Schema: Options](
    schema: type[Schema], values: dict[str, Any], keys: dict[str, str]
) -> Schema:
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
