"""Other tools' configs and flags, as Strop's options.

A key that changes the result is honoured or refused by name. The others are listed once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from strop.options.base import Options
from strop.options.data import DataOptions
from strop.options.foreign.names import NATIVE, has_no_effect, is_known
from strop.options.foreign.reading import read_settings, without_form_prefixes
from strop.options.foreign.rules import combine
from strop.options.foreign.settings import Level, Setting, Settings, as_list, plain
from strop.options.foreign.table import LACKING
from strop.options.foreign.tools import Tool, recognise

__all__ = ["Translation", "translate"]


@dataclass
class Translation:
    tool: Tool | None = None
    settings: Settings = field(default_factory=Settings)  # the schema's own, and unknown keys
    refusals: list[str] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)

    def notices(self, options: Options) -> list[str]:
        fields = type(options).model_fields
        defaults = [
            f"{name} {str(setting.value).lower()}"
            for name, setting in self.settings.items()
            if setting.level == Level.DEFAULT
            and options.applies(name)
            and setting.value != fields[name].default
        ]
        lines = []
        if self.tool and defaults:
            used = ", ".join(defaults)
            lines.append(f"Read as {self.tool.name}'s options, so its defaults apply: {used}.")
        if self.without_effect:
            lines.append(f"These have no effect here: {', '.join(self.without_effect)}.")
        return lines


def translate(
    schema: type[Options], config: Mapping[str, Any], flags: Mapping[str, Any]
) -> Translation:
    config = without_form_prefixes(config)
    tool = recognise(config, flags)
    settings = read_settings(config, flags, tool, NATIVE.keys() | schema.model_fields.keys())
    combine(settings, tool)
    for name, value in (tool.defaults(settings) if tool else {}).items():
        settings.setdefault(name, Setting(value, name, Level.DEFAULT))
    translation = Translation(tool)
    for name, setting in settings.items():
        _sort(translation, schema, name, setting)
    return translation


def _sort(translation: Translation, schema: type[Options], name: str, setting: Setting) -> None:
    # `strop data` takes any training command, and has nothing to say about the training part.
    listed = [] if schema is DataOptions else translation.without_effect
    if name in schema.model_fields or not is_known(name):
        translation.settings[name] = setting
    elif name in NATIVE:
        if setting.level == Level.FLAG and schema is not DataOptions and not translation.tool:
            translation.settings[setting.key] = setting  # as in `load(model, temperature=0)`
        elif setting.level != Level.DEFAULT and setting.key not in listed:
            listed.append(setting.key)
    elif name == "template":
        translation.without_effect.append("template (the model's own is used)")
    elif has_no_effect(name):
        listed.append(setting.key)
    elif issubclass(schema, LACKING[name][0]) and not _is_neutral(name, setting.value):
        shown = f"{setting.key} {' '.join(map(str, as_list(setting.value))):.80}"
        translation.refusals.append(_refusal(name, shown))


def _is_neutral(name: str, value: Any) -> bool:
    return plain(value) in ([*map(plain, LACKING[name][1])] or [None, 0, "", [], {}])


def _refusal(name: str, shown: str) -> str:
    if name == "external_plugins":
        return f"Strop does not support {shown}: only plugins that define one of reward_funcs."
    allowed = LACKING[name][1]
    fix = f"Set it to {allowed[0]}, or remove it." if allowed else "Remove it to run without."
    return f"Strop does not support {shown}, which would change the result. {fix}"
