from collections import defaultdict

import torch

from strop.data.sample import Sample
from strop.model import Model
from strop.objectives.protocol import Objective


def run_batch(
    model: Model, objective: Objective, batch: list[Sample], budget: int, backward: bool = True
) -> dict[str, float]:
    """The batch's loss and metrics. With `backward`, its gradient is added to the masters'."""
    denominator, loss, tokens = objective.denominator(batch), 0.0, 0
    sums: dict[str, float] = defaultdict(float)
    active = list(filter(objective.has_gradient, batch))
    with torch.set_grad_enabled(backward):
        for samples, readout in model.micro_batches(active, budget):
            logprobs = readout.logprobs
            total, metrics = objective(logprobs, samples)
            if backward:
                (total / denominator).backward()
            loss += total.item() / denominator
            tokens += len(logprobs)
            for name, values in metrics.items():
                sums[name] += values.sum().item()
    return {"loss": loss} | {name: value / tokens for name, value in sums.items()}
