"""What scores completions."""

from collections.abc import Callable
from typing import Annotated, Any

from strop.options.base import OneOrMany, Options
from strop.options.sampling import RL

RewardSpecs = Annotated[list[str | Callable[..., Any]], OneOrMany]


class RewardOptions(Options):
    """Rewards"""

    reward_funcs: Annotated[RewardSpecs, RL] = []
    """`accuracy` or `file.py:function`; in Python, also functions. Their values are added up."""
