"""Generating text: one protocol, and the engines behind it."""

from contextlib import suppress

from strop.data.renderer import Renderer
from strop.engine.builtin import BuiltinEngine
from strop.engine.lmdeploy import LmdeployEngine
from strop.engine.local import LocalEngine
from strop.engine.outside import Placement
from strop.engine.protocol import Delta, Engine
from strop.engine.sequence import Completion, Request
from strop.engine.sglang import SglangEngine
from strop.engine.transformers import TransformersEngine
from strop.engine.vllm import vllm_engines
from strop.errors import StropError
from strop.model import Model, load_model
from strop.model.sharing import share_layouts
from strop.options import EngineOptions
from strop.runs.source import Source, find_file, locate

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
    sources = [_adapter_source(path, source, options) for path in adapters.values()]
    if options.is_outside:
        main_engine, beside = _outside_engines(options, source, sources)
        return main_engine, dict(zip(adapters, beside, strict=True))
    main = load_model(source, Renderer(source, options), options)
    models = [load_model(one, Renderer(one, options), options, lender=main) for one in sources]
    draft = _load_draft(main, options)
    first, *others = (_engine(model, options, draft, 1 + len(models)) for model in (main, *models))
    for engine in others:
        share_layouts(engine.model, first.model)
    return first, dict(zip(adapters, others, strict=True))


def engine_for(model: Model, options: EngineOptions) -> Engine:
    """An engine that samples from this very model, so it follows every update."""
    return _engine(model, options, _load_draft(model, options), sharers=1)


def _outside_engines(
    options: EngineOptions, source: Source, adapters: list[Source]
) -> tuple[Engine, list[Engine]]:
    renderer = Renderer(source, options)
    if options.infer_backend == "vllm":
        return vllm_engines(source, renderer, options, adapters)
    if adapters:
        raise StropError("Named adapters need the built-in engine, or infer_backend vllm.")
    kind = SglangEngine if options.infer_backend == "sglang" else LmdeployEngine
    return kind(source, renderer, options, Placement(options)), []


def _adapter_source(path: str, main: Source, options: EngineOptions) -> Source:
    """On the base that it was tuned on or, if that has gone, on the main model's."""
    on_main = locate(options.model_copy(update={"model": main.base, "adapter": path}))
    with suppress(StropError):
        own = locate(options.model_copy(update={"model": path, "adapter": None}))
        if find_file(own.base, "config.json"):
            return own
    return on_main


def _engine(model: Model, options: EngineOptions, draft: Model | None, sharers: int) -> LocalEngine:
    model = model.in_int8() if options.int8_weights else model
    if options.infer_backend == "transformers" or not model.decoder.uses_attend:
        if options.infer_backend == "builtin":
            raise StropError("The built-in engine can't run this model. Use infer_backend auto.")
        if options.speculative_model or options.int8_weights:
            raise StropError("speculative_model and int8_weights need the built-in engine.")
        return TransformersEngine(model, options)
    return BuiltinEngine(model, options, draft, sharers)


def _load_draft(model: Model, options: EngineOptions) -> Model | None:
    if options.speculative_model in (None, "ngram"):
        return None
    shared = {name: getattr(options, name) for name in ("dtype", "device", "trust_remote_code")}
    own = EngineOptions(model=options.speculative_model, **shared)
    renderer = Renderer(source := locate(own), own)
    tokens = model.renderer.tokenizer.get_vocab()
    if any(
        tokens.get(token, index) != index for token, index in renderer.tokenizer.get_vocab().items()
    ):
        raise StropError(
            f"The speculative_model {source.name} has another tokenizer than the model."
        )
    draft = load_model(source, renderer, own)
    if not draft.decoder.uses_attend or draft.prefix:
        raise StropError(f"The built-in engine can't draft with {source.name}.")
    return draft.in_int8() if options.int8_weights and draft.decoder.name == "fused" else draft
