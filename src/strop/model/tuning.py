"""Gives a loaded model its adapter, and makes the weights that a run trains trainable."""

from collections.abc import Set
from typing import Any, NamedTuple

from strop.console import say
from strop.data.dataset import AddedTokens
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.model.adapters import (
    build_adapter,
    load_adapter,
    lora_config,
    read_adapter_config,
    trained_tokens,
    widen_adapter,
)
from strop.model.freezing import unfreeze_chosen
from strop.model.stacking import stack_adapter
from strop.model.vocabulary import embedding_layers, prepare_unlearnt, starting_rows
from strop.options import EngineOptions, TrainOptions
from strop.runs.source import Source


class Tuning(NamedTuple):
    adapter: Any | None = None  # the PEFT model, for LoRA
    tokens: list[int] = []  # noqa: RUF012  (those that the model has yet to learn)
    prefix_length: int = 0
    inherited: dict[str, Any] = {}  # noqa: RUF012  (options that the saved adapter decides)


def set_up_tuning(
    network: Any, source: Source, renderer: Renderer, options: EngineOptions, added: AddedTokens
) -> Tuning:
    config: Any = read_adapter_config(network, source.adapter) if source.adapter else None
    saved_prefix = getattr(config, "num_virtual_tokens", 0)
    if not isinstance(options, TrainOptions):
        if saved_prefix or not config:
            return Tuning(prefix_length=saved_prefix)
        return Tuning(load_adapter(network, source.name, config, trainable=False))
    if config and bool(saved_prefix) != (options.tuner_type == "prefix"):
        kind, tuner = ("a prefix", "prefix") if saved_prefix else ("a LoRA adapter", "lora")
        raise StropError(f"{source.name} is {kind}. Train it further with tuner_type {tuner}.")
    tokens, new = _tokens_to_teach(network, renderer, options, added, config), set(renderer.new_ids)
    if options.tuner_type == "prefix":
        length = saved_prefix or options.num_virtual_tokens
        return Tuning(prefix_length=length, inherited={"num_virtual_tokens": length})
    if options.tuner_type != "lora":
        _train_own_weights(network, source, config, options, tokens, new)
        return Tuning(tokens=tokens)
    if not config:
        adapter = build_adapter(network, made := lora_config(network, options), tokens, new)
        return Tuning(adapter, tokens, inherited={"lora_alpha": made.lora_alpha})
    if options.create_new_adapter:
        return Tuning(stack_adapter(network, source.name, config, options, tokens, new), tokens)
    if options.lora_target != ["all"] or options.additional_target:
        say("The adapter keeps its own targets. To choose others, set create_new_adapter.")
    inherited = {name: getattr(config, name) for name in ("lora_alpha", "use_rslora", "use_dora")}
    if tokens:
        adapter = widen_adapter(network, source.name, config, tokens, new)
    else:
        adapter = load_adapter(network, source.name, config, trainable=True)
    return Tuning(adapter, tokens, inherited={"lora_rank": config.r} | inherited)


def _tokens_to_teach(
    network: Any, renderer: Renderer, options: TrainOptions, added: AddedTokens, config: Any
) -> list[int]:
    teaches = options.stage in ("pt", "sft") and not options.classifies
    tokens = prepare_unlearnt(network, renderer, added.read, added.written if teaches else set())
    if config and (config.modules_to_save or trained_tokens(config)) and not renderer.new_ids:
        return []  # it has its own embeddings
    if names := " ".join(renderer.tokenizer.convert_ids_to_tokens(tokens)):
        if not teaches:
            raise StropError(f"The model has no embeddings for {names}. Teach it with stage sft.")
        if options.tuner_type == "prefix":
            raise StropError(f"A prefix can't teach the model {names:.300}. Use tuner_type lora.")
        say(f"The model has not learnt these tokens, so their embeddings are trained: {names:.300}")
    return tokens


def _train_own_weights(
    network: Any,
    source: Source,
    config: Any,
    options: TrainOptions,
    tokens: list[int],
    new: Set[int],
) -> None:
    for layer in embedding_layers(network) if tokens else ():
        layer.weight[tokens] = starting_rows(layer.weight, tokens, new)
    if config:
        load_adapter(network, source.name, config, trainable=False).merge_and_unload()
    network.requires_grad_(options.tuner_type == "full")
    if options.tuner_type == "freeze":
        unfreeze_chosen(network, options)
        for layer in embedding_layers(network) if tokens else ():
            layer.requires_grad_(True)
