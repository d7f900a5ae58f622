"""Renders prompts, and finds the text that the model has to write after each."""

import re
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any

from strop.console import say
from strop.data.conversation import Message, Tool
from strop.data.layouts.messages import REASONING_FIELDS
from strop.data.templates import preludes
from strop.data.templates.habits import ANSWER, CALL, QUESTION, RESULT, Habits
from strop.data.templates.jinja import Jinja
from strop.data.templates.preludes import Prelude
from strop.errors import StropError, first_line

THINK, END_THINK = "<think>", "</think>"


class ChatTemplate:
    """Its methods take messages from `prepare`, and variables such as `tools`."""

    def __init__(
        self,
        tokenizer: Any,
        system: str | None,
        variables: dict[str, Any],
        date: datetime | None = None,
    ) -> None:
        self.tokenizer, self.system, self.variables = tokenizer, system, variables
        self.preludes: set[Prelude] = set()  # those that conversations have needed so far
        self._jinja = Jinja(
            tokenizer, variables | ({"strftime_now": date.strftime} if date else {})
        )
        self._own = tokenizer.chat_template
        self.habits = Habits(lambda messages, **given: self._apply(self._own, messages, given))
        if not self.habits.shows_text and isinstance(self._own, str):
            self.tokenizer.chat_template = self._own = preludes.TEXT_AS_PARTS + self._own
            if QUESTION["content"] not in self.render([QUESTION]):
                raise StropError("The chat template leaves out the text of a user's message.")

    def prepare(self, messages: list[Message], tools: list[Tool] | None = None) -> list[Message]:
        """A default system message may make the result one longer."""
        if self.system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system}, *messages]
        messages = self.habits.adapt(messages)
        needed: set[Prelude | None] = set()
        if tools or any("tool_calls" in m or m["role"] == "tool" for m in messages):
            needed.add(self.habits.tool_prelude)
        if messages[0]["role"] == "system" or needed & {preludes.TOOLS, preludes.TOOL_LIST}:
            needed.add(self.habits.system_prelude)
        self.adopt({prelude for prelude in needed if prelude})
        self._check_unusual_context(messages)
        return messages

    def adopt(self, needed: set[Prelude]) -> None:
        """Puts preludes before the tokenizer's template."""
        if needed <= self.preludes:
            return
        self.preludes |= needed
        ordered = sorted(self.preludes, key=lambda prelude: prelude == preludes.SYSTEM)
        start = "".join(prelude.jinja.lstrip() for prelude in ordered) + "\n"
        if isinstance(self._own, dict):
            self.tokenizer.chat_template = {name: start + t for name, t in self._own.items()}
        else:
            self.tokenizer.chat_template = start + self._own

    def announce(self) -> None:
        for lack, remedy, _ in sorted(self.preludes):
            say(f"The chat template has no place for {lack}: using {remedy}, as will the result.")

    def render(self, messages: list[Message], **variables: Any) -> str:
        return self._apply(self.tokenizer.chat_template, messages, variables)

    def prompt(self, messages: list[Message], **variables: Any) -> str:
        return self.render(messages, add_generation_prompt=True, **variables)

    def turn(self, messages: list[Message], **variables: Any) -> tuple[str, str]:
        """The prompt that the last message is served with, and that message as a reply to it."""
        message, prompt = messages[-1], self.prompt(messages[:-1], **variables)
        whole = self.render(messages, **variables)
        if whole.startswith(prompt) and not _left_out(message, whole[len(prompt) :]):
            return prompt, whole[len(prompt) :]
        # The finished conversation looks otherwise than the prompt did. The answer alone may not.
        start, whole = (
            self.prompt([QUESTION], **variables),
            self.render([QUESTION, message], **variables),
        )
        answer = whole[len(start) :]
        fits = whole.startswith(start) and _thinking_mark(start) == _thinking_mark(prompt)
        if not fits or _left_out(message, answer):
            answer = self._compose(prompt, message, variables)
        if lost := _left_out(message, answer):
            raise StropError(f"the chat template leaves out an answer's {lost}.")
        return prompt, answer

    @cached_property
    def endings(self) -> list[tuple[str, str]]:
        """What closes an answer and what follows it. Then the same for a call, if it has calls."""
        cases = [([QUESTION, ANSWER, QUESTION], ANSWER["content"])]
        if self.habits.call_form:
            cases.append((self.habits.adapt([QUESTION, CALL, RESULT]), "ProbeArgument"))
        texts = [
            [self.render(chat[:n]).rpartition(last)[2] for n in (2, 3)] for chat, last in cases
        ]
        return [(closing, longer.removeprefix(closing)) for closing, longer in texts]

    def _check_unusual_context(self, messages: list[Message]) -> None:
        """No probe covers a second system message, or a tool's result that follows no call."""
        for index, (before, message) in enumerate(pairwise(messages), start=2):
            if message["role"] in ("system", "developer") and index == 2:
                doubtful, text = messages[:2], self.render(messages[:3])
            elif (
                message["role"] == "tool"
                and before["role"] != "tool"
                and "tool_calls" not in before
            ):
                doubtful, text = [message], self.render(messages[:index])
            else:
                continue
            for one in doubtful:
                if not all(word in text for word in re.findall("[A-Za-z0-9]+", one["content"])):
                    raise StropError(
                        f"the chat template leaves out a message of the role {one['role']}."
                    )

    def _compose(self, prompt: str, message: Message, variables: dict[str, Any]) -> str:
        """For templates that hide reasoning, or open it in prompts only."""
        thought, content = _parts(message)
        opening, _, closing = self.render([QUESTION, ANSWER], **variables).rpartition("ProbeAnswer")
        body = content + closing
        if calls := message.get("tool_calls"):
            bare = {"role": "assistant", "content": content, "tool_calls": calls}
            whole = self.render([QUESTION, bare], **variables)
            start = opening if whole.startswith(opening) else opening.rstrip()
            body = whole[len(start) :] if whole.startswith(start) else ""
        mark = _thinking_mark(prompt)
        if mark == THINK:
            header = opening.rpartition(QUESTION["content"])[2]
            own_end = END_THINK + header.rpartition(END_THINK)[2] if END_THINK in header else ""
            newline = "\n" if prompt.endswith("\n") and (thought or not own_end) else ""
            return thought + newline + (own_end or f"{END_THINK}\n\n") + body
        if not thought:
            return body
        switch = "enable_thinking" if "enable_thinking" in str(self._own) else "thinking"
        is_off = self.prompt([QUESTION], **variables) != self.prompt(
            [QUESTION], **variables | {switch: True}
        )
        if is_off or mark == END_THINK:
            raise StropError(
                "an answer has reasoning, but the chat template has thinking off. "
                f'Turn it on in chat_template_kwargs, as in {{"{switch}": true}}.'
            )
        marks = self.habits.thought_marks
        return thought.join(marks) + body if marks else body

    def _apply(self, template: Any, messages: list[Message], given: dict[str, Any]) -> str:
        if isinstance(template, dict):
            has_own = given.get("tools") and "tool_use" in template
            template = template.get("tool_use" if has_own else "default")
        try:
            return self._jinja.render(template, messages, given)
        except Exception as error:  # a template is a program, and can fail in any way
            raise StropError(f"the chat template refuses this: {first_line(error)}") from None


def _thinking_mark(prompt: str) -> str | None:
    end = prompt[-32:].rstrip()
    return next((mark for mark in (THINK, END_THINK) if end.endswith(mark)), None)


def _parts(message: Message) -> tuple[str, str]:
    """An answer's reasoning, from a field or from tags, and its text."""
    thought = next((message[name] for name in REASONING_FIELDS if name in message), "")
    content = message.get("content", "")
    if thought or END_THINK not in content:
        return thought, content
    thought, _, content = content.partition(END_THINK)
    return thought.strip().removeprefix(THINK).strip(), content.lstrip()


def _left_out(message: Message, answer: str) -> str | None:
    """Names a part of the message that the answer lacks. Templates may change white space."""
    if message.keys() == {"role", "content"} and message["content"].strip() in answer:
        return None
    thought, content = _parts(message)
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    if any(answer.count(name) < names.count(name) for name in names):
        return "tool call"
    shown = "".join(answer.split())
    parts = {"reasoning": thought, "text beside its tool calls" if names else "text": content}
    return next((what for what, text in parts.items() if "".join(text.split()) not in shown), None)
