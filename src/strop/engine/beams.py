"""Beam search is Transformers' own, on the weights that an engine runs."""

import numpy as np
import torch

from strop.data.sample import Sample, make_sample
from strop.engine.sampler import not_finite
from strop.engine.sequence import Sequence
from strop.errors import StropError, first_line
from strop.model import Model
from strop.model.decoder import own_attention


@torch.no_grad()
def search_beams(model: Model, group: list[Sequence]) -> None:
    """Finishes the sequences of one request as its best beams, best first."""
    width, version = model.vocabulary, model.weights.version.updates
    try:
        beams = _search(model, group[0], len(group))
        # Scored again, as Transformers would have to keep every beam's logits of every step.
        scored = model.logprobs(beams, max(len(beam.token_ids) for beam in beams))
        if not np.isfinite(np.concatenate(scored)).all():
            raise StropError(not_finite(model))
    except ValueError as error:
        for sequence in group:
            sequence.fail(f"The beam search failed: {first_line(error)}", version)
        return
    for sequence, beam, logprobs in zip(group, beams, scored, strict=True):
        tokens = beam.token_ids[sequence.prompt_length :]
        for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.append(token, logprob, width, version)


def _search(model: Model, sequence: Sequence, count: int) -> list[Sample]:
    if model.prefix:
        raise StropError("Transformers can't run a prefix.")
    options, start, stop_ids = sequence.options, sequence.prompt_length, sequence.stop_ids
    prompt = torch.tensor([sequence.token_ids], device=model.device)
    with own_attention(model.network):
        found = model.network.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            use_cache=True,
            num_beams=options.num_beams,
            num_return_sequences=count,
            max_new_tokens=sequence.max_length - start,
            min_new_tokens=options.min_new_tokens,
            repetition_penalty=options.repetition_penalty,
            eos_token_id=stop_ids or None,
            pad_token_id=next(iter(stop_ids), 0),
        )
    beams = []
    for ids in found.tolist():
        end = next((i + 1 for i in range(start, len(ids)) if ids[i] in stop_ids), len(ids))
        beams.append(make_sample(0, ids[:end], [(start, end)]))
    return beams
