"""A Transformers model, made to run Streams and decoding steps."""

from strop.model.loading import load_model
from strop.model.model import Model
from strop.model.readout import Readout
from strop.model.scores import Scoring

__all__ = ["Model", "Readout", "Scoring", "load_model"]
