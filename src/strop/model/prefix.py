"""Prefix tuning: learned keys and values that every token attends to. Saved in PEFT's format."""

from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.kernels import Kernels
from strop.model.attention import AttendToAncestors, Past
from strop.model.decoder import Decoder
from strop.runs.source import ADAPTER_WEIGHTS, adapter_weights
from strop.stream.tree import prefix_stream

# Random keys and values would wreck the model's output, so a prefix starts as those of this text.
STARTING_TEXT = (
    "Below is a task. Read all of it with care, and then write a clear, correct answer.\n"
)


class Prefix(nn.Module):
    def __init__(self, keys_and_values: Tensor) -> None:
        """[tokens, layers, 2, heads, size]"""
        super().__init__()
        self.weight = nn.Parameter(keys_and_values.float())
        self.length = len(keys_and_values)

    def past(self, dtype: torch.dtype) -> Past:
        layers = self.weight.to(dtype).unbind(1)
        return {index: (layer[:, 0], layer[:, 1]) for index, layer in enumerate(layers)}

    def save(self, folder: Path, base: str) -> None:
        self.config(base).save_pretrained(str(folder))
        save_file(self.state(), folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    def state(self) -> dict[str, Tensor]:
        return {"prompt_embeddings": self.weight.detach().flatten(1).cpu()}

    def config(self, base: str) -> Any:
        from peft import PrefixTuningConfig

        tokens, layers, _, heads, size = self.weight.shape
        return PrefixTuningConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base,
            inference_mode=True,
            num_virtual_tokens=tokens,
            num_layers=layers,
            num_attention_heads=heads,
            token_dim=heads * size,
            encoder_hidden_size=heads * size,
            num_transformer_submodules=1,
        )


@torch.no_grad()
def new_prefix(
    length: int, decoder: Decoder, kernels: Kernels, renderer: Renderer, device: torch.device
) -> Prefix:
    if not decoder.uses_attend:
        raise StropError("This model takes the padded path, where Strop can't run a prefix.")
    if length >= renderer.context_length:
        raise StropError(f"A prefix of {length} tokens would fill this model's whole context.")
    ids = np.array(list(islice(cycle(renderer.tokenizer.encode(STARTING_TEXT)), length)))
    stream = prefix_stream(ids, 0)
    attend = AttendToAncestors(stream, kernels)
    attend.recorded = {}
    arrays = stream.token_ids, stream.positions, stream.positions[:1]
    token_ids, positions, rows = (torch.from_numpy(part).to(device) for part in arrays)
    decoder(token_ids, positions, rows, attend)
    layers = [attend.recorded[layer] for layer in sorted(attend.recorded)]
    if len({part.shape for layer in layers for part in layer}) > 1:
        raise StropError("A prefix needs keys and values of one size, and this model's differ.")
    return Prefix(torch.stack([torch.stack(layer, 1) for layer in layers], 1))


@torch.no_grad()
def load_prefix(prefix: Prefix, name: str) -> None:
    saved: Any = load_file(adapter_weights(name)).get("prompt_embeddings")
    if saved is None or saved.shape != prefix.weight.flatten(1).shape:
        raise StropError(f"The adapter {name} holds no prefix that fits its base model.")
    prefix.weight.copy_(saved.view_as(prefix.weight))
