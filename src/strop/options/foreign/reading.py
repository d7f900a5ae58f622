"""Gives each key Strop's name and each value Strop's spelling."""

import json
import os
import re
from collections.abc import Collection, Mapping
from glob import glob
from typing import Any

from strop.errors import StropError
from strop.options.foreign.names import NATIVE, beside, is_known
from strop.options.foreign.settings import Level, Setting, Settings, as_list, plain, truth
from strop.options.foreign.table import RENAMED, RENAMED_BESIDE, SWITCHES, VALUES
from strop.options.foreign.tools import LLAMA_FACTORY, Tool

_COMMA_LISTS = "dataset", "val_dataset", "dataset_weights", "reward_funcs", "adapter"
_TOKEN_LISTS = "add_tokens", "add_special_tokens"  # in Strop, a token may have a comma


def read_settings(
    config: Mapping[str, Any], flags: Mapping[str, Any], tool: Tool | None, own: Collection[str]
) -> Settings:
    """`own` are the command's options."""
    native, renamed = {*NATIVE, *own}, beside(RENAMED_BESIDE, own)
    written = {key: Setting(config[key], key, Level.CONFIG) for key in config if key not in flags}
    written |= {key: Setting(value, key, Level.FLAG) for key, value in flags.items()}
    comma_lists = _COMMA_LISTS + _TOKEN_LISTS if tool is LLAMA_FACTORY else _COMMA_LISTS
    settings = Settings()
    for key, setting in written.items():
        name, value = key, None if _is_null(key, setting.value) else setting.value
        if key in SWITCHES and key not in native:
            name, if_true, if_false = SWITCHES[key]
            if value is None:
                continue
            value, opposite = (if_true, if_false) if truth(setting) else (if_false, if_true)
            if value is None and settings.value(name) != opposite:
                continue  # `--fp16 false` takes back float16, and no other dtype
        elif key in renamed:
            name = renamed[key]
        elif key not in native:
            name = RENAMED.get(key, key)
        if name in VALUES and isinstance(plain(value), str | int | float):
            value = VALUES[name].get(plain(value), value)
        settings.put(name, setting.giving(_split(value) if name in comma_lists else value))
    bf16 = written.get("bf16")
    if bf16 and plain(bf16.value) is False and settings.value("dtype") is None:
        settings.put("dtype", bf16.giving("float32"))  # `auto` might choose bfloat16
    _warmup_as_share(settings)
    # A null is as good as no key, but a misspelt one still has to be reported.
    nulls = {n for n, s in settings.items() if s.value is None and (n in own or is_known(n))}
    return Settings({name: setting for name, setting in settings.items() if name not in nulls})


def without_form_prefixes(config: Mapping[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory's web form saves `top.template`, `train.batch_size` and its other tabs."""
    if "top.finetuning_type" not in config:
        return dict(config)
    fields = [(*key.partition(".")[::2], value) for key, value in config.items()]
    form = {name: value for tab, name, value in fields if tab in ("top", "train") and value != ""}
    form.pop("model_name", None)  # a label: the form does not save the model's path
    form["per_device_train_batch_size"] = form.pop("batch_size", None)
    try:
        form |= json.loads(form.pop("extra_args", "{}"))
    except (TypeError, ValueError):
        raise StropError("train.extra_args should be a JSON object.") from None
    return form | {key: value for key, value in config.items() if "." not in key}


def _is_null(key: str, value: Any) -> bool:
    """Lower-case `none` is not: it is a value of `chat_template`."""
    if isinstance(value, list) and key in ("stop", *_TOKEN_LISTS):  # any word can be one of these
        return False
    words = as_list(value)
    return len(words) == 1 and isinstance(words[0], str) and words[0] in ("None", "null")


def _split(value: Any) -> Any:
    words = as_list(value)
    if len(words) != 1 or not isinstance(words[0], str) or "," not in words[0]:
        return value
    path = os.path.expanduser(re.sub(r"(#\d+|:\w+)$", "", words[0]))  # noqa: PTH111
    if os.path.exists(path) or glob(path):  # noqa: PTH110, PTH207  (a comma in a file's name)
        return value
    return [part.strip() for part in words[0].split(",") if part.strip()]


def _warmup_as_share(settings: Settings) -> None:
    """Transformers 5 reads a `warmup_steps` below 1 as a share of the run."""
    steps = plain(settings.value("warmup_steps"))
    if isinstance(steps, float) and 0 < steps < 1:
        settings.put("warmup_ratio", settings.pop("warmup_steps"))
