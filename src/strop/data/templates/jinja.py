"""`apply_chat_template`, without the copying and checking that take most of its time."""

from functools import cache
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from strop.data.conversation import Message

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = {
    LoopContext: {"first", "last", "index", "index0"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip"},
}
_PLAIN = (str, int, bool, list)


class Jinja:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        usual = PreTrainedTokenizerBase.apply_chat_template
        self._is_usual = type(tokenizer).apply_chat_template is usual
        unset = {"tools": None, "documents": None, "add_generation_prompt": False}
        self._constants = _sandbox().globals | unset | tokenizer.special_tokens_map | variables

    def render(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        if not self._is_usual:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False, **self.variables | variables
            )
        template, names = _compile(source), {**self._constants, **variables, "messages": messages}
        return "".join(template.root_render_func(template.new_context(names, shared=True)))


@cache
def _compile(source: str) -> Any:
    return _sandbox().from_string(source)


@cache
def _sandbox() -> Any:
    """Transformers' own, with its filters. Lookups that it would always allow are not examined."""
    sandbox = _compile_jinja_template("").environment.overlay()
    examined = sandbox.getattr

    def look_up(holder: Any, name: str) -> Any:
        kind = type(holder)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return holder[name] if name in holder else sandbox.undefined(obj=holder, name=name)
        if name in _HARMLESS.get(kind, ()):
            return getattr(holder, name)
        if (
            kind is Namespace
            and name[0] != "_"
            and type(found := getattr(holder, name, None)) in _PLAIN
        ):
            return found
        return examined(holder, name)

    sandbox.getattr = look_up
    return sandbox
