"""Rewards for the form of a completion."""

import json
import re
from functools import lru_cache
from typing import Any

from strop.data.conversation import Conversation
from strop.errors import StropError, first_line
from strop.options import TrainOptions
from strop.rl.episode import Episode
from strop.rl.rewards.built_in import BuiltIn, final_answer, last_block, last_text, setting
from strop.rl.rewards.worker import Worker

_TAGS = "<think>", "</think>", "<answer>", "</answer>"
_TAGGED = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)


class Format(BuiltIn):
    def __call__(self, row: Conversation, episode: Episode) -> float:
        text = last_text(episode).strip()
        return float(all(text.count(tag) == 1 for tag in _TAGS) and bool(_TAGGED.fullmatch(text)))


class Regex(BuiltIn):
    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        self._matches = Worker("strop.rl.rewards.matching:has_match", options.reward_timeout)

    def expected(self, row: Conversation) -> str:
        pattern = setting(row, "regex", self.options.reward_regex)
        if not isinstance(pattern, str):
            raise StropError("regex needs a pattern, as the column 'regex' or as reward_regex.")
        try:
            re.compile(pattern)
        except re.error as error:
            raise StropError(f"{pattern!r:.60} is no regular expression: {error}.") from None
        return pattern

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return float(self._matches(self.expected(row), last_text(episode)))


class JsonSchema(BuiltIn):
    def __init__(self, options: TrainOptions) -> None:
        super().__init__(options)
        self._fits = Worker("strop.rl.rewards.matching:fits_schema", options.reward_timeout)

    def expected(self, row: Conversation) -> Any:
        schema = setting(row, "json_schema", self.options.reward_json_schema)
        if schema is None:
            raise StropError(
                "json_schema needs a schema, as the column 'json_schema' or as reward_json_schema."
            )
        return _checked(schema if isinstance(schema, str) else json.dumps(schema, default=str))

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return float(self._fits(self.expected(row), last_block(final_answer(episode), "json")))


@lru_cache(maxsize=1024)
def _checked(text: str) -> Any:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    try:
        if not isinstance(schema := json.loads(text), dict):
            raise ValueError("it should be an object")
        validator_for(schema).check_schema(schema)
    except (ValueError, SchemaError) as error:
        raise StropError(f"{text:.60} is no JSON schema: {first_line(error)}.") from None
    return schema
