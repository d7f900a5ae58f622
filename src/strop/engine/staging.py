"""Writes the folders that outside engines load: merged adapters, and a trainer's updates."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from strop.errors import StropError, first_line
from strop.model.adapters import load_adapter, read_adapter_config
from strop.model.folding import fold, mergeable_config
from strop.model.loading import load_network, outline_of
from strop.model.scores import Scoring
from strop.model.updates import WeightUpdate
from strop.runs.source import ADAPTER_WEIGHTS, Source, find_file, loading

SHARD_BYTES = 2**30  # about as much of an update as is in the host's memory at once
Named = Iterable[tuple[str, Tensor]]


def config_of(source: Source) -> Any:
    """The base model's. The engines would unpickle one that has no safetensors."""
    config = source.config()
    if not any(find_file(source.base, f"model.safetensors{end}") for end in (".index.json", "")):
        raise StropError(f"{source.base} has no model.safetensors. Strop loads no other format.")
    return config


def adapter_config_of(adapter: str) -> dict[str, Any]:
    with loading(adapter):
        return json.loads(Path(find_file(adapter, "adapter_config.json") or "").read_bytes())


def refuse_prefix(config: dict[str, Any] | None, name: str) -> None:
    if config and config.get("peft_type") == "PREFIX_TUNING":
        raise StropError(f"{name} is a prefix. Only the built-in engine runs one.")


def write_merged(source: Source, dtype: str, folder: Path, scores: bool = False) -> str:
    """A causal model with its adapter folded in. One that `scores` may lack its output layer."""
    if source.adapter:
        refuse_prefix(adapter_config_of(source.adapter), source.adapter)
    stored = mergeable_config(source).dtype or torch.float32
    stored = stored if dtype == "auto" else getattr(torch, dtype)
    scoring, exact = Scoring("score") if scores else None, source.adapter and torch.float32
    with loading(source.name), torch.random.fork_rng(devices=[]):
        network = load_network(source, exact or stored, scoring, None, torch.device("cpu"))
        if source.adapter:
            config = read_adapter_config(network, source.adapter)
            adapter = load_adapter(network, source.adapter, config, trainable=False)
            fold(network, adapter, source.name)
    return write_network(network.to(stored), folder)


def write_network(network: Any, folder: Path) -> str:
    with _writing(folder):
        network.save_pretrained(folder)
    return str(folder)


def write_adapter(update: WeightUpdate, folder: Path) -> str:
    tensors = dict(_copies(update.tensors))
    with _writing(folder):
        save_file(tensors, folder / ADAPTER_WEIGHTS)
        (folder / "adapter_config.json").write_text(json.dumps(update.adapter_config))
    return str(folder)


def write_weights(update: WeightUpdate, base: Any, trust: bool, folder: Path) -> str:
    """As a checkpoint: Transformers names and joins some tensors differently once they are loaded.

    The vocabulary may have grown, and the embeddings may have been untied.
    """
    outline, shapes = outline_of(base, trust), dict[str, torch.Size]()
    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(_copies(update.tensors))):
        shapes |= {name: tensor.shape for name, tensor in shard.items()}
        stored = dict(_copies(revert_weight_conversion(outline, shard).items(), shard.values()))
        files |= dict.fromkeys(stored, file := f"model-{number:05}.safetensors")
        with _writing(folder):
            save_file(stored, folder / file, {"format": "pt"})
    names = {module: name for name, module in outline.named_modules()}
    first, last = (
        f"{names[layer]}.weight"
        for layer in (outline.get_input_embeddings(), outline.get_output_embeddings())
    )
    config, text = outline.config, outline.config.get_text_config()
    text.vocab_size = shapes.get(first, [text.vocab_size])[0]
    if last in shapes:
        config.tie_word_embeddings = text.tie_word_embeddings = False
    config.architectures = [type(outline).__name__]
    wanted = {name: p.shape for name, p in outline_of(config, trust).named_parameters()}
    if odd := sorted(name for name, _ in wanted.items() ^ shapes.items()):
        raise StropError(f"The update does not fit the model: see its {odd[0]}.")
    with _writing(folder):
        config.save_pretrained(folder)
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def _copies(named: Named, whole: Iterable[Tensor] = ()) -> Iterator[tuple[str, Tensor]]:
    """safetensors takes no views. Those in `whole` are known to be none."""
    known = set(map(id, whole))
    for name, tensor in named:
        layout = torch.contiguous_format
        yield name, tensor.detach().to("cpu", copy=id(tensor) not in known, memory_format=layout)


def _shards(named: Named) -> Iterator[dict[str, Tensor]]:
    """A layer stays whole, since a checkpoint may have its tensors joined."""
    shard, size, last_layer = dict[str, Tensor](), 0, None
    for name, tensor in named:
        layer = re.split(r"(?<=\d)\.", name)[0]
        if size > SHARD_BYTES and layer != last_layer:
            yield shard
            shard, size = {}, 0
        shard[name], size, last_layer = tensor, size + tensor.nbytes, layer
    yield shard


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(exist_ok=True)
        yield
    except (OSError, SafetensorError) as error:
        raise StropError(
            f"Can't write weights to {folder}: {first_line(error)}. TMPDIR chooses another place."
        ) from None
