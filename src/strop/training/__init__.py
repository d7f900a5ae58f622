"""One training loop, for every stage."""

from strop.training.job import run_training

__all__ = ["run_training"]
