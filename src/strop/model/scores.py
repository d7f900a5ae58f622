"""The head of reward models and classifiers, and PPO's value head: one linear layer."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from strop.console import say
from strop.data.renderer import Renderer
from strop.data.templates.habits import ANSWER, QUESTION
from strop.errors import StropError
from strop.runs.source import ADAPTER_WEIGHTS, Source, find_file

VALUE_HEAD = "value_head.safetensors"
MODULES = ["score", "classifier"]  # PEFT saves these whole for classification


class Scoring(NamedTuple):
    """What a job wants of the head."""

    kind: Literal["score", "value"]
    labels: list[str] | None = None  # a classifier's
    is_trained: bool = True  # if not, the model must have one


def attach_head(network: Any, source: Source, scoring: Scoring) -> None:
    """As `network.score`, in fp32. A new one starts at zero, so it prefers nothing."""
    saved = _value_head(source, scoring) if scoring.kind == "value" else saved_head(source)
    if not saved and not scoring.is_trained:
        raise StropError(f"{source.name} has no score head, so it is not a reward model.")
    size = len(scoring.labels or [""])
    if saved and len(saved["weight"]) != size:
        mismatch = f"{source.name} gives {len(saved['weight'])} scores, and {size} are needed."
        if not scoring.is_trained:
            raise StropError(mismatch)
        say(f"{mismatch} It gets a new head.")
        saved = {}
    width = network.get_output_embeddings().weight.shape[1]
    has_bias = "bias" in saved if saved else scoring.kind == "value"
    head = nn.utils.skip_init(nn.Linear, width, size, bias=has_bias, device=network.device)
    head.load_state_dict(saved or {n: torch.zeros_like(p) for n, p in head.named_parameters()})
    network.score = head.requires_grad_(scoring.is_trained)


def saved_head(source: Source) -> dict[str, Tensor]:
    """The weights of a reward model's or classifier's head. Other models have none."""
    return _value_head(source, Scoring("score")) or _score_head(source)


def scored_inputs(renderer: Renderer) -> list[list[int]]:
    """One for each way in which a head's input ends: an answer, a prompt, and plain text."""
    answered = renderer.pieces.encode([renderer.template.render([QUESTION, ANSWER])])[0].tolist()
    return [answered, renderer.prompt_ids([QUESTION]), renderer.text_ids("a")]


def save_head(network: Any, scoring: Scoring, folder: Path, inputs: list[list[int]]) -> None:
    """Beside a saved model or adapter, which a score head turns into Transformers' classifier.

    That must read the last token of `inputs`, and would skip one that is its pad token.
    """
    state = {name: value.detach().cpu() for name, value in network.score.state_dict().items()}
    if "bias" in state:
        named = {f"v_head.summary.{name}": value for name, value in state.items()}
        # One key only: safetensors writes several in a random order.
        save_file(named, folder / VALUE_HEAD, metadata={"kind": scoring.kind})
        return
    labels = scoring.labels or ["LABEL_0"]
    if (folder / ADAPTER_WEIGHTS).exists():
        weights = {n: value.clone() for n, value in load_file(folder / ADAPTER_WEIGHTS).items()}
        weights["base_model.model.score.weight"] = state["weight"]
        save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        config = json.loads((path := folder / "adapter_config.json").read_bytes())
        config |= {"task_type": "SEQ_CLS"}
        config["modules_to_save"] = [*(config.get("modules_to_save") or []), *MODULES]
    else:
        config = json.loads((path := folder / "config.json").read_bytes())
        family = type(network).__name__.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        config["architectures"] = [f"{family}ForSequenceClassification"]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        for part in config, config.get("text_config") or {}:
            if part.get("pad_token_id") in [ids[-1] for ids in inputs]:
                part["pad_token_id"] = None
    path.write_text(json.dumps(config, indent=2))


def _value_head(source: Source, scoring: Scoring) -> dict[str, Tensor]:
    """LLaMA-Factory keeps a reward model's head in this file too. PPO's own is no such head."""
    if not (path := find_file(source.name, VALUE_HEAD)):
        return {}
    with safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("kind", scoring.kind) != scoring.kind:
            return {}
    return {name.rpartition(".")[2]: value for name, value in load_file(path).items()}


def _score_head(source: Source) -> dict[str, Tensor]:
    index = find_file(source.base, "model.safetensors.index.json")
    shard = json.loads(index.read_bytes())["weight_map"].get("score.weight") if index else None
    places = [(source.adapter, ADAPTER_WEIGHTS, "base_model.model.score.weight")]
    for holder, file, key in [*places, (source.base, shard or "model.safetensors", "score.weight")]:
        if holder and (path := find_file(holder, file)):
            with safe_open(path, "pt") as weights:
                if key in weights.keys():  # noqa: SIM118
                    return {"weight": weights.get_tensor(key)}
    return {}
