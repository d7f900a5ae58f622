"""Which engine a run samples from."""

from copy import copy
from dataclasses import replace
from functools import partial

from strop.engine import Engine, engine_for
from strop.errors import StropError
from strop.model import Model, load_model
from strop.options import EngineOptions, TrainOptions
from strop.rl.environments import World
from strop.rl.sampler import Sampler
from strop.runs.source import Source


def open_sampler(sampler: Sampler, source: Source) -> None:
    sampler.open(partial(_engine, sampler.model, sampler.options, source))


def new_sampler(model: Model, options: TrainOptions, world: World) -> Sampler:
    size, span = model.ranks.size, 1
    if _uses_server(options):
        span = size
    elif options.infer_backend == "vllm" and size > 1:
        span = getattr(options, "vllm_tensor_parallel_size", 1)
        if any(count % span for count in model.ranks.gather(model.ranks.local_size)):
            raise StropError(f"vllm_tensor_parallel_size {span} must divide each machine's ranks.")
    is_apart = _uses_server(options) or options.infer_backend == "vllm" or model.shards
    return Sampler(model, options, world, span, shares_weights=not is_apart)


def _uses_server(options: TrainOptions) -> bool:
    return options.samples_answers and options.vllm_mode == "server"


def _engine(model: Model, options: TrainOptions, source: Source) -> Engine:
    if _uses_server(options):
        from strop.engine.remote import connect

        return connect(source, model.renderer, options)
    if options.infer_backend == "vllm":
        from strop.engine.vllm import colocated_engine

        first, count = model.device.index or 0, getattr(options, "vllm_tensor_parallel_size", 1)
        devices = list(range(first, first + count)) if model.device.type == "cuda" else []
        return colocated_engine(source, model.renderer, options, model.adapter_config(), devices)
    if not model.shards:
        return engine_for(model, options)
    frozen = EngineOptions(**{name: getattr(options, name) for name in EngineOptions.model_fields})
    gathered = load_model(replace(source, adapter=None), copy(model.renderer), frozen)
    return engine_for(gathered, frozen)
