"""Generating text: one protocol, and the engines behind it."""

from strop.data.renderer import Renderer
from strop.engine.builtin import BuiltinEngine
from strop.engine.protocol import Delta, Engine
from strop.engine.sequence import Completion, Request
from strop.engine.transformers import TransformersEngine
from strop.errors import StropError
from strop.model import Model, load_model
from strop.options import EngineOptions
from strop.runs.source import locate

__all__ = ["BuiltinEngine", "Completion", "Delta", "Engine", "Request", "engine_for", "load_engine"]


def load_engine(options: EngineOptions) -> Engine:
    source = locate(options)
    return engine_for(load_model(source, Renderer(source, options), options), options)


def engine_for(model: Model, options: EngineOptions) -> Engine:
    """An engine that samples from this very model, so it follows every update."""
    if model.decoder.uses_attend and options.infer_backend != "transformers":
        return BuiltinEngine(model, options)
    if options.infer_backend == "builtin":
        raise StropError("The built-in engine can't run this model. Use infer_backend auto.")
    return TransformersEngine(model, options)
