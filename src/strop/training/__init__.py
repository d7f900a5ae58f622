"""One training loop, for every stage."""

from strop.training.dry_run.estimate import Estimate
from strop.training.job import run_training

__all__ = ["Estimate", "run_training"]
