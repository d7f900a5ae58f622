"""Rules for the commands that use a model, and don't train it."""

from collections.abc import Collection
from typing import Any

from strop.errors import StropError
from strop.options.foreign.settings import Level, Setting, Settings, count, plain, truth
from strop.options.foreign.tools import LLAMA_FACTORY, Tool
from strop.options.sampling import DistributionOptions

_PER_REQUEST = *DistributionOptions.model_fields, "max_completion_length", "do_sample", "num_beams"


def adapt(settings: Settings, tool: Tool | None, own: Collection[str]) -> None:
    """`own` are the command's options."""
    if "temperature" in own:
        _sampling(settings, tool)
    if "truncate" in own:
        _rows(settings)
    if "format" in own:
        _export(settings)
    if settings.value("adapter") and "model" not in settings:  # an adapter names its own base
        settings["model"] = settings.pop("adapter")
    # In a training config, these were for rollouts.
    keys = [settings[name].key for name in _PER_REQUEST if name in settings and name not in own]
    if keys and "port" in own and "stage" not in settings:
        raise StropError(f"The server takes no {', '.join(keys)}: each request brings its own.")


def usage_defaults(settings: Settings, tool: Tool, for_training: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: value for name, value in for_training.items() if name == "dataset_dir"}
    if plain(settings.value("temperature")) != 0 and plain(settings.value("num_beams", 1)) == 1:
        defaults |= tool.sampling
    return defaults | ({"max_new_tokens": 1024} if tool is LLAMA_FACTORY else {})


def _sampling(settings: Settings, tool: Tool | None) -> None:
    if not (sample := settings.pop("do_sample", None)):
        return
    if truth(sample):
        usual = tool.sampling.get("temperature", 1) if tool else 1
        if plain(settings.value("num_beams", 1)) != 1:
            raise StropError(f"Strop's beam search does not sample. Set {sample.key} to false.")
        settings.setdefault("temperature", sample.giving(usual))
    elif settings.get("temperature", sample).level <= sample.level:
        settings["temperature"] = sample.giving(0)
        for name in "top_k", "top_p", "min_p":
            settings.pop(name, None)


def _rows(settings: Settings) -> None:
    """Strop cuts a prompt on the left, or not at all."""
    cuts = {"left": True, "balanced": True, "drop": False}
    if (strategy := settings.get("truncation_strategy")) and str(strategy.value) in cuts:
        del settings["truncation_strategy"]
        if strategy.level != Level.DEFAULT:
            settings.setdefault("truncate", strategy.giving(cuts[strategy.value]))
    if "val_dataset" in settings:
        settings.pop("val_size", None)  # it would only split `dataset`, which is not read


def _export(settings: Settings) -> None:
    if (size := settings.get("max_shard_size")) and size.key == "export_size":
        settings["max_shard_size"] = size.giving(f"{count(size)}GB")
    if (ollama := settings.pop("to_ollama", None)) and truth(ollama):
        settings.put("format", ollama.giving("gguf"))
    if (adapter := settings.get("adapter")) and adapter.key == "adapters":  # ms-swift's default
        beside = f"{str(adapter.value).rstrip('/')}-merged"
        settings.setdefault("output_dir", Setting(beside, "output_dir", Level.DEFAULT))
