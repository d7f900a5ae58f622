from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from strop.data.conversation import Message
from strop.errors import StropError

if TYPE_CHECKING:
    from strop.engine import Completion


@dataclass
class Episode:
    """All that followed one prompt: a completion, or turns of the model and of its environment."""

    text: str = ""  # the model's last turn
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str = "stop"  # or `length`, if the model was cut off
    messages: list[Message] | None = None  # all turns, if there is an environment
    reward: float | None = None  # the environment's
    # Where the model's turns are in `token_ids`, and how their tokens were drawn.
    spans: list[tuple[int, int]] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    weight_version: int = 0

    def add_turn(self, completion: Completion) -> None:
        """`token_ids` already ends with it."""
        if completion.error:
            raise StropError(completion.error)
        self.text, self.finish_reason = completion.text, completion.finish_reason
        self.spans.append((len(self.token_ids) - len(completion.token_ids), len(self.token_ids)))
        self.logprobs += completion.logprobs
        self.kept += completion.kept
        self.weight_version = completion.weight_version

    def add_messages(self, messages: list[Message]) -> None:
        self.messages = [*(self.messages or []), *messages]
