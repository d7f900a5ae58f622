"""Which engine a run samples from."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial

from strop.console import say
from strop.engine import Engine, engine_for
from strop.engine.local import LocalEngine
from strop.errors import StropError
from strop.model import Model, load_model
from strop.options import TrainOptions
from strop.ranks import Ranks
from strop.rl.environments import World
from strop.rl.sampler import Sampler
from strop.runs.source import Source


@contextmanager
def sampling(
    model: Model, options: TrainOptions, world: World, source: Source
) -> Iterator[Sampler]:
    is_apart = samples_elsewhere(options) or model.shards
    sampler = Sampler(model, options, world, _span(options, model.ranks), not is_apart)
    with closing(sampler):
        sampler.open(partial(_engine, model, options, source))
        yield sampler


def samples_elsewhere(options: TrainOptions) -> bool:
    return _uses_server(options) or _uses_vllm(options)


def with_own_engine(options: TrainOptions) -> TrainOptions:
    """The same run, with rollouts from the trainer's own weights."""
    own = {"infer_backend": "auto", "vllm_mode": "colocate", "async_generate": False}
    return options.model_copy(update=own | {"sleep_level": 1, "kv_cache_tokens": None})


def check_room(sampler: Sampler, longest_prompt: int) -> None:
    """Rows were fitted to the model's context, and an engine apart may have a shorter one."""
    if not (engine := sampler.engine) or isinstance(engine, LocalEngine):
        return
    context, wanted = engine.renderer.context_length, sampler.options.max_completion_length
    if longest_prompt >= context or min(longest_prompt + wanted, context) > engine.longest:
        raise StropError(
            f"Prompts have up to {longest_prompt:,} tokens and completions {wanted:,}, but the "
            f"engine takes {engine.longest:,} in all. Give it more room, or lower max_length."
        )
    if context < min(longest_prompt + wanted, sampler.model.renderer.context_length):
        say(
            f"The engine's context of {context:,} tokens ends completions early after prompts of "
            f"more than {max(context - wanted, 0):,}."
        )


def _span(options: TrainOptions, ranks: Ranks) -> int:
    """How many ranks share an engine."""
    if _uses_server(options):
        return ranks.size
    if not _uses_vllm(options) or ranks.size == 1:
        return 1
    span = options.vllm_tensor_parallel_size
    if any(count % span for count in ranks.gather(ranks.local_size)):
        raise StropError(f"vllm_tensor_parallel_size {span} must divide each machine's ranks.")
    return span


def _uses_vllm(options: TrainOptions) -> bool:
    return options.samples_answers and options.infer_backend == "vllm"


def _uses_server(options: TrainOptions) -> bool:
    return options.samples_answers and options.vllm_mode == "server"


def _engine(model: Model, options: TrainOptions, source: Source) -> Engine:
    if _uses_server(options):
        from strop.engine.remote import connect

        return connect(source, model.renderer, options)
    if _uses_vllm(options):
        from strop.engine.vllm import colocated_engine

        first, count = model.device.index or 0, options.vllm_tensor_parallel_size
        devices = list(range(first, first + count)) if model.device.type == "cuda" else []
        return colocated_engine(source, model.renderer, options, model.adapter_config(), devices)
    if not model.shards:
        return engine_for(model, options)
    frozen = options.for_engine()
    renderer = copy(model.renderer)
    renderer.context_length += model.context_taken  # the prefix takes it again when it arrives
    gathered = load_model(replace(source, adapter=None), renderer, frozen)
    return engine_for(gathered, frozen)
