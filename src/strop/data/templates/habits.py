"""Finds out how a template wants its messages, by rendering small conversations."""

import hashlib
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from strop.data.conversation import Message, Tool
from strop.data.layouts.messages import REASONING_FIELDS, split_thought
from strop.data.templates import preludes
from strop.data.templates.preludes import Prelude
from strop.errors import StropError

RULE: Message = {"role": "system", "content": "ProbeRule"}
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
_FUNCTION = {"name": "probe", "arguments": {"key": "ProbeArgument"}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "content": "ProbeResult", "name": "probe"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_SCHEMA = {"name": "probe", "description": "ProbeTool", "parameters": _PARAMETERS}
TOOL: Tool = {"type": "function", "function": _SCHEMA}


class CallForm(NamedTuple):
    arguments_as_text: bool = False
    needs_ids: bool = False
    names_results: bool = False
    omits_empty_text: bool = False


class Habits:
    def __init__(self, render: Callable[..., str]) -> None:
        self._render = render

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The same messages, with each field where this template looks for it."""
        adapted = [self._adapt(message, index) for index, message in enumerate(messages)]
        if any("tool_calls" in message for message in messages) and self.call_form:
            return _in_form(adapted, self.call_form)
        return adapted

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if the template has no place for calls or their results."""
        for form in (CallForm(text, ids) for ids in (False, True) for text in (False, True)):
            text = self._try(_in_form([QUESTION, CALL, RESULT], form), tools=[TOOL])
            if "ProbeArgument" in text and "ProbeResult" in text and "{'key'" not in text:
                nameless = {"role": "tool", "content": RESULT["content"]}
                unnamed = self._try(_in_form([QUESTION, CALL, nameless], form), tools=[TOOL])
                terse = form._replace(omits_empty_text=True)
                short = self._try(_in_form([QUESTION, CALL, RESULT], terse), tools=[TOOL])
                is_shorter = "ProbeArgument" in short and len(short) < len(text)
                return form._replace(names_results=unnamed != text, omits_empty_text=is_shorter)
        return None

    @cached_property
    def tool_prelude(self) -> Prelude | None:
        if "ProbeTool" in self._try([QUESTION], tools=[TOOL]):
            return None if self.call_form else preludes.CALLS
        return preludes.TOOL_LIST if self.call_form else preludes.TOOLS

    @cached_property
    def system_prelude(self) -> Prelude | None:
        return None if self._shows("system", [], [QUESTION]) else preludes.SYSTEM

    @cached_property
    def shows_text(self) -> bool:
        return QUESTION["content"] in self._try([QUESTION])

    @cached_property
    def reasoning_field(self) -> str | None:
        shown = (
            name
            for name in REASONING_FIELDS
            for answer in self._answers
            if "ProbeThought" in self._thinking(answer | {name: "ProbeThought"})
        )
        return next(shown, None)

    @cached_property
    def thought_marks(self) -> tuple[str, str] | None:
        """What opens and closes reasoning, if the template simply puts that before an answer."""
        if not self.reasoning_field:
            return "<think>\n", "\n</think>\n\n"
        start = self._try([QUESTION], enable_thinking=True, add_generation_prompt=True)
        for answer in self._answers:
            rest = self._thinking(answer).removeprefix(start)
            whole = self._thinking(answer | {self.reasoning_field: "ProbeThought"})
            opening, found, closing = whole.removeprefix(start).partition("ProbeThought")
            if found and whole.startswith(start) and closing.endswith(rest):
                return opening, closing.removesuffix(rest)
        return None

    @cached_property
    def _answers(self) -> list[Message]:
        """Some templates show the reasoning for a call only."""
        return [ANSWER, *(_in_form([CALL], self.call_form) if self.call_form else [])]

    @cached_property
    def _reads_think_tags(self) -> bool:
        """Whether reasoning in the content comes out as it does from the field."""
        in_field = ANSWER | {self.reasoning_field or "": "ProbeThought"}
        inline = ANSWER | {"content": _with_thought("ProbeThought", ANSWER["content"])}
        return self._thinking(in_field) == self._thinking(inline)

    @cached_property
    def _knows_developers(self) -> bool:
        return self._shows("developer", [], [QUESTION])

    @cached_property
    def _shows_later_systems(self) -> bool:
        return self._shows("system", [QUESTION, ANSWER], [QUESTION])

    def _adapt(self, message: Message, index: int) -> Message:
        if message["role"] == "assistant":
            return self._adapt_answer(message)
        if message["role"] == "developer" and not self._knows_developers:
            message = message | {"role": "system"}
        if message["role"] == "system" and index and not self._shows_later_systems:
            raise StropError("the chat template has no place for a system message after the first.")
        return message

    def _adapt_answer(self, message: Message) -> Message:
        thought, content = message.get("reasoning_content"), message["content"]
        if not thought and "<think>" in content and self.reasoning_field:
            if self._reads_think_tags:
                return message
            thought, content = split_thought(content)
        elif not thought:
            return message
        message = {name: value for name, value in message.items() if name != "reasoning_content"}
        if self.reasoning_field and (self.call_form or "tool_calls" not in message):
            return message | {"content": content, self.reasoning_field: thought}
        return message | {"content": _with_thought(thought, content)}

    def _thinking(self, answer: Message) -> str:
        return self._try([QUESTION, answer], enable_thinking=True)

    def _shows(self, role: str, before: list[Message], after: list[Message]) -> bool:
        return RULE["content"] in self._try([*before, RULE | {"role": role}, *after])

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._render(messages, **variables)
        except StropError:
            return ""


def _with_thought(thought: str, content: str) -> str:
    return f"<think>\n{thought}\n</think>\n\n{content}"


def _in_form(messages: list[Message], form: CallForm) -> list[Message]:
    formed: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                _call_in_form(call, form, f"{index}.{number}")
                for number, call in enumerate(message["tool_calls"])
            ]
            message, unanswered = message | {"tool_calls": calls}, list(calls)
            if form.omits_empty_text and not message["content"]:
                del message["content"]
        elif message["role"] == "tool" and unanswered:
            given = message.get("tool_call_id")
            named = [c for c in unanswered if given and c.get("id") in (given, _short_id(given))]
            unanswered.remove(call := (named or unanswered)[0])
            if form.names_results:
                message = {"name": call["function"]["name"]} | message
            if form.needs_ids:
                message = message | {"tool_call_id": call["id"]}
        formed.append(message)
    return formed


def _call_in_form(call: dict[str, Any], form: CallForm, position: str) -> dict[str, Any]:
    if form.arguments_as_text:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"id": _short_id(call.get("id", position))} if form.needs_ids else call


def _short_id(name: str) -> str:
    """Mistral's templates take nine letters or digits."""
    fits = len(name) == 9 and name.isalnum()
    return name if fits else hashlib.sha256(name.encode()).hexdigest()[:9]
