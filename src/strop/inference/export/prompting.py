"""Writes a run's system prompt and template variables into the template, for other runtimes."""

from typing import Any

from strop.data.renderer import Renderer
from strop.data.templates.choice import with_defaults
from strop.data.templates.habits import ANSWER, QUESTION, RULE
from strop.errors import StropError

CHATS = [QUESTION], [QUESTION, ANSWER, QUESTION], [RULE, QUESTION, ANSWER, QUESTION]
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def standalone_template(renderer: Renderer, fixed: bool = False) -> str | dict[str, str]:
    """A caller's own variables override the run's, unless those are `fixed`."""
    expected = [renderer.prompt_ids(chat) for chat in CHATS]  # this adopts the preludes they need
    start = ""
    for name, value in renderer.template.variables.items():
        if name.isidentifier():
            setting = f"{{%- set {name} = {_literal(value)} %}}"
            check = f"{{%- if {name} is not defined %}}{setting}{{%- endif %}}"
            start += f"{setting if fixed else check}\n"
    if system := renderer.template.system:
        message = _literal({"role": "system", "content": system})
        start += (
            "{%- if messages[0].role not in ['system', 'developer'] %}"
            f"{{%- set messages = [{message}] + messages %}}{{%- endif %}}\n"
        )
    template = with_defaults(renderer.tokenizer.chat_template, start)
    default = template["default"] if isinstance(template, dict) else template
    check_prompts(renderer.tokenizer, expected, default)
    return template


def check_prompts(tokenizer: Any, expected: list[list[int]], template: str | None = None) -> None:
    found = tokenizer.apply_chat_template(
        list(CHATS), chat_template=template, add_generation_prompt=True, return_dict=False
    )
    if found != expected:
        raise StropError(
            "The export failed its check: its tokenizer and template give other prompts than the "
            "source model's. Nothing was written."
        )


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_literal(k)}: {_literal(v)}' for k, v in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if value is None or isinstance(value, int | float):
        return repr(value).lower()
    return f'"{str(value).translate(_ESCAPES)}"'
