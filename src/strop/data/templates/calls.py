"""How models mark reasoning and tool calls, and the calls in what one wrote."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from strop.data.conversation import Message, Tool
from strop.data.layouts.messages import read_messages
from strop.errors import StropError

Call = dict[str, Any]


class CallTags(NamedTuple):
    opening: str  # none where the whole answer is the call
    closing: str  # none where calls go on to the answer's end
    inner: tuple[str, ...] = ()  # any of these may be a special token too


class ThoughtTags(NamedTuple):
    opening: str
    closing: str


THINK = ThoughtTags("<think>", "</think>")
THOUGHT_TAGS = (
    ThoughtTags("[THINK]", "[/THINK]"),  # Mistral
    ThoughtTags("<|channel>thought", "<channel|>"),  # Gemma 4
    THINK,
)
_QUOTE = '<|"|>'
HERMES = CallTags(
    "<tool_call>", "</tool_call>", ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
)
CALL_TAGS = (
    HERMES,
    CallTags("[TOOL_CALLS]", "", ("[ARGS]",)),  # Mistral
    CallTags("<|tool_call>", "<tool_call|>", (_QUOTE,)),  # Gemma 4
    CallTags("<|tool_call_start|>", "<|tool_call_end|>"),  # LFM2
    CallTags("<function_calls>", "</function_calls>"),  # OLMo 3
    CallTags("", ""),  # Llama 3
)

_ALL_TAGS = [
    *(tag for tags in THOUGHT_TAGS for tag in tags),
    *(tag for tags in CALL_TAGS for tag in (tags.opening, tags.closing, *tags.inner)),
]
# A call whose values are written without quotes, and one of its arguments: Qwen's, then GLM's.
_MARKED_UP = [
    (re.compile(call, re.DOTALL), re.compile(argument, re.DOTALL))
    for call, argument in (
        (r"<function=([^>]+)>(.*)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
        (
            r"([\w.-]+)\s*((?:<arg_key>.*</arg_value>)?)",
            r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
        ),
    )
]
_MISTRAL = re.compile(r"([\w.-]+)\[ARGS\](.*)", re.DOTALL)
_GEMMA = re.compile(r"call:([\w.-]+)(\{.*\})", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+)\s*:")
_CONSTANTS = {"true": True, "false": False, "null": None}


def starts_a_tag(token: str) -> bool:
    return any(tag.startswith(token) for tag in _ALL_TAGS)


def split_reasoning(text: str) -> tuple[str, str]:
    """All up to the end of the reasoning, with its tag, and the rest."""
    closing = next((tags.closing for tags in THOUGHT_TAGS if tags.closing in text), THINK.closing)
    thought, end, rest = text.rpartition(closing)
    return thought + end, rest


def read_answer(text: str, tools: Iterable[Tool] = ()) -> Message:
    """Calls are in any of `CALL_TAGS`, or the whole text as JSON.

    It raises StropError for tags that hold no call.
    """
    thought, rest = split_reasoning(text)  # a call that is only thought of is none
    for opening, closing, _ in CALL_TAGS:
        if opening and opening in rest:
            ending = re.escape(closing) if closing else f"(?={re.escape(opening)})"
            tagged = re.compile(f"{re.escape(opening)}(.*?)(?:{ending}|$)", re.DOTALL)
            calls = [call for inner in tagged.findall(rest) for call in read_calls(inner, tools)]
            return _message(thought + tagged.sub("", rest).strip(), calls)
    if re.search(r'"(arguments|parameters)"', rest):
        with suppress(StropError):
            return _message(thought, rest)
    return {"role": "assistant", "content": text}


def read_calls(inner: str, tools: Iterable[Tool] = ()) -> list[Call]:
    """The calls between two tags, or StropError. `tools` tell the text `7` from the number."""
    return _message("", _written(inner.strip(), tools))["tool_calls"]


def _message(content: str, calls: Any) -> Message:
    message = read_messages([{"role": "assistant", "content": content, "tool_calls": calls}])[0]
    if "tool_calls" not in message:
        raise StropError("the tool call is empty.")
    return message


def _written(inner: str, tools: Iterable[Tool]) -> Any:
    for call, argument in _MARKED_UP:
        if found := call.fullmatch(inner):
            values = _typed(dict(argument.findall(found[2])), found[1], tools)
            return {"name": found[1], "arguments": values}
    if found := _MISTRAL.fullmatch(inner):
        return {"name": found[1], "arguments": found[2]}
    if found := _GEMMA.fullmatch(inner):
        parts = enumerate(found[2].split(_QUOTE))
        quoted = (json.dumps(p) if i % 2 else _as_json(p) for i, p in parts)
        return {"name": found[1], "arguments": "".join(quoted)}
    if re.match(r"\[?\s*[\w.]+\(", inner):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return _python_calls(inner)
    return inner


def _as_json(unquoted: str) -> str:
    return _BARE_KEY.sub(r'"\1":', re.sub(r"(?<=[:\[,])None(?=[,}\]])", "null", unquoted))


def _typed(values: dict[str, Any], name: str, tools: Iterable[Tool]) -> dict[str, Any]:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for key, value in values.items():
        kinds: set[Any] = set()
        with suppress(KeyError, TypeError, AttributeError):
            kinds = _types(schemas[name]["properties"][key])
        if "string" not in kinds or ("null" in kinds and value in ("null", "None")):
            values[key] = _value(value)
    return values


def _types(schema: dict[str, Any]) -> set[Any]:
    named = schema.get("type", [])
    kinds = {named} if isinstance(named, str) else set(named)
    if any(isinstance(one, str) for one in [*schema.get("enum", ()), schema.get("const")]):
        kinds.add("string")
    return kinds.union(*map(_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))


def _value(text: str) -> Any:
    """Templates write values as JSON or as Python does. Anything else is text."""
    for parse in json.loads, ast.literal_eval:
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if parse is json.loads or value is None or isinstance(value, bool | list | dict):
                return value
    return text


def _python_calls(source: str) -> list[Call]:
    """Such as `[add(a=1), add(a=2)]`, or one on each line. Nothing is run."""
    calls = []
    for statement in ast.parse(source).body:
        expression = getattr(statement, "value", None)
        for node in getattr(expression, "elts", [expression]):
            if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
                raise ValueError("not a call with named arguments")
            values = {k.arg: ast.literal_eval(_JsonWords().visit(k.value)) for k in node.keywords}
            calls.append({"name": ast.unparse(node.func), "arguments": values})
    return calls


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node
