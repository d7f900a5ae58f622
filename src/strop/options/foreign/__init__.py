"""Other tools' configs and flags, as Strop's options.

A key that changes the result is honoured or refused by name. The others are listed once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from strop.options.base import Options
from strop.options.data import DataOptions
from strop.options.engines import OutsideOptions
from strop.options.foreign.names import NATIVE, beside, has_no_effect, is_known
from strop.options.foreign.reading import read_settings, without_form_prefixes
from strop.options.foreign.rules import combine
from strop.options.foreign.settings import Level, Setting, Settings, as_list, plain
from strop.options.foreign.table import LACKING, LACKING_BESIDE
from strop.options.foreign.tools import Tool, recognise
from strop.options.foreign.using import adapt, usage_defaults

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
        idle = [] if isinstance(options, DataOptions) else self._of_other_engines(options)
        if keys := self.without_effect + idle:
            lines.append(f"These have no effect here: {', '.join(keys)}.")
        return lines

    def _of_other_engines(self, options: Options) -> list[str]:
        """A training run lists them itself."""
        names = filter(OutsideOptions.model_fields.__contains__, self.settings)
        return [self.settings[name].key for name in names if not options.applies(name)]


def translate(
    schema: type[Options], config: Mapping[str, Any], flags: Mapping[str, Any]
) -> Translation:
    config = without_form_prefixes(config)
    own = schema.model_fields.keys()
    tool = recognise(config, flags, own)
    settings = read_settings(config, flags, tool, own)
    combine(settings, tool)
    defaults = tool.defaults(settings) if tool else {}
    if not issubclass(schema, DataOptions):
        adapt(settings, tool, own)
        defaults = usage_defaults(settings, tool, defaults) if tool else {}
    for name in filter(own.__contains__, defaults):
        settings.setdefault(name, Setting(defaults[name], name, Level.DEFAULT))
    translation = Translation(tool)
    for name, setting in settings.items():
        _sort(translation, schema, name, setting)
    return translation


def _sort(translation: Translation, schema: type[Options], name: str, setting: Setting) -> None:
    # `strop data` takes any training command, and has nothing to say about the training part.
    listed = [] if schema is DataOptions else translation.without_effect
    lacking = beside(LACKING_BESIDE, schema.model_fields)
    if name in LACKING and issubclass(schema, LACKING[name][0]):
        lacking[name] = LACKING[name][1]
    if name in schema.model_fields or not is_known(name):
        translation.settings[name] = setting
    elif name in lacking:
        if not _is_neutral(setting.value, lacking[name]):
            translation.refusals.append(_refusal(name, setting, lacking[name]))
    elif name in NATIVE:
        if setting.level == Level.FLAG and schema is not DataOptions and not translation.tool:
            translation.settings[setting.key] = setting  # as in `load(model, temperature=0)`
        elif setting.level != Level.DEFAULT and setting.key not in listed:
            listed.append(setting.key)
    elif name == "template":
        translation.without_effect.append("template (the model's own is used)")
    elif has_no_effect(name):
        listed.append(setting.key)


def _is_neutral(value: Any, allowed: list[str]) -> bool:
    return plain(value) in ([*map(plain, allowed)] or [None, 0, "", [], {}])


def _refusal(name: str, setting: Setting, allowed: list[str]) -> str:
    shown = f"{setting.key} {' '.join(map(str, as_list(setting.value))):.80}"
    if name == "external_plugins":
        return f"Strop does not support {shown}: only plugins that define one of reward_funcs."
    fix = f"Set it to {allowed[0]}, or remove it." if allowed else "Remove it to run without."
    return f"Strop does not support {shown}, which would change the result. {fix}"
