"""What a row says, whatever layout it was written in."""

from dataclasses import dataclass, field
from typing import Any

# role, content, and perhaps reasoning_content, tool_calls, tool_call_id, name and loss
Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    answer_start: int = 0  # where the row's final answer starts, or would
    trains_history: bool = False  # whether the answers before that are examples too
    rejected: list[Message] | None = None  # a worse answer, in place of the final one
    desirable: bool | None = None  # a verdict on the final answer
    target: Any = None  # a pair's margin, or the name of a class
    text: str | None = None  # a document, instead of messages
    is_raw: bool = False  # the messages are joined without the chat template
    tools: list[Tool] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)

    prompt_is_text: bool = False
    solution: Any = None  # what rewards compare completions with
    cells: dict[str, Any] = field(default_factory=dict)  # the row as it was written
    unused: list[str] = field(default_factory=list)  # its columns and fields that no message holds
    row: int = 0  # counted from 0 over all datasets
    place: str = ""

    @property
    def prompt(self) -> list[Message]:
        return self.messages[: self.answer_start]

    @property
    def written_prompt(self) -> str | list[Message]:
        """The prompt as rewards see it: text if the row gave text."""
        return self.prompt[-1]["content"] if self.prompt_is_text else self.prompt
