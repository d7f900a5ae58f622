"""What scores completions."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    NonPositiveFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from strop.options.base import JsonObject, OneOrMany, Options
from strop.options.sampling import RL

RewardSpecs = Annotated[list[str | Callable[..., Any]], OneOrMany]


class RewardOptions(Options):
    """Rewards"""

    reward_funcs: Annotated[RewardSpecs, RL] = []
    """Built-in rewards (accuracy, exact_match, format, regex, json_schema, length, soft_overlong,
    repetition, code_tests) or `file.py:function`; in Python, also functions."""
    reward_weights: Annotated[list[float], OneOrMany, RL] = []
    """What each of `reward_funcs` is multiplied by before they are added up. By default 1."""
    reward_timeout: PositiveFloat = 60.0
    """The seconds that one call of a reward may take. Completions that it hangs on are left out."""
    reward_regex: str | None = None
    """The pattern that the reward `regex` looks for, unless a row has a column `regex`."""
    reward_json_schema: JsonObject | None = None
    """The schema for the reward `json_schema`, unless a row has a column `json_schema`."""
    reward_target_length: NonNegativeInt = 0
    """The tokens that the reward `length` aims at, unless a row has a column `target_length`."""
    soft_max_length: PositiveInt | None = None
    """The length at which `soft_overlong` reaches -1. By default `max_completion_length`."""
    soft_cache_length: PositiveInt | None = None
    """How many tokens before that it starts to fall. By default a fifth of them."""
    repetition_n_grams: PositiveInt = 3
    """The length of the runs of words that the reward `repetition` compares."""
    repetition_max_penalty: NonPositiveFloat = -1.0
    """What `repetition` multiplies the share of repeated runs by."""
    code_timeout: Annotated[float, Field(gt=0, le=86400)] = 10.0
    """The seconds that `code_tests` gives a program. One that takes longer fails."""
    code_memory_mb: PositiveInt = 1024
    """The memory that `code_tests` gives a program, in MiB of address space."""
    code_workers: PositiveInt | None = None
    """How many programs `code_tests` runs at once. By default one for each core."""

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        rewards, weights = len(self.reward_funcs), len(self.reward_weights)
        if weights not in (0, rewards):
            raise ValueError(f"there are {rewards} reward_funcs, but {weights} reward_weights")
        return self
