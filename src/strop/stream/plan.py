"""Cuts a batch into micro-batches without computing a shared prefix twice."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from strop.data.sample import Sample
from strop.ranks import balance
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


class _Bundle:
    """Samples that stay in one micro-batch: a group, or a sample that is in none."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = ordered = in_tree_order(samples)
        self.stem = ordered[0].inputs[: common_length(ordered[0].inputs, ordered[-1].inputs)]
        self.tokens = distinct_tokens(ordered)
        self.longest = max(len(sample.inputs) for sample in samples)
        self.first_loss = min(int(sample.loss_indices[0]) for sample in samples)


def divide(samples: list[Sample], count: int) -> list[list[Sample]]:
    """Parts with nearly equal numbers of tokens. A group, or a prompt's completions, is in one."""
    if count == 1:
        return [samples]
    together: dict[object, list[Sample]] = defaultdict(list)
    for sample in samples:
        alone = ("row", sample.row) if sample.sampled else sample
        together[alone if sample.group is None else sample.group].append(sample)
    sets = list(together.values())
    parts = balance([distinct_tokens(in_tree_order(one)) for one in sets], count)
    return [[sample for index in part for sample in sets[index]] for part in parts]


def plan_micro_batches(
    samples: list[Sample], budget: int, share_prefixes: bool = True, trunks: bool = True
) -> Plan:
    """Each micro-batch has at most `budget` tokens, unless it is one sample, group or trunk."""
    groups: dict[object, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample if sample.group is None else sample.group].append(sample)
    bundles = [_Bundle(group) for group in groups.values()]
    if share_prefixes:
        bundles.sort(key=lambda bundle: bundle.stem.tobytes())
        return _plan(bundles, budget, 0, trunks) if bundles else []
    batches: list[list[Sample]] = []
    width = 0
    for bundle in sorted(bundles, key=lambda bundle: -bundle.longest):
        if not batches or (len(batches[-1]) + len(bundle.samples)) * width > budget:
            batches.append([])
            width = bundle.longest
        batches[-1] += bundle.samples
    return [build_stream(batch) for batch in batches]


def _plan(bundles: list[_Bundle], budget: int, start: int, trunks: bool = True) -> Plan:
    plan: Plan = []
    pending: list[_Bundle] = []
    pending_tokens = 0
    for family in _families(bundles, start) if trunks else ([bundle] for bundle in bundles):
        tokens = sum(bundle.tokens for bundle in family) - start
        tokens -= sum(common_length(a.stem, b.stem) for a, b in pairwise(family))
        if len(family) > 1 and tokens > budget:
            end = min(_trunk_end(*pair) for pair in pairwise(family))
            plan.append(
                Trunk(prefix_stream(family[0].stem[:end], start), _plan(family, budget, end))
            )
            continue
        shared = common_length(pending[-1].stem, family[0].stem) - start if pending else 0
        if pending and pending_tokens + tokens - shared > budget:
            plan.append(_stream(pending, start))
            pending, pending_tokens, shared = [], 0, 0
        pending += family
        pending_tokens += tokens - shared
    return [*plan, _stream(pending, start)] if pending else plan


def _stream(bundles: list[_Bundle], start: int) -> Stream:
    return build_stream([sample for bundle in bundles for sample in bundle.samples], start)


def _families(bundles: list[_Bundle], start: int) -> list[list[_Bundle]]:
    """Runs of neighbours that could share a trunk."""
    families = [bundles[:1]]
    for previous, bundle in pairwise(bundles):
        if _trunk_end(previous, bundle) - start < SHORTEST_TRUNK:
            families.append([])
        families[-1].append(bundle)
    return families


def _trunk_end(first: _Bundle, second: _Bundle) -> int:
    """A trunk has no loss of its own, so it ends before any token that predicts a loss token."""
    return min(common_length(first.stem, second.stem), first.first_loss - 1, second.first_loss - 1)
