"""Every option, declared once. Nothing here imports torch or has side effects."""

from strop.options.data import DataOptions
from strop.options.parsing import parse_options
from strop.options.sampling import SamplingOptions
from strop.options.schema import EngineOptions, TrainOptions

__all__ = [
    "DataOptions",
    "EngineOptions",
    "SamplingOptions",
    "TrainOptions",
    "parse_options",
]
