"""Finds the tool calls in what a model wrote."""

import json
import re
from contextlib import suppress
from typing import Any

from strop.data.conversation import Message
from strop.data.layouts.messages import read_messages
from strop.errors import StropError

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def read_answer(text: str) -> Message:
    """Calls are JSON or <function=...> in <tool_call> tags, or the whole text as JSON.

    It raises StropError for tags that hold no call.
    """
    thought, end, rest = text.rpartition("</think>")  # a call that is only thought of is none
    if tagged := _TAGGED.findall(rest):
        return _message(thought + end + _TAGGED.sub("", rest).strip(), list(map(_untagged, tagged)))
    if re.search(r'"(arguments|parameters)"', rest):
        with suppress(StropError):
            return _message(thought + end, rest)
    return {"role": "assistant", "content": text}


def _message(content: str, calls: Any) -> Message:
    return read_messages([{"role": "assistant", "content": content, "tool_calls": calls}])[0]


def _untagged(inner: str) -> Any:
    if not (function := _FUNCTION.fullmatch(inner)):
        return inner
    arguments = dict(_PARAMETER.findall(function[2]))
    for name, value in arguments.items():
        with suppress(ValueError):
            arguments[name] = json.loads(value)
    return {"name": function[1], "arguments": arguments}
