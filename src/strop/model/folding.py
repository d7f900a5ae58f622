"""Folds an adapter into its base model's weights."""

import json
import warnings
from typing import Any

import torch
from torch import nn

from strop.errors import StropError
from strop.runs.source import Source, find_file, loading


def mergeable_config(source: Source) -> Any:
    """The base model's config."""
    with loading(source.name):
        config = source.config()
        path = source.adapter and find_file(source.adapter, "adapter_config.json")
        if path and json.loads(path.read_bytes()).get("peft_type") == "PREFIX_TUNING":
            raise StropError(
                f"{source.name} is a prefix, which is not a change to weights and can't be merged. "
                "Use it with strop serve or PEFT, or train with tuner_type lora."
            )
    if getattr(config, "quantization_config", None):
        raise StropError(
            f"{source.base} is stored quantized. Give the unquantized model as model, and any "
            "adapter as adapter."
        )
    return config


def fold(network: Any, adapter: Any, name: str) -> None:
    # Merging writes in place, so an update to one end of a tied model would reach the other.
    _unshare_weights(network)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(tie_word_embeddings|tied)")
            was_tied = getattr(network.config, "tie_word_embeddings", False)
            adapter.merge_and_unload()
    except (RuntimeError, ValueError) as error:
        raise StropError(f"Can't merge the adapter {name}: {error}") from error
    first, last = network.get_input_embeddings(), network.get_output_embeddings()
    is_tied = was_tied and torch.equal(first.weight, last.weight)
    if is_tied:
        last.weight = first.weight
    elif last.weight is first.weight:
        last.weight = nn.Parameter(first.weight.clone(), requires_grad=False)
    for config in network.config, network.config.get_text_config():
        config.tie_word_embeddings = is_tied


def _unshare_weights(network: Any) -> None:
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    if any(hasattr(end, "lora_A") for end in ends):
        last = ends[1].get_base_layer() if hasattr(ends[1], "lora_A") else ends[1]
        last.weight = nn.Parameter(last.weight.clone(), requires_grad=False)
