"""From what a form holds to a checked command, and from a config to what a form holds."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from strop.errors import OptionsError, StropError
from strop.options import parse_options
from strop.options.base import Options
from strop.options.foreign import translate
from strop.options.foreign.settings import Level, as_list, plain
from strop.options.parsing import unknown_option
from strop.ui.fields import SECRET, default_of, entered, shown
from strop.ui.folders import CODE, DATASETS, MODELS, Folders, is_entry

Values = dict[str, Any]


@dataclass
class FilledForm:
    """`values` are those that apply and are not defaults, as text."""

    command: str
    hidden: set[str]
    values: Values = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # by option
    options: Options | None = None

    @property
    def arguments(self) -> list[str]:
        return [self.command, *(word for flag in self._flags() for word in flag)]

    @property
    def command_line(self) -> str:
        return " \\\n  ".join([f"strop {self.command}", *map(shlex.join, self._flags())])

    @property
    def config(self) -> Values:
        typed = dict(self.options or ())
        return {name: typed.get(name, text) for name, text in self.values.items() if name != SECRET}

    @property
    def yaml(self) -> str:
        return yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)

    def _flags(self) -> list[list[str]]:
        flags = []
        for name, value in self.values.items():
            words = value if isinstance(value, list) else [value]
            if name == SECRET:
                continue
            if any(word.startswith("-") for word in words):  # or it would be taken for a flag
                flags += [[f"--{name}={word}"] for word in words]
            else:
                flags.append([f"--{name}", *words])
        return flags


@dataclass(frozen=True)
class BlankForm:
    """A command's form, apart from its widgets."""

    command: str
    schema: type[Options]
    folders: Folders
    names: list[str]
    # Options that the schema can't rule out, but that mean nothing beside these others.
    idle: Callable[[Values], set[str]] = lambda _: set()

    def filled(self, held: Mapping[str, Any]) -> FilledForm:
        fields = self.schema.model_fields
        given: Values = {
            n: v for n in self.names if (v := entered(n, fields[n], held.get(n))) is not None
        }
        deciding = self.schema.model_construct(**given)
        hidden = {name for name in self.names if not deciding.applies(name)} | self.idle(given)
        filled = FilledForm(self.command, hidden)
        catalog = None
        for name in sorted(
            given.keys() - hidden, key=lambda n: (n != "dataset_dir", self.names.index(n))
        ):
            try:
                filled.values[name] = self.folders.resolved(name, given[name], catalog)
                catalog = Path(filled.values[name]) if name == "dataset_dir" else catalog
            except (StropError, OSError, ValueError) as error:
                filled.values[name], filled.problems[name] = given[name], str(error)
        is_settled = catalog or filled.problems.keys() & {*DATASETS, "dataset_dir"}
        if not is_settled and self._names_an_entry(filled.values):
            filled.values["dataset_dir"] = str(self.folders.datasets)
        self._check(filled)
        return filled

    def holding(self, config: Mapping[str, Any]) -> tuple[Values, list[str]]:
        """What each widget holds for a config, which may be another tool's, and notes on it."""
        self._check_files_read(config)
        translation = translate(self.schema, config, {})
        settings, fields = translation.settings, self.schema.model_fields
        unknown = [unknown_option(name, self.schema) for name in settings if name not in fields]
        if refusals := translation.refusals + unknown:
            raise StropError("\n".join(refusals))
        if "dataset_dir" in settings and settings["dataset_dir"].level == Level.DEFAULT:
            del settings["dataset_dir"]  # the page has its own
        typed = {name: setting.value for name, setting in settings.items()}
        changed = [n for n, value in typed.items() if plain(value) != plain(default_of(fields[n]))]
        if lacking := [settings[name].key for name in changed if name not in self.names]:
            raise StropError(f"The form has no {lacking[0]}. Remove it, or use a terminal.")
        held = {n: shown(n, fields[n], typed.get(n, default_of(fields[n]))) for n in self.names}
        for name in held.keys() & {*MODELS, *(() if held.get("dataset_dir") else DATASETS)}:
            offered = partial(self.folders.offered, name)
            held[name] = [*map(offered, held[name])] if name in DATASETS else offered(held[name])
        notes, kept = translation.notices(self.schema.model_construct(**typed)), self.filled(held)
        written = [name for name in changed if settings[name].level != Level.DEFAULT]
        if lost := [settings[name].key for name in written if name not in kept.values]:
            notes.append(f"These are empty or don't apply, and are left out: {', '.join(lost)}.")
        return held, notes

    def _check_files_read(self, config: Mapping[str, Any]) -> None:
        """ms-swift's configs name files that are read as the config is."""
        for key, value in config.items():
            for file in map(str, as_list(value) if value else ()):
                if key.endswith("external_plugins") or (
                    key.endswith("system") and file.endswith(".txt")
                ):
                    self.folders.check_file(file)

    def _names_an_entry(self, values: Values) -> bool:
        datasets = (one for name in DATASETS for one in values.get(name, []))
        return any(is_entry(one, self.folders.datasets) for one in datasets)

    def _check(self, filled: FilledForm) -> None:
        try:
            filled.options = parse_options(self.schema, filled.values)
        except StropError as error:
            problems = error.problems if isinstance(error, OptionsError) else {"": str(error)}
            for name, message in problems.items():
                filled.problems.setdefault(name or self._blamed(message, filled), message)
            return
        # Parsing may make several names of one, as at commas.
        for name in filled.values.keys() & {*CODE, *DATASETS, *MODELS}:
            try:
                catalog = filled.values.get("dataset_dir")
                self.folders.resolved(
                    name, getattr(filled.options, name) or [], catalog and Path(catalog)
                )
            except (StropError, OSError, ValueError) as error:
                filled.problems.setdefault(name, str(error))

    def _blamed(self, message: str, filled: FilledForm) -> str:
        """Of the options that a message names, the first. The stage is rarely the mistake."""
        named = [word for word in re.findall(r"\w+", message) if word in self.names]
        named = sorted((n for n in named if n not in filled.hidden), key=lambda n: n == "stage")
        return named[0] if named else self.names[0]
