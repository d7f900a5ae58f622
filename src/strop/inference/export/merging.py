"""Loads a tuned model in fp32, and folds its adapter into its weights."""

import gc
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from strop.console import say
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.heap import tune_heap
from strop.inference.export.checking import Probe
from strop.model.adapters import load_adapter, read_adapter_config
from strop.model.folding import fold, mergeable_config
from strop.model.hardware import free_memory
from strop.model.loading import load_network, outline_of
from strop.model.scores import Scoring, attach_head, saved_head
from strop.runs.source import Source, find_file, loading, starting_model


class Merged(NamedTuple):
    network: Any  # with no trace of PEFT
    probe: Probe
    scoring: Scoring | None
    head: Any | None  # what the probe reads in place of logits


def origin_of(source: Source) -> Source | None:
    """The model that the run started from, if it is still there."""
    with suppress(StropError, ValueError):
        origin = starting_model(source)
        return origin if origin and find_file(origin.base, "config.json") else None
    return None


def merge(source: Source, renderer: Renderer) -> Merged:
    tune_heap()
    probe = Probe.of(renderer)
    with loading(source.name):
        _note_memory(source)
        saved = saved_head(source)
    # A head with a bias is kept in a file of its own, beside a model that still writes text.
    scores = bool(saved) and "bias" not in saved
    head = (lambda hidden: hidden @ saved["weight"].float().T) if scores else None
    scoring = (
        Scoring("score", _labels(source, renderer, len(saved["weight"])), False) if saved else None
    )

    origin = origin_of(source)
    if origin and (origin.adapter or origin.base != source.base):
        with suppress(StropError):  # the export does not depend on it
            probe.starts.append(_outputs_of(origin, probe, scoring, head))
        gc.collect(0)
    network = load_float32(source, scoring)
    adapter = None
    if source.adapter:
        with loading(source.name):
            config = read_adapter_config(network, source.adapter)
            probe.starts.append(probe.outputs(network, head))
            adapter = load_adapter(network, source.adapter, config, trainable=False).eval()
    probe.tuned = probe.outputs(network, head)
    if not probe.tuned.isfinite().all():
        raise StropError(f"The model {source.name} gives outputs that are not finite.")
    if probe.effect == 0:
        say("Tuning has not changed this model's outputs: the export equals its base.")
    if adapter:
        fold(network, adapter, source.name)
    if scoring:
        attach_head(network, source, scoring)
    return Merged(network, probe, scoring, network.score if scores else None)


def load_float32(source: Source, scoring: Scoring | None = None) -> Any:
    with loading(source.name):
        return load_network(source, torch.float32, scoring, None, torch.device("cpu")).eval()


def _note_memory(source: Source) -> None:
    """A process that runs out is killed with no word of why. Swap may still get it through."""
    outline = outline_of(mergeable_config(source), source.trust_remote_code)
    if (needed := 4 * outline.num_parameters()) > (free := free_memory(torch.device("cpu"))):
        say(
            f"Merging in fp32 needs {needed / 1e9:.0f} GB of memory, and {free / 1e9:.0f} are free."
        )


def _labels(source: Source, renderer: Renderer, count: int) -> list[str]:
    named = mergeable_config(source).id2label
    if len(named) == count and not renderer.labels:
        return [named[index] for index in range(count)]
    return renderer.labels or [f"LABEL_{index}" for index in range(count)]


def _outputs_of(origin: Source, probe: Probe, scoring: Scoring | None, head: Any) -> torch.Tensor:
    network = load_float32(origin, scoring)
    with loading(origin.name):
        if origin.adapter:
            config = read_adapter_config(network, origin.adapter)
            load_adapter(network, origin.adapter, config, trainable=False).eval()
        return probe.outputs(network, head)
