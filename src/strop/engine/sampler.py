import numpy as np
import torch
from torch import Tensor

from strop.engine.sequence import Sequence
from strop.errors import StropError
from strop.model import Model
from strop.model.distribution import History, penalize


def sample_next(model: Model, sequences: list[Sequence], logits: Tensor) -> None:
    """Appends a token to each sequence, drawn from its row of `logits`."""
    histories, settings = [], []
    for sequence in sequences:
        options, history = sequence.options, None
        if options.depends_on_history:
            history = History(options, np.array(sequence.token_ids), sequence.prompt_length)
        histories.append(history)
        uniform = sequence.random.random(dtype=np.float32)
        settings.append((options.temperature, options.top_k, options.top_p, options.min_p, uniform))
    logits = penalize(logits, histories, model.renderer.stop_ids)
    tokens, logprobs, kept = model.kernels.sample(
        logits, torch.tensor(settings, dtype=torch.float32)
    )
    if not logprobs.isfinite().all():
        raise StropError(f"The model's output is not finite in {model.dtype}.")
    drawn = zip(sequences, tokens.tolist(), logprobs.tolist(), kept.tolist(), strict=True)
    for sequence, token, logprob, count in drawn:
        sequence.append(token, logprob, count, model.weights.version.number)
