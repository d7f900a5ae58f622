from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from strop.data.sample import Sample


@dataclass(frozen=True)
class Stream:
    """A prefix tree of tokens in depth-first order: j is an ancestor of i when j <= i < ends[j]."""

    token_ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    ends: np.ndarray  # [tokens]
    samples: list[Sample]
    predictors: np.ndarray  # [loss tokens, sample by sample] the token whose output predicts it


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def in_tree_order(samples: list[Sample]) -> list[Sample]:
    """Sorted so that samples with a common prefix are neighbours."""
    return sorted(samples, key=lambda sample: sample.inputs.tobytes())


def distinct_tokens(ordered: list[Sample]) -> int:
    """The size of the tree of samples that are in tree order."""
    inputs = [sample.inputs for sample in ordered]
    return sum(map(len, inputs)) - sum(common_length(*pair) for pair in pairwise(inputs))


def build_stream(samples: list[Sample], start: int = 0) -> Stream:
    """Merges samples. Their first `start` tokens are the same, and have been computed already."""
    samples = in_tree_order(samples)
    ends = np.empty(sum(len(sample.token_ids) for sample in samples), np.int64)
    token_ids, positions, predictors = [], [], []
    previous = path = np.empty(0, np.int64)
    count = 0
    for sample in samples:
        inputs = sample.inputs[start:]
        shared = common_length(previous, inputs)
        token_ids.append(inputs[shared:])
        positions.append(np.arange(shared, len(inputs)) + start)
        path = np.concatenate([path[:shared], np.arange(len(inputs) - shared) + count])
        count += len(inputs) - shared
        ends[path] = count
        predictors.append(path[sample.loss_indices - 1 - start])
        previous = inputs
    joined = np.concatenate(token_ids).astype(np.int64)
    return Stream(
        joined, np.concatenate(positions), ends[:count], samples, np.concatenate(predictors)
    )


def prefix_stream(token_ids: np.ndarray, start: int) -> Stream:
    """A stream without branches or loss: `token_ids` from `start` on."""
    count = len(token_ids) - start
    positions, ends = np.arange(count) + start, np.full(count, count)
    return Stream(token_ids[start:].astype(np.int64), positions, ends, [], np.empty(0, np.int64))
