"""Log-probs and sampling, in place, a vocabulary-wide row at a time."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from strop.kernels.cpu.scalars import (
    ONE,
    ZERO,
    Array,
    Pointer,
    as_array,
    at,
    bits_float,
    copy_scaled,
    exponentiate,
    keep_alive,
    largest,
    parallel,
    serial,
)

STRETCH = 256  # tokens summed at once while looking for the one that was drawn


def target_logprobs(logits: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    logprobs, logits = torch.empty(len(logits), dtype=torch.float32), logits.contiguous()
    _target_logprobs(*map(as_array, (logprobs, logits, targets, temperature)))
    return logprobs, logits


def sample(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, kept = torch.empty(2, len(logits), dtype=torch.int64)
    logprobs = logits.new_empty(len(logits))
    _sample(*map(as_array, (tokens, logprobs, kept, logits, settings)))
    return tokens, logprobs, kept


@parallel
def _target_logprobs(logprobs: Array, logits: Array, targets: Array, temperature: Array) -> None:
    rows, vocabulary = logits.shape
    for row in prange(rows):
        given, scale = at(logits, row * vocabulary), ONE / temperature[row]
        wide = np.empty(vocabulary, np.float32)
        line, target = at(wide, 0), targets[row]
        copy_scaled(line, given, vocabulary, ONE)
        top, chosen = largest(line, vocabulary), wide[target]
        total = exponentiate(line, vocabulary, top, scale)
        logprobs[row] = (chosen - top) * scale - np.log(total)
        wide[target] -= total
        copy_scaled(given, line, vocabulary, -scale / total)
        keep_alive(wide)


@serial
def _at_least(weights: Pointer, count: int, floor: Any) -> tuple[Any, Any]:
    """How many weights reach `floor`, and their sum."""
    number, mass = ZERO, ZERO
    for i in range(count):
        number += ONE if weights[i] >= floor else ZERO
        mass += weights[i] if weights[i] >= floor else ZERO
    return number, mass


@serial
def _highest_floor(weights: Pointer, count: int, number: Any, mass: Any) -> Any:
    """The highest floor that keeps `number` weights and `mass`. Bisection spares a sort."""
    low, high = 0, 0x3F800000  # the bits of 0 and 1: floats between are ordered like theirs
    while low < high:
        middle = (low + high + 1) // 2
        kept_number, kept_mass = _at_least(weights, count, bits_float(np.uint32(middle)))
        if kept_number >= number and kept_mass >= mass:
            low = middle
        else:
            high = middle - 1
    return bits_float(np.uint32(low))


@serial
def _draw(weights: Pointer, count: int, floor: Any, uniform: Any) -> tuple[int, float, int]:
    """The token at `1 - uniform` of the kept mass, that mass, and how many tokens are kept."""
    masses, kept = np.empty((count + STRETCH - 1) // STRETCH), 0
    for stretch in range(len(masses)):
        start = stretch * STRETCH
        number, masses[stretch] = _at_least(at(weights, start), min(STRETCH, count - start), floor)
        kept += int(number)
    total = masses.sum()
    remaining, token = (1 - np.float64(uniform)) * total, 0
    for stretch in range(len(masses)):
        if masses[stretch] < remaining - 1e-9:
            remaining -= masses[stretch]
        elif masses[stretch] > 0:
            for i in range(stretch * STRETCH, min((stretch + 1) * STRETCH, count)):
                if weights[i] >= floor and weights[i] > 0:
                    token, remaining = i, remaining - weights[i]
                    if remaining <= 0:
                        break
            break
    return token, total, kept


@parallel
def _sample(tokens: Array, logprobs: Array, kept: Array, logits: Array, settings: Array) -> None:
    rows, vocabulary = logits.shape
    for row in prange(rows):
        temperature, top_k, top_p, min_p, uniform = settings[row]
        line, scale = at(logits, row * vocabulary), ONE / temperature if temperature else ONE
        top = largest(line, vocabulary)
        if temperature == 0:
            best = 0
            while best < vocabulary - 1 and line[best] != top:
                best += 1
            tokens[row], kept[row] = best, vocabulary
            logprobs[row] = -np.log(exponentiate(line, vocabulary, top, ONE))
            continue
        total, floor = exponentiate(line, vocabulary, top, scale), ZERO
        if total != total:
            tokens[row], logprobs[row], kept[row] = 0, total, 0
            continue
        if 0 < top_k < vocabulary:
            floor = _highest_floor(line, vocabulary, top_k, ZERO)
            total = _at_least(line, vocabulary, floor)[1]
        if top_p < 1:
            floor = max(floor, _highest_floor(line, vocabulary, ZERO, top_p * total))
        token, mass, count = _draw(line, vocabulary, max(floor, min_p), uniform)
        tokens[row], logprobs[row], kept[row] = token, np.log(line[token] / mass), count
