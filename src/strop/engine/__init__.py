"""Generating text: one protocol, and the engines behind it."""

from strop.data.renderer import Renderer
from strop.engine.builtin import BuiltinEngine
from strop.engine.protocol import Delta, Engine
from strop.engine.sequence import Completion, Request
from strop.engine.transformers import TransformersEngine
from strop.errors import StropError
from strop.model import Model, load_model
from strop.model.sharing import share_layouts
from strop.options import EngineOptions
from strop.runs.source import locate

__all__ = [
    "BuiltinEngine",
    "Completion",
    "Delta",
    "Engine",
    "Request",
    "engine_for",
    "load_engine",
    "load_engines",
]


def load_engine(options: EngineOptions) -> Engine:
    return load_engines(options, {})[0]


def load_engines(
    options: EngineOptions, adapters: dict[str, str]
) -> tuple[Engine, dict[str, Engine]]:
    """The model's engine, and one for each named adapter, on one copy of the base weights."""
    source = locate(options)
    sources = [
        locate(options.model_copy(update={"model": source.base, "adapter": path}))
        for path in adapters.values()
    ]
    main = load_model(source, Renderer(source, options), options)
    models = [load_model(one, Renderer(one, options), options, lender=main) for one in sources]
    first, *others = (engine_for(model, options, 1 + len(models)) for model in (main, *models))
    for engine in others:
        share_layouts(engine.model, first.model)
    return first, dict(zip(adapters, others, strict=True))


def engine_for(model: Model, options: EngineOptions, sharers: int = 1) -> Engine:
    """An engine that samples from this very model, so it follows every update."""
    if model.decoder.uses_attend and options.infer_backend != "transformers":
        return BuiltinEngine(model, options, sharers)
    if options.infer_backend == "builtin":
        raise StropError("The built-in engine can't run this model. Use infer_backend auto.")
    return TransformersEngine(model, options)
