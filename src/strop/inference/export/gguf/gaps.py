"""Learns a chat template as a table: the text that it puts between each two parts of a chat.

Ollama takes Go templates, not Jinja. A table is easy to write in any language, and a template that
is no such table shows itself by giving two texts for one gap.
"""

import json
from contextlib import suppress
from typing import NamedTuple

from strop.data.conversation import Message
from strop.data.templates.habits import TOOL
from strop.data.templates.template import ChatTemplate
from strop.errors import StropError

Gaps = dict[tuple[str, str], str]  # (the part before, the part after): the text between
Part = tuple[str, str]  # its kind, and its text

# A letter is a message: system, user, assistant, tool, one call, two calls, or text and a call.
_ROLES = {"s": "system", "u": "user", "t": "tool"}
_PLAIN = "u", "su", "uau", "suau", "uauau", "suauau"
_WITH_TOOLS = "u", "su", "uau", "uct", "suctau", "uCttct", "uxtau"
# Many templates refuse these.
_UNUSUAL, _UNUSUAL_WITH_TOOLS = ("au", "sau", "uasu", "usu"), ("uctu",)
_TOOLS = [TOOL | {"function": TOOL["function"] | {"name": name}} for name in ("probe", "other")]


class Layout(NamedTuple):
    gaps: Gaps
    has_late_system: bool  # it goes before the last message, as in Mistral's
    trimmed: set[str]  # the roles whose text loses the space around it

    @property
    def has_tools(self) -> bool:
        return ("name", "arguments") in self.gaps


def learn_layout(template: ChatTemplate) -> Layout:
    for late in False, True:
        try:
            gaps = _extended({}, template, _PLAIN, late)
        except StropError:
            continue
        with suppress(StropError):
            gaps = _extended(gaps, template, _WITH_TOOLS, late, with_tools=True)
            gaps = _extended(gaps, template, _UNUSUAL_WITH_TOOLS, late, with_tools=True)
        for chat in _UNUSUAL:
            with suppress(StropError):
                gaps = _extended(gaps, template, (chat,), late)
        padded = [m | {"content": f" {m['content']} "} for m in _messages("suau")]
        text = template.prompt(template.prepare(padded))
        return Layout(gaps, late, {m["role"] for m in padded if m["content"] not in text})
    raise StropError("the chat template does more than put fixed text around messages.")


def _extended(
    known: Gaps,
    template: ChatTemplate,
    chats: tuple[str, ...],
    late: bool,
    with_tools: bool = False,
) -> Gaps:
    gaps, tools = dict(known), _TOOLS if with_tools else None
    for chat in chats:
        messages = _messages(f"s{chat}" if template.system and chat[0] != "s" else chat)
        variables = {"tools": tools} if tools else {}
        rest, last = template.prompt(template.prepare(messages, tools), **variables), "start"
        for kind, text in [*_parts(messages, late, with_tools), ("end", "")]:
            gap, found, rest = rest.partition(text) if text else (rest, "end", "")
            if not found or gaps.setdefault((last, kind), gap) != gap:
                raise StropError("the template is no table.")
            last = kind
    return gaps


def _messages(chat: str) -> list[Message]:
    messages = []
    for index, letter in enumerate(chat):
        text = "" if letter in "cC" else f"ProbeText{index}"
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": text}
        functions = [
            {"name": f"probe_call{index}{number}", "arguments": {"key": "ProbeArgument"}}
            for number in range({"c": 1, "x": 1, "C": 2}.get(letter, 0))
        ]
        calls = [{"type": "function", "function": function} for function in functions]
        messages.append(message | ({"tool_calls": calls} if calls else {}))
    return messages


def _parts(messages: list[Message], late: bool, with_tools: bool) -> list[Part]:
    parts: list[Part] = []
    for message in messages:
        parts += [(message["role"], message["content"])] if message["content"] else []
        for function in (call["function"] for call in message.get("tool_calls", ())):
            parts += [("name", function["name"]), ("arguments", json.dumps(function["arguments"]))]
    opening = [parts.pop(0)] if parts[0][0] == "system" else []
    opening += [("offer", json.dumps(tool)) for tool in _TOOLS if with_tools]
    place = len(parts) - 1 if late else 0
    return [*parts[:place], *opening, *parts[place:]]
