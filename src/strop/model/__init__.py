"""A Transformers model, made to run Streams and decoding steps."""

from strop.model.loading import load_model
from strop.model.model import Model

__all__ = ["Model", "load_model"]
