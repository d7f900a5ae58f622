"""Cuts a batch into micro-batches without computing a shared prefix twice."""

from dataclasses import dataclass
from itertools import pairwise

from strop.data.sample import Sample
from strop.stream.tree import (
    Stream,
    build_stream,
    common_length,
    distinct_tokens,
    in_tree_order,
    prefix_stream,
)

SHORTEST_TRUNK = 16  # a shorter prefix costs less to repeat than a pass of its own


@dataclass(frozen=True)
class Trunk:
    """A prefix that several micro-batches share. It runs forward before, and backward after."""

    prefix: Stream
    branches: "Plan"


Plan = list[Stream | Trunk]


def plan_micro_batches(samples: list[Sample], budget: int, share_prefixes: bool = True) -> Plan:
    """Each micro-batch has at most `budget` tokens, unless it is a single sample or a trunk."""
    if share_prefixes:
        return _plan(in_tree_order(samples), budget, start=0) if samples else []
    batches: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -len(sample.inputs)):
        if not batches or (len(batches[-1]) + 1) * len(batches[-1][0].inputs) > budget:
            batches.append([])
        batches[-1].append(sample)
    return [build_stream(batch) for batch in batches]


def _plan(samples: list[Sample], budget: int, start: int) -> Plan:
    plan: Plan = []
    pending: list[Sample] = []
    pending_tokens = 0
    for family in _families(samples, start):
        tokens = distinct_tokens(family) - start
        if len(family) > 1 and tokens > budget:
            end = min(_trunk_end(*pair) for pair in pairwise(family))
            plan.append(
                Trunk(prefix_stream(family[0].inputs[:end], start), _plan(family, budget, end))
            )
            continue
        shared = common_length(pending[-1].inputs, family[0].inputs) - start if pending else 0
        if pending and pending_tokens + tokens - shared > budget:
            plan.append(build_stream(pending, start))
            pending, pending_tokens, shared = [], 0, 0
        pending += family
        pending_tokens += tokens - shared
    return [*plan, build_stream(pending, start)] if pending else plan


def _families(samples: list[Sample], start: int) -> list[list[Sample]]:
    """Runs of neighbours that could share a trunk."""
    families = [samples[:1]]
    for previous, sample in pairwise(samples):
        if _trunk_end(previous, sample) - start < SHORTEST_TRUNK:
            families.append([])
        families[-1].append(sample)
    return families


def _trunk_end(first: Sample, second: Sample) -> int:
    """A trunk has no loss of its own, so it ends before any token that predicts a loss token."""
    first_loss = min(first.loss_indices[0], second.loss_indices[0])
    return min(common_length(first.inputs, second.inputs), int(first_loss) - 1)
