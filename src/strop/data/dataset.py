"""Conversations, encoded for a stage. No row is dropped in silence."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from strop.console import say
from strop.data.conversation import Conversation
from strop.data.sample import Sample, make_sample
from strop.errors import StropError, located
from strop.options import DataOptions

if TYPE_CHECKING:
    from strop.data.renderer import Renderer


@dataclass(frozen=True)
class Example:
    conversation: Conversation
    samples: list[Sample]  # in RL, the prompt alone

    @property
    def length(self) -> int:
        return max(len(sample.token_ids) for sample in self.samples)


@dataclass
class Dataset:
    examples: list[Example] = field(default_factory=list)
    dropped: list[dict[str, Any]] = field(default_factory=list)


def encode(conversations: list[Conversation], renderer: Renderer, options: DataOptions) -> Dataset:
    prompts_only = options.stage == "grpo"
    room = renderer.context_length - prompts_only  # a prompt must leave room for a token
    limit = min(options.max_length or room, room)
    dataset = Dataset()
    for conversation in conversations:
        with located(conversation.place):
            if prompts_only:
                samples = [
                    make_sample(conversation.row, renderer.prompt_ids(conversation.prompt), [])
                ]
            else:
                samples = renderer.samples(conversation)
        example = Example(conversation, samples)
        if example.length <= limit:
            dataset.examples.append(example)
        else:
            place = {"row": conversation.row, "place": conversation.place}
            dataset.dropped.append(place | {"tokens": example.length, "limit": limit})
    _report_dropped(dataset, limit)
    return dataset


def _report_dropped(dataset: Dataset, limit: int) -> None:
    if not dataset.dropped:
        return
    if not dataset.examples:
        shortest = min(row["tokens"] for row in dataset.dropped)
        raise StropError(
            f"No rows are left: max_length, or the model, allows {limit} tokens, "
            f"and the shortest row has {shortest}."
        )
    count, places = len(dataset.dropped), "; ".join(row["place"] for row in dataset.dropped[:5])
    total, more = count + len(dataset.examples), "; ..." if count > 5 else ""
    say(f"Dropped {count} of {total} rows for having over {limit} tokens: {places}{more}")
