"""Grammars, in llguidance's Lark, that force a tool call or JSON and leave reasoning free."""

import json
import re
from typing import Any

from strop.data.conversation import Tool
from strop.engine.grammar import json_rule
from strop.server.answers import Calling
from strop.server.dialect import Dialect


class AnswerGrammar:
    def __init__(self, dialect: Dialect, prompt_ids: list[int]) -> None:
        self._dialect, self._prompt_ids = dialect, prompt_ids
        self._rules = [r"GAP: /[ \n]{1,2}/"]

    def lark(self, schema: dict[str, Any] | None, calling: Calling | None, forced: bool) -> str:
        """Calls, and unless those are `forced` JSON that fits `schema`, or else any text."""
        choices = []
        if calling and (forced or schema is not None):
            choices.append(self._calls(calling, self._tag(calling.tags.opening)))
        elif calling and (opening := calling.tags.opening):
            choices += [self._calls(calling, self._through(opening)), self._text_without(opening)]
        elif calling:
            choices += [self._calls(calling, ""), r"/\s*[^{\s](?s:.*)/"]
        if schema is not None and not forced:
            choices.append(json_rule(schema))
        answer = self._rule("rule", " | ".join(choices))
        return "\n".join([f"start: {self._reasoning()} {answer}", *self._rules])

    def _reasoning(self) -> str:
        opening, closing = self._dialect.thought
        if self._dialect.thought_is_open(self._prompt_ids):
            return f"{self._through(closing)} GAP?"
        if self._dialect.may_open_thought(self._prompt_ids):
            return f"({self._tag(opening)} {self._through(closing)} GAP?)?"
        return ""

    def _calls(self, calling: Calling, start: str) -> str:
        """Always as JSON, which is read inside every kind of tags."""
        opening, closing = map(self._tag, calling.tags[:2])
        function = self._rule("rule", " | ".join(map(self._function, calling.tools)))
        if not opening:
            return function
        rest = f"GAP? {function}" + (f" GAP? {closing}" if closing else "")
        return f"{start} {rest}" + (f" (GAP? {opening} {rest})*" if calling.parallel else "")

    def _function(self, tool: Tool) -> str:
        function = tool["function"]
        start = f'{{"name": {_literal(function["name"])}, "{self._dialect.arguments_key}": '
        schema = function.get("parameters") or {"additionalProperties": False}
        return f'{_literal(start)} {json_rule(schema | {"type": "object"})} "}}"'

    def _through(self, tag: str) -> str:
        """Any text, up to and with the tag."""
        if tag in self._dialect.token_of:
            return f"{self._text_without(tag)}? {self._tag(tag)}"
        return self._rule("rule", f"/(?s:.*)/ {_literal(tag)}", "[lazy]")

    def _text_without(self, tag: str) -> str:
        escaped = re.sub(r"([|/\[\]])", r"\\\1", tag)
        return self._rule("TEXT", f"/(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/")

    def _tag(self, tag: str) -> str:
        """An added token has to be named by its id."""
        for text, token in self._dialect.token_of.items():
            if tag.startswith(text):
                return f"<[{token}]> {self._tag(tag[len(text) :])}"
        return _literal(tag) if tag else ""

    def _rule(self, kind: str, body: str, marks: str = "") -> str:
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}{marks}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
