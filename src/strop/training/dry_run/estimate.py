from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Estimate:
    """What a dry run finds."""

    rows: int  # of an epoch
    tokens: int  # over the whole run
    steps: int
    peak_bytes: int
    available_bytes: int  # what this run could have on the device
    seconds: float  # of steps and validations
    device: str
    dtype: str
    groups: list[dict[str, Any]]  # in RL, a record for each completion, as in completions.jsonl
    has_signal: bool | None  # whether those would give a gradient. None outside RL.
    notes: list[str]
