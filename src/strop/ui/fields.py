"""An option's widget, by its type. Values stay text, as flags do: the schema checks them."""

import json
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import gradio as gr
from pydantic.fields import FieldInfo

from strop.inference.metrics import METRICS, PERPLEXITY
from strop.options.foreign.settings import as_list, plain
from strop.rl.reward_functions import BUILT_IN
from strop.ui.folders import DATASETS, MODELS
from strop.ui.words import translated

PICKED = *MODELS[:-2], *DATASETS  # from what the folders hold
SECRET = "api_key"
_OFFERED = {
    "reward_funcs": [*BUILT_IN],
    "eval_metrics": [*BUILT_IN],
    "metric": [*METRICS, PERPLEXITY, *BUILT_IN],
    "speculative_model": ["ngram"],
}
UNSET = "-"
_VERBATIM = "system", "reward_regex", "regex", "grammar"  # spaces at their ends count


def widget(name: str, info: FieldInfo, is_visible: bool) -> Any:
    shared = {"info": help_of(info), "visible": is_visible, "interactive": True}
    shared |= {"value": shown(name, info, default_of(info))} | marked(name, None)
    if info.annotation is bool:
        return gr.Checkbox(**shared)
    if _is_list(info) or name in (*PICKED, *_OFFERED):
        choices = _OFFERED.get(name) or _members(info.annotation)
        return gr.Dropdown(choices, multiselect=_is_list(info), allow_custom_value=True, **shared)
    if members := _members(info.annotation):
        choices = [UNSET] * (info.default is None) + members
        return gr.Dropdown(choices, allow_custom_value=True, filterable=True, **shared)
    kind: Literal["password", "text"] = "password" if name == SECRET else "text"
    hint = _text(default) if (default := default_of(info)) not in (None, {}) else ""
    return gr.Textbox(placeholder=hint, type=kind, max_lines=8 if name == "system" else 1, **shared)


def help_of(info: FieldInfo) -> str:
    """Gradio takes no HTML there, so the page's style tells the languages apart by emphasis."""
    english = " ".join((info.description or "").split())
    return f"**{translated(english, 'zh')}** *{english}*"


def marked(name: str, problem: str | None) -> dict[str, Any]:
    """A mistake goes in the label, which is plain text."""
    label = f"{name}\n{problem}" if problem else name
    return {"label": label, "elem_classes": ["field", "at-fault"] if problem else ["field"]}


def default_of(info: FieldInfo) -> Any:
    return None if info.is_required() else info.default


def shown(name: str, info: FieldInfo, value: Any) -> Any:
    """An option's value, as its widget holds it. A box is empty for the default."""
    if info.annotation is bool:
        return bool(plain(value))
    if _is_list(info):
        return [] if value is None else [_text(item) for item in as_list(value)]
    if _members(info.annotation):
        return UNSET if value is None else _text(value)
    return "" if value in (None, default_of(info)) else _text(value)


def entered(name: str, info: FieldInfo, held: Any) -> str | list[str] | None:
    """What a widget holds, as a flag's value. None if it says nothing but the default."""
    if held in (None, "", []) or held == shown(name, info, default_of(info)):
        return None
    if isinstance(held, list):
        return [str(item) for item in held]
    return _text(held) if name in _VERBATIM else _text(held).strip() or None


def _text(value: Any) -> str:
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _is_list(info: FieldInfo) -> bool:
    return get_origin(info.annotation) is list


def _members(annotation: Any) -> list[str]:
    """Of a type with only a few values."""
    if annotation is bool:
        return ["true", "false"]
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    inner = get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]
    return [member for part in inner if part is not NoneType for member in _members(part)]
