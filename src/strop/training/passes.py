from collections import defaultdict
from dataclasses import dataclass, field

import torch

from strop.data.sample import Sample
from strop.model import Model
from strop.objectives.protocol import Objective, Totals


@dataclass
class Means:
    """Metrics, added up over any number of passes."""

    sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, name: str, total: float, count: float) -> None:
        self.sums[name] += total
        self.counts[name] += count

    def include(self, other: "Means") -> None:
        for name, total in other.sums.items():
            self.add(name, total, other.counts[name])

    def values(self) -> dict[str, float]:
        means = {
            name: total / self.counts[name]
            for name, total in self.sums.items()
            if self.counts[name]
        }
        return {"loss": 0.0} | means


def run_batch(
    model: Model, objective: Objective, batch: list[Sample], budget: int, scale: float | None = 1.0
) -> Means:
    """The batch's loss and metrics. Its gradient, times any `scale`, is added to the masters'."""
    totals, active = Totals.of(batch), list(filter(objective.has_gradient, batch))

    def run_own() -> tuple[float, Means]:
        losses, measured, means = [], [], Means()
        for samples, readout in model.micro_batches(active, budget):
            share, metrics = objective(readout, samples, totals)
            if scale is not None:
                (share * (0 if readout.is_filler else scale)).backward()
            if not readout.is_filler:
                losses.append(share.detach())
                measured += [
                    (name, each.detach().sum(), len(each)) for name, each in metrics.items()
                ]
        for name, total, count in measured:  # only now: reading waits for the device
            means.add(name, total.item(), count)
        return sum((loss.item() for loss in losses), 0.0), means

    with torch.set_grad_enabled(scale is not None):
        loss, means = model.thrift.retrying(run_own, undo=model.weights.drop_gradients)
    if scale is not None:
        model.weights.sum_gradients()
    overall, weight, shares = (
        Means(),
        getattr(totals, objective.unit),
        model.ranks.gather((loss, means)),
    )
    for _, found in shares:
        overall.include(found)
    overall.add("loss", sum(share for share, _ in shares) * weight, weight)
    return overall
