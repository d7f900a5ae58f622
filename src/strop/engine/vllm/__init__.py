"""vLLM, for inference and for rollouts."""

from typing import Any

from strop.data.renderer import Renderer
from strop.engine.protocol import Engine
from strop.engine.staging import refuse_prefix
from strop.engine.vllm.arguments import place_vllm, start_vllm
from strop.engine.vllm.engine import VllmEngine, cannot_share, check_shareable
from strop.options import EngineOptions, TrainOptions
from strop.runs.source import Source

__all__ = ["VllmEngine", "colocated_engine", "place_vllm", "start_vllm", "vllm_engines"]


def vllm_engines(
    source: Source, renderer: Renderer, options: EngineOptions, adapters: list[Source]
) -> tuple[Engine, list[Engine]]:
    """The model's engine, and one for each adapter, all in one vLLM."""
    configs = [check_shareable(one.name, options) for one in adapters]
    if adapters and source.adapter:
        configs.append(check_shareable(source.adapter, options))
    for one in adapters:
        if one.base != source.base:
            raise cannot_share(one.name, f"its base, {one.base}")
    main = VllmEngine(source, renderer, options, placement := place_vllm(options), configs)
    with placement.starting():
        return main, [main.beside(one, Renderer(one, options)) for one in adapters]


def colocated_engine(
    source: Source,
    renderer: Renderer,
    options: TrainOptions,
    adapter_config: dict[str, Any] | None,
    devices: list[int],
) -> Engine:
    """On the base model. `adapter_config` is that of the updates to come, if they are adapters."""
    refuse_prefix(adapter_config, "What this run trains")
    base = Source(source.base, None, source.trust_remote_code)
    placement = place_vllm(options, devices)
    return VllmEngine(
        base, renderer, options, placement, [adapter_config] if adapter_config else []
    )
