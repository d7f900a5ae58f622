"""Recognises a row's layout from its columns, and turns it into a Conversation."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from strop.console import say
from strop.data.rows import Row, read_rows
from strop.errors import StropError, located, suggestion

Message = dict[str, str]

ROLES = ("system", "developer", "user", "assistant", "tool")
PROMPT_COLUMNS = ("messages", "prompt", "question")
ANSWER_COLUMNS = ("completion", "answer")
# Training on a row without these would teach something else than the row says.
UNSUPPORTED_COLUMNS = ("tools", "history", "image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Conversation:
    row: int  # counted from 0 over all files
    place: str
    messages: list[Message]
    first_trained: int  # assistant turns before this one are context only
    cells: dict[str, Any]  # the row as it was written
    other_columns: tuple[str, ...]  # those that are in no message

    @property
    def prompt(self) -> list[Message]:
        """What RL samples from: everything before the row's answer."""
        if "messages" not in self.cells:
            return self.messages[: self.first_trained]
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    @property
    def written_prompt(self) -> str | list[Message]:
        """The prompt as rewards see it: text if the row gave text."""
        written = next(self.cells[name] for name in PROMPT_COLUMNS if name in self.cells)
        return written if isinstance(written, str) else self.prompt

    @property
    def solution(self) -> Any:
        """The row's own `solution`, or else its answer. None if it has neither."""
        for name in ("solution", "answer"):
            if self.cells.get(name) is not None:
                return self.cells[name]
        answer = self.messages[len(self.prompt) :]
        return answer[-1]["content"] if answer else None


def read_conversations(sources: Sequence[str | dict[str, Any]], stage: str) -> list[Conversation]:
    conversations = []
    for index, row in enumerate(read_rows(sources)):
        with located(row.place):
            conversations.append(_conversation(index, row, needs_answer=stage == "sft"))
    others = dict.fromkeys(name for row in conversations for name in row.other_columns)
    if others and stage == "sft":
        say(f"These columns are not trained on: {', '.join(others)}")
    return conversations


def check_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise StropError("expected a list of messages, each with a role and content.")
    return [_message(message, number) for number, message in enumerate(messages, start=1)]


def _conversation(index: int, row: Row, needs_answer: bool) -> Conversation:
    known = (*PROMPT_COLUMNS, *ANSWER_COLUMNS)
    # Tables saved as JSON give every row the other rows' columns, as nulls.
    cells = {
        name: cell for name, cell in row.cells.items() if cell is not None or name not in known
    }
    for name in UNSUPPORTED_COLUMNS:
        if cells.get(name):
            raise StropError(f"the column '{name}' is not supported.")
    column = next((name for name in PROMPT_COLUMNS if name in cells), None)
    if column is None:
        if blank := [name for name in PROMPT_COLUMNS if name in row.cells]:
            raise StropError(f"'{blank[0]}' is null.")
        found = ", ".join(map(repr, cells)) or "no columns"
        raise StropError(
            f"expected the column 'messages', 'prompt' or 'question', but found {found}."
        )
    messages = (
        check_messages(cells[column]) if column == "messages" else _turns(cells, column, "user")
    )
    if cells.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _text(cells["system"], "'system'")}, *messages]
    first_trained = 0 if column == "messages" else len(messages)
    answer = next((name for name in ANSWER_COLUMNS if name in cells), None)
    is_answered = column == "messages" and messages[-1]["role"] == "assistant"
    used = {column, "system"}
    # In RL, `answer` is for rewards only, and may be any value.
    if answer and not is_answered and (needs_answer or answer == "completion"):
        messages = messages + _turns(cells, answer, "assistant")
        used.add(answer)
    unused = tuple(name for name in cells if name not in used)
    conversation = Conversation(index, row.place, messages, first_trained, cells, unused)
    if needs_answer:
        _check_answers(conversation)
    elif not conversation.prompt or conversation.prompt[-1]["role"] == "assistant":
        raise StropError("the prompt should end with a turn for the assistant to reply to.")
    return conversation


def _check_answers(conversation: Conversation) -> None:
    trained = conversation.messages[conversation.first_trained :]
    answers = [message["content"] for message in trained if message["role"] == "assistant"]
    if not answers:
        raise StropError("nothing to train on: add an assistant message, 'completion' or 'answer'.")
    if not all(answer.strip() for answer in answers):
        raise StropError("an answer is empty.")
    if conversation.messages[0]["role"] == "assistant" and conversation.first_trained == 0:
        raise StropError("the first message is the assistant's, so it has no prompt.")


def _turns(cells: dict[str, Any], column: str, role: str) -> list[Message]:
    if isinstance(cells[column], list):
        return check_messages(cells[column])
    content = _text(cells[column], f"'{column}'")
    if not content.strip():
        raise StropError(f"'{column}' is empty.")
    return [{"role": role, "content": content}]


def _message(message: Any, number: int) -> Message:
    if not isinstance(message, dict) or "role" not in message:
        raise StropError(f"message {number} should be an object with a role and content.")
    role = message["role"]
    if role not in ROLES:
        raise StropError(
            f"message {number} has the unknown role {role!r}.{suggestion(str(role), ROLES)}"
        )
    for field, value in message.items():
        if field not in ("role", "content", "name") and value not in (None, "", []):
            raise StropError(f"message {number} has the field '{field}', which is not supported.")
    checked = {
        "role": role,
        "content": _text(message.get("content"), f"message {number}'s content"),
    }
    return checked | ({"name": str(message["name"])} if message.get("name") else {})


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str | Real) or isinstance(value, bool) or value != value:
        raise StropError(f"{what} should be text, not {value!r:.60}.")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise StropError(f"{what} holds half of a character (a lone surrogate).") from None
    return str(value)
