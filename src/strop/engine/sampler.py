import math

import numpy as np
import torch
from torch import Tensor

from strop.engine.sequence import Sequence
from strop.kernels.transfers import start_reading, to_device
from strop.model import Model
from strop.model.distribution import History, penalize

NOT_FINITE = "The model's output is not finite"


def sample_next(model: Model, sequences: list[Sequence], logits: Tensor) -> None:
    Draw(model, sequences, logits).finish()


class Draw:
    """A token for each sequence, from its row of `logits`, which may be overwritten."""

    def __init__(self, model: Model, sequences: list[Sequence], logits: Tensor) -> None:
        """It only gives the device the work."""
        self.model, self.sequences, self._version = model, sequences, model.weights.version.updates
        histories, settings, edited, listed = [], [], [], []
        for row, sequence in enumerate(sequences):
            options, history, sequence.awaited = sequence.options, None, row
            if options.depends_on_history:
                history = History(options, np.array(sequence.token_ids), sequence.prompt_length)
            histories.append(history)
            cuts = options.top_k, options.top_p, options.min_p
            settings.append((options.temperature, *cuts, sequence.uniform()))
            if sequence.edits_logits:
                edited.append(row)
            if options.top_logprobs:
                listed.append(row)
        logits = penalize(logits, histories, model.renderer.stop_ids)
        for row in edited:
            _add_bias(logits[row], sequences[row].options.logit_bias)
            _constrain(logits[row], sequences[row], self._version)
        copies = {row: logits[row].clone() for row in listed}
        drawn = model.kernels.sample(logits, torch.tensor(settings, dtype=torch.float32))
        self.tokens, self._read = drawn[0], start_reading(*drawn)
        self._read_likeliest = {}
        for row, line in copies.items():
            values, tokens = line.topk(min(sequences[row].options.top_logprobs, len(line)))
            self._read_likeliest[row] = start_reading(
                tokens, values - line[drawn[0][row : row + 1]]
            )

    def finish(self) -> None:
        """Appends the tokens that are still awaited. A sequence that can't go on gets an error."""
        for sequence, token, logprob, kept in zip(self.sequences, *self._read(), strict=True):
            row, sequence.awaited = sequence.awaited, None
            if sequence.completion or row is None:
                continue
            if not math.isfinite(logprob):
                sequence.fail(not_finite(self.model), self._version)
                continue
            if read := self._read_likeliest.get(row):
                tokens, gaps = (part[:kept] for part in read())
                sequence.top_logprobs.append(_likeliest(tokens, gaps, sequence, logprob))
            sequence.append(token, logprob, kept, self._version)


def not_finite(model: Model) -> str:
    return f"{NOT_FINITE} in {model.dtype}. Try dtype float32, or an earlier checkpoint."


def _add_bias(logits: Tensor, bias: dict[int, float]) -> None:
    # A tokenizer may have tokens that its model can't write.
    if known := {token: value for token, value in bias.items() if token < len(logits)}:
        tokens, values = np.array([*known]), np.array([*known.values()], np.float32)
        logits[to_device(tokens, logits.device)] += to_device(values, logits.device)


def _constrain(logits: Tensor, sequence: Sequence, version: int) -> None:
    if not (constraint := sequence.constraint):
        return
    if (allowed := constraint.allowed(len(logits))) is None:
        sequence.fail(constraint.error, version)
        return
    stop_ids = sequence.stop_ids
    is_short = len(sequence.logprobs) < sequence.options.min_new_tokens
    if is_short and np.count_nonzero(allowed) == np.count_nonzero(allowed[stop_ids]):
        logits[stop_ids] = 0  # min_new_tokens has banned all that the grammar has left
    logits.masked_fill_(to_device(~allowed, logits.device), -torch.inf)


def _likeliest(
    tokens: list[int], gaps: list[float], sequence: Sequence, logprob: float
) -> list[tuple[int, float]]:
    """From their gaps to the drawn token, so all are under the distribution that it came from."""
    pairs, temperature = zip(tokens, gaps, strict=True), sequence.options.temperature or 1
    return [(t, min(logprob + gap / temperature, 0.0)) for t, gap in pairs if math.isfinite(gap)]
