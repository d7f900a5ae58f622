"""Validation and checkpoints."""

from pydantic import PositiveInt

from strop.options.base import Options
from strop.options.rewards import RewardSpecs


class ValidationOptions(Options):
    """Validation"""

    eval_steps: PositiveInt | None = None
    """Steps between validations. By default, a quarter of the run."""
    eval_metrics: RewardSpecs = []
    """Reward functions that score one greedy answer to each held-out row, in any stage."""
    metric_for_best_model: str | None = None
    """The held-out metric that decides which step is best. By default the reward in RL, and
    otherwise the loss."""
    greater_is_better: bool | None = None
    """By default true, unless that metric is a loss."""
    load_best_model_at_end: bool = False
    """Keep the best step's checkpoint, and make it the final model."""
    early_stopping_patience: PositiveInt | None = None
    """Stop after this many validations in a row that are not the best."""


class CheckpointOptions(Options):
    """Checkpoints"""

    save_steps: PositiveInt | None = None
    """Steps between checkpoints. By default there is one every ten minutes."""
    save_total_limit: PositiveInt | None = None
    """The most checkpoints to keep, beside the best. By default all with `save_steps`, and
    otherwise one."""
    resume: bool = False
    """Continue the run in `output_dir` from its last checkpoint."""
