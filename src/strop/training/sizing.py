"""Fills in the options that were left to Strop. The run's config then records the choices."""

import math
from typing import Any

import torch

from strop.data.dataset import Batches, Dataset
from strop.engine import BuiltinEngine
from strop.errors import StropError
from strop.kernels.layouts import PAGE
from strop.model import Model
from strop.model.hardware import choose_device, free_memory
from strop.model.loading import outline_of
from strop.options import EngineOptions, TrainOptions
from strop.ranks import Ranks
from strop.rl.sampler import Sampler
from strop.runs.source import Source, loading

WEIGHT_SHARE = (
    0.6  # of a device. Above it, the weights and what training keeps of them are sharded.
)
ACTIVATION_SHARE = 0.6  # of the memory that weights, gradients and the optimizer leave free
FEWEST_TOKENS = 1024  # in a micro-batch whose size is left to Strop


def fit_to_data(options: TrainOptions, batches: Batches) -> TrainOptions:
    count = batches.per_epoch * options.num_train_epochs
    repeats = options.num_iterations if options.samples_answers else 1
    steps = options.max_steps or math.ceil(round(count, 6)) * repeats
    defaults = {
        "max_steps": steps,
        "eval_steps": math.ceil(steps / 4),
        **options.stage_defaults(),
    }
    return _with_defaults(options, defaults)


def fit_to_ranks(options: TrainOptions, source: Source, ranks: Ranks) -> TrainOptions:
    if ranks.size == 1:
        return options
    if (device := choose_device(options.device)).type == "mps":  # it has no collectives
        device, options = torch.device("cpu"), options.model_copy(update={"device": "cpu"})
    if options.quantization_bit:
        if options.fsdp:
            raise StropError("Quantized weights can't be sharded. Set fsdp to false.")
        return options
    if options.fsdp is not None:
        return options
    with loading(source.name):
        count = outline_of(source.config(), source.trust_remote_code).num_parameters()
    each = 4 if options.dtype == "float32" else 2
    if options.tuner_type == "full":  # a master, its gradient, two moments and any reference
        each += 16 + each * bool(options.beta)
    free = free_memory(device) / (ranks.local_size if device.type == "cpu" else 1)
    return _with_defaults(options, {"fsdp": any(ranks.gather(count * each > WEIGHT_SHARE * free))})


def fit_to_model(options: TrainOptions, model: Model, data: Dataset) -> TrainOptions:
    longest = data.longest + (options.max_completion_length if options.samples_answers else 0)
    reserved, free = optimizer_bytes(model), free_memory(model.device)
    if model.device.type == "cpu":  # it keeps two layouts of every weight
        reserved += 0 if model.shards else 2 * model.network.num_parameters() * model.dtype.itemsize
        free //= model.ranks.local_size
    available = min(model.ranks.gather(free - reserved)) * ACTIVATION_SHARE
    longest *= 2 if options.stage in ("rm", "dpo", "kto") else 1  # a pair stays together

    def room(checkpoints: bool) -> float:
        """For a micro-batch, beside a trunk or a sample that can't be split."""
        return available / activation_bytes_per_token(model, checkpoints) - longest

    budget, checkpoints = options.micro_batch_tokens, options.gradient_checkpointing
    if checkpoints is None:  # smaller micro-batches cost less than computing twice
        checkpoints = room(False) < (budget or FEWEST_TOKENS)
    if budget is None:
        budget = micro_batch_tokens(model.device)
        while budget > max(room(checkpoints), FEWEST_TOKENS):
            budget //= 2
    defaults = {"micro_batch_tokens": budget, "gradient_checkpointing": checkpoints}
    facts = {"dtype": str(model.dtype).removeprefix("torch."), **_adapter_facts(options, model)}
    return _with_defaults(options, defaults).model_copy(update=facts)


def fit_to_engine(options: TrainOptions, sampler: Sampler) -> TrainOptions:
    """The cache gets one size for good: another would batch a resumed run's sequences otherwise."""
    if not isinstance(engine := sampler.engine, BuiltinEngine):
        return options
    each = 8 * (not options.offload_optimizer) + 4 * bool(options.beta)  # moments, a reference
    to_come = each * sum(master.numel() for master in sampler.model.weights.masters.values())
    if engine.model is not sampler.model:  # its weights are asleep
        to_come += sum(parameter.nbytes for parameter in engine.model.network.parameters())
    sizes = sampler.ranks.gather(engine.cache_use()[1] * PAGE or engine.cache_tokens(to_come))
    engine.options = _with_defaults(engine.options, {"kv_cache_tokens": min(sizes)})
    return _with_defaults(options, {"kv_cache_tokens": min(sizes)})


def _with_defaults[Some: EngineOptions](options: Some, defaults: dict[str, Any]) -> Some:
    unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    return options.model_copy(update=unset)


def micro_batch_tokens(device: torch.device) -> int:
    """The fewest that keep the device busy. More would only take memory."""
    on_cpu = min(max(256 * torch.get_num_threads(), FEWEST_TOKENS), 4096)
    return {"cpu": on_cpu, "mps": 2048, "cuda": 8192}[device.type]


def optimizer_bytes(model: Model) -> int:
    """A gradient and two moments per trainable weight."""
    return 12 * sum(master.numel() for master in model.weights.masters.values())


def activation_bytes_per_token(model: Model, checkpoints: bool = False) -> float:
    config = model.network.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    per_layer = 7 * config.hidden_size + 2 * inner
    unfused = 1 if model.decoder.name == "fused" else 4  # separate ops each keep their inputs
    layers, whole = config.num_hidden_layers, per_layer * unfused
    # A fused layer has two inputs, and the one being recomputed also has gradients.
    kept = 2 * (layers * config.hidden_size + whole) if checkpoints else layers * whole
    return kept * model.dtype.itemsize


def _adapter_facts(options: TrainOptions, model: Model) -> dict[str, Any]:
    facts = model.adapter_options
    for name, value in facts.items():
        if name in options.model_fields_set and getattr(options, name) not in (value, None):
            raise StropError(
                f"The adapter being trained further has {name} {value}. Leave that option out."
            )
    return facts
