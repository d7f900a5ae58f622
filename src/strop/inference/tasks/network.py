"""Loads a Transformers model that reads, and never one with random weights in it."""

import warnings
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
)
from transformers.utils import logging

from strop.data.renderer import UNLIMITED
from strop.errors import StropError
from strop.runs.source import Source, adapter_weights

HEAD_WEIGHTS = ".classifier.weight", ".classifier.out_proj.weight", ".score.weight"


def load_network(source: Source, dtype: torch.dtype, scores: bool) -> Any:
    logging.disable_progress_bar()
    config = source.config()
    config.get_text_config().use_cache = False
    loader: Any = AutoModelForSequenceClassification if scores else AutoModel
    if not scores and "t5" in config.model_type:  # only the encoder embeds
        loader = AutoModelForTextEncoding
    path = adapter_weights(source.adapter) if source.adapter else None
    saved = load_file(path) if path else {}
    heads = [w for name, w in saved.items() if name.endswith(HEAD_WEIGHTS)]
    if scores and heads and len(heads[0]) != config.num_labels:
        config.num_labels = len(heads[0])
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its table of unused and missing weights: they are judged here
    try:
        network, report = loader.from_pretrained(
            source.base,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(verbosity)
    missing = {name for name in report["missing_keys"] if scores or "pooler." not in name}
    if missing := missing - {name.removeprefix("base_model.model.") for name in saved}:
        raise StropError(
            f"{source.name} lacks {len(missing)} of the weights that this task_type needs, "
            f"such as {min(missing)}."
        )
    if path:
        from peft import PeftModel

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            network = PeftModel.from_pretrained(network, path.parent).merge_and_unload()
    return network.eval().requires_grad_(False)


def count_positions(network: Any) -> int:
    """RoBERTa and its kin count positions from just after their padding id."""
    count = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    skipped = getattr(table, "padding_idx", None)
    return (count if count > 0 else UNLIMITED) - (0 if skipped is None else skipped + 1)
