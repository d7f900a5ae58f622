from dataclasses import dataclass
from typing import Any

NO_SIGNAL = (
    "No sampled group has any signal: its completions get equal rewards, or none, so nothing would "
    "be learnt from them. Check the rewards, or try easier prompts or longer completions."
)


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
