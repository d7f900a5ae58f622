"""Divides work between ranks or engines."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence


def balance(costs: Sequence[float], count: int) -> list[list[int]]:
    """The items' indices, in `count` parts of nearly equal cost."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, part) for part in range(count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, lightest = loads[0]
        parts[lightest].append(index)
        heapq.heapreplace(loads, (load + costs[index], lightest))
    return list(map(sorted, parts))


def group_equal(prompts: Iterable[Sequence[int]]) -> list[list[int]]:
    """The indices of each distinct prompt. Equal ones must reach one engine together: they share
    a prefill, and apart they would get equal samples under one seed."""
    equal = defaultdict(list)
    for index, token_ids in enumerate(prompts):
        equal[tuple(token_ids)].append(index)
    return list(equal.values())
