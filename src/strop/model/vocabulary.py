"""Finds the tokens that a model never learnt, and makes room for those that it lacks."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor

from strop.data.renderer import Renderer
from strop.model.token_rows import token_rows

TWIN_COSINE = 0.999  # rows that were never a target all get the same updates
KNOWN_PROBABILITY = 0.02
_GREETING = [
    {"role": "user", "content": "Say hello."},
    {"role": "assistant", "content": "Hello! How can I help you today?"},
]


def embedding_layers(network: Any) -> list[Any]:
    """The input layer, and the output layer unless it is tied to that."""
    first, last = network.get_input_embeddings(), network.get_output_embeddings()
    return [first] if first.weight is last.weight else [first, last]


def vocabulary_size(network: Any) -> int:
    return len(network.get_input_embeddings().weight)


def grow_vocabulary(network: Any, size: int) -> None:
    if (before := vocabulary_size(network)) < size:
        with torch.random.fork_rng(devices=[]):
            network.resize_token_embeddings(size, mean_resizing=False)
        for layer in embedding_layers(network):
            layer.requires_grad_(False)
            layer.weight[before:] = _mean_row(layer.weight[:before])


@torch.no_grad()
def prepare_unlearnt(
    network: Any, renderer: Renderer, read: Set[int], written: Set[int]
) -> list[int]:
    """The tokens whose embeddings have to be trained. Each now has a row that training can move.

    `read` are the added tokens in the data, and `written` those among them that have loss.
    """
    size, unlearnt = vocabulary_size(network), set(renderer.new_ids)
    if max(read | unlearnt, default=0) >= size:
        unlearnt.update(range(size, len(renderer.tokenizer)))
        grow_vocabulary(network, len(renderer.tokenizer))
    end = renderer.answer_end.token
    unlearnt.update(token for token in written - {end} if _looks_untrained(network, token))
    if end in written and end is not None:
        is_suspect = end not in renderer.eos_ids or _looks_untrained(network, end)
        if is_suspect and not _ends_answers(network, renderer, end):
            # Then the template's other tokens are as new to the model.
            unlearnt |= {end, *(read - {*renderer.eos_ids, renderer.tokenizer.bos_token_id})}
    return sorted(unlearnt)


def starting_rows(weight: Tensor, tokens: list[int], new: Set[int]) -> Tensor:
    """A row of zeros would blow up the first norm's gradient, so it starts as new ones do."""
    rows, mean = weight[tokens].float(), _mean_row(weight)
    is_void = rows.norm(dim=1) < 1e-3 * mean.norm()
    rows[is_void | torch.tensor([token in new for token in tokens], device=rows.device)] = mean
    return rows


def unlearnt_rows(network: Any, tokens: list[int]) -> dict[str, tuple[list[int], float]]:
    """By a parameter's name: the rows that are the tokens', and the RMS of learnt rows."""
    found, names = {}, {parameter: name for name, parameter in network.named_parameters()}
    for layer in (
        (network.get_input_embeddings(), network.get_output_embeddings()) if tokens else ()
    ):
        trained = token_rows(layer)
        learnt = (trained.base if trained else layer).weight.detach()[:4096].float()
        rows = list(range(len(tokens))) if trained else tokens
        found[names[trained.rows if trained else layer.weight]] = (
            rows,
            learnt.square().mean().sqrt().item(),
        )
    return found


def _mean_row(weight: Tensor) -> Tensor:
    return torch.stack([part.float().sum(0) for part in weight.split(4096)]).sum(0) / len(weight)


def _looks_untrained(network: Any, token: int) -> bool:
    """Whether its embedding is about zero, or its output row is another's or the mean row."""
    for layer in embedding_layers(network):
        if (
            layer.weight[token].float().norm()
            < 1e-2 * layer.weight[:4096].float().norm(dim=1).median()
        ):
            return True
    weight = network.get_output_embeddings().weight
    parts = [*weight.split(4096), _mean_row(weight)[None]]
    cosines = torch.cat([torch.cosine_similarity(p.float(), weight[token].float()) for p in parts])
    return int((cosines > TWIN_COSINE).sum()) > 1


def _ends_answers(network: Any, renderer: Renderer, end: int) -> bool:
    (ids,) = renderer.pieces.encode(["".join(renderer.template.turn(_GREETING))])
    if renderer.answer_end.is_rendered and end in ids:
        ids = ids[: len(ids) - 1 - ids[::-1].index(end)]
    batch = torch.tensor([ids.tolist()], device=network.device)
    logits = network(input_ids=batch, use_cache=False).logits[0, -1]
    return bool(logits.float().softmax(-1)[end] > KNOWN_PROBABILITY)
