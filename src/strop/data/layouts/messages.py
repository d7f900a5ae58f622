"""Messages and tools in any tool's spelling, to the one form that chat templates take."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from strop.data.conversation import Message, Tool
from strop.data.layouts.values import as_json, as_text, as_truth, is_blank, json_text, without_nulls
from strop.errors import StropError, suggestion

CALL = "tool_call"  # a message that holds only calls, which are the assistant's
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", CALL)},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool_response", "function", "ipython"), "tool"),
    "function_call": CALL,
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
LOSS_FIELDS = ("loss", "weight", "loss_scale", "train")
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_CALL_KEYS, _ARGUMENTS = ("name", "id", "index"), ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Tags:
    """What a dataset calls a message's parts, beside the usual names."""

    role: str = "from"
    content: str = "value"
    roles: Mapping[str, str] = field(default_factory=dict)


def read_messages(
    written: Any, tags: Tags | None = None, unused: list[str] | None = None
) -> list[Message]:
    """The names of fields that are left out are added to `unused`."""
    if not isinstance(written, list) or not written:
        raise StropError("expected a list of messages, each with a role and content.")
    messages: list[Message] = []
    tags = tags or Tags()
    for number, item in enumerate(written, start=1):
        message = _message(item, f"message {number}", tags, unused)
        if message["role"] != CALL:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":
            _add_calls(messages[-1], message, number)
        else:
            messages.append(message | {"role": "assistant"})
    return messages


def read_tools(written: Any) -> list[Tool] | None:
    written = as_json(written, "'tools'")
    tools = []
    for item in written if isinstance(written, list) else [written] if written else []:
        function = _function(item, "a tool")
        if "parameters" in function:
            function["parameters"] = as_json(function["parameters"], "a tool's parameters")
        # In a schema, any other null is a key that a table filled in from another row.
        tools.append({"type": "function", "function": without_nulls(function, ("default",))})
    json_text(tools, "'tools'")
    return tools or None


def drop_foreign_arguments(messages: list[Message], tools: list[Tool]) -> None:
    """A table that was saved as JSON gives each call the other rows' arguments, as nulls."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for message in messages:
        for call in message.get("tool_calls", ()):
            function, schema = call["function"], schemas.get(call["function"]["name"])
            declared = schema.get("properties", schema) if isinstance(schema, dict) else {}
            arguments = function["arguments"].items()
            function["arguments"] = {k: v for k, v in arguments if v is not None or k in declared}


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning in leading <think> tags, if any, and the rest."""
    match = _THOUGHT.match(text)
    return (match[1].strip("\n"), text[match.end() :]) if match else ("", text)


def _message(item: Any, what: str, tags: Tags, unused: list[str] | None) -> Message:
    rest = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    written = rest.pop(tags.role if tags.role in rest else "role", None)
    if not isinstance(written, str):
        raise StropError(f"{what} should be an object with a role and content.")
    role = tags.roles.get(written) or ROLES.get(written.strip().lower())
    if role is None:
        raise StropError(f"{what} has the unknown role {written!r}.{suggestion(written, ROLES)}")
    content = rest.pop(tags.content if tags.content in rest else "content", None)
    message: Message = {"role": role, "content": ""}
    if role == CALL:
        if isinstance(content, str):
            thought, content = split_thought(content)
            rest.setdefault("reasoning_content", thought)
            if content and not _TAGGED_CALL.sub("", content):
                content = _TAGGED_CALL.findall(content)
        message["tool_calls"] = _calls(content, what)
    elif content is not None:
        message["content"] = _content(content, role, f"{what}'s content")
    if rest:
        _take_fields(message, rest, what, unused)
    if content is None and not message.keys() & {"tool_calls", "reasoning_content"}:
        raise StropError(f"{what} has no content.")
    return message


def _take_fields(
    message: Message, fields: dict[str, Any], what: str, unused: list[str] | None
) -> None:
    is_answer = message["role"] in ("assistant", CALL)
    for name, value in fields.items():
        if is_blank(value):
            continue
        if name in MEDIA:
            raise StropError(f"{what} has '{name}', and Strop trains on text only.")
        if name in ("name", "tool_call_id"):
            message[name] = as_text(value, f"{what}'s {name}")
        elif name in LOSS_FIELDS:
            if is_answer and not as_truth(value, f"{what}'s {name}"):
                message["loss"] = False
        elif is_answer and name in REASONING_FIELDS:
            message.setdefault("reasoning_content", as_text(value, f"{what}'s {name}"))
        elif is_answer and name in ("tool_calls", "function_call"):
            if calls := as_json(value, f"{what}'s {name}"):
                message["tool_calls"] = _calls(calls, what)
        elif unused is not None:
            unused.append(f"a message's {name}")


def _content(content: Any, role: str, what: str) -> str:
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if role == "tool" and isinstance(content, dict | list | bool):
        kinds = {str(part["type"]) for part in content} if is_parts else set()  # type: ignore[union-attr]
        if not kinds & {"text", *MEDIA}:
            return json_text(content, what)
    if not is_parts:
        return as_text(content, what)
    for part in content:
        if part["type"] not in ("text", "input_text", "output_text"):
            raise StropError(f"{what} has a part of type {part['type']!r}. Only text is supported.")
    return "".join(as_text(part.get("text", part.get("value")), what) for part in content)


def _calls(written: Any, what: str) -> list[dict[str, Any]]:
    what, calls = f"{what}'s tool call", []
    written = as_json(written, what)
    for item in written if isinstance(written, list) and written else [written]:
        function = _function(item, what)
        if unknown := [k for k, v in function.items() if v and k not in (*_CALL_KEYS, *_ARGUMENTS)]:
            raise StropError(f"{what} has '{unknown[0]}', where 'arguments' was expected.")
        given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
        arguments = as_json(given, f"{what}'s arguments")
        if not isinstance(arguments, dict):
            raise StropError(f"{what} should have an object as arguments, not {arguments!r:.60}.")
        json_text(arguments, what)
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        identifier = item.get("id") if isinstance(item, dict) else None
        calls.append(call | ({"id": as_text(identifier, f"{what}'s id")} if identifier else {}))
    return calls


def _function(item: Any, what: str) -> dict[str, Any]:
    """The part of a tool or a call that has the name, with or without OpenAI's wrapper."""
    item = as_json(item, what)
    function = as_json(item.get("function") or item, what) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise StropError(f"{what} should be an object with a name, not {item!r:.60}.")
    return {name: value for name, value in function.items() if name != "type"}


def _add_calls(answer: Message, calls: Message, number: int) -> None:
    if answer.get("loss") != calls.get("loss"):
        raise StropError(f"message {number} continues an answer, but has another loss flag.")
    answer["tool_calls"] = answer.get("tool_calls", []) + calls["tool_calls"]
    if thought := calls.get("reasoning_content"):
        answer["reasoning_content"] = f"{answer.get('reasoning_content', '')}\n{thought}".lstrip()
