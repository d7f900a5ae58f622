"""Log-probs and sampling, in place, with one program for each vocabulary-wide row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strop.kernels.cuda.launching import launch
from strop.kernels.layouts import power_of_two
from strop.kernels.transfers import to_device

LARGEST_BLOCK = 8192
BITS_OF_ONE = tl.constexpr(0x3F800000)


def target_logprobs(logits: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    logprobs, logits = logits.new_empty(len(logits), dtype=torch.float32), logits.contiguous()
    tensors = logprobs, logits, targets, temperature
    launch(_target_logprobs, (len(logits),), *tensors, **_row_settings(logits))
    return logprobs, logits


def sample(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, kept = (logits.new_empty(len(logits), dtype=torch.int64) for _ in range(2))
    logprobs, settings = logits.new_empty(len(logits)), to_device(settings, logits.device)
    tensors = tokens, logprobs, kept, logits.contiguous(), settings
    launch(_sample, (len(logits),), *tensors, **_row_settings(logits))
    return tokens, logprobs, kept


def _row_settings(logits: Tensor) -> dict[str, int]:
    block = min(power_of_two(logits.shape[1], 512), LARGEST_BLOCK)
    return {"WIDTH": logits.shape[1], "BLOCK": block, "num_warps": block // 512}


@triton.jit
def _logits_at(line: tl.tensor, i: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(line + i, i < WIDTH, float("-inf")).to(tl.float32)


@triton.jit
def _softmax_terms(
    line: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The highest logit, and the sum of exp((logit - highest) * scale), in one pass."""
    top, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        x = _logits_at(line, start + tl.arange(0, BLOCK), WIDTH)
        higher = tl.maximum(top, tl.max(x))
        shift = tl.where(higher == float("-inf"), 0.0, higher)  # all may be banned so far
        total = total * tl.exp((top - shift) * scale) + tl.sum(tl.exp((x - shift) * scale))
        top = higher
    return top, total


@triton.jit(do_not_specialize_on_alignment=["targets", "temperature"])
def _target_logprobs(
    logprobs: tl.tensor, logits: tl.tensor, targets: tl.tensor, temperature: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    line, target, scale = (
        logits + row * WIDTH,
        tl.load(targets + row),
        1 / tl.load(temperature + row),
    )
    top, total = _softmax_terms(line, scale, WIDTH, BLOCK)
    tl.store(logprobs + row, (tl.load(line + target).to(tl.float32) - top) * scale - tl.log(total))
    tl.debug_barrier()  # another thread is about to overwrite the target's logit
    for start in range(0, WIDTH, BLOCK):
        i = start + tl.arange(0, BLOCK)
        chance = tl.exp((_logits_at(line, i, WIDTH) - top) * scale) / total
        tl.store(line + i, (tl.where(i == target, 1.0, 0.0) - chance) * scale, i < WIDTH)


@triton.jit
def _kept_weights(
    line: tl.tensor, i: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    weights = tl.load(line + i, i < WIDTH, -1.0)
    return weights >= floor, tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _at_least(
    line: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """How many weights reach `floor`, and their sum."""
    numbers, masses = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        is_kept, weights = _kept_weights(line, start + tl.arange(0, BLOCK), floor, WIDTH)
        numbers, masses = numbers + is_kept.to(tl.int32), masses + weights
    return tl.sum(numbers), tl.sum(masses)


@triton.jit
def _highest_floor(
    line: tl.tensor, number: tl.tensor, mass: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest floor that keeps `number` weights and `mass`. Bisection spares a sort."""
    # Floats between 0 and 1 are ordered like their bits.
    low, high = tl.zeros((), tl.int32), tl.full((), BITS_OF_ONE, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        kept_number, kept_mass = _at_least(line, middle.to(tl.float32, bitcast=True), WIDTH, BLOCK)
        enough = (kept_number >= number) & (kept_mass >= mass)
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    line: tl.tensor, floor: tl.tensor, goal: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first kept token at which the mass reaches `goal`, or after rounding the last one."""
    chosen, missing, i = tl.zeros((), tl.int32), goal, tl.arange(0, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        mass = tl.sum(_kept_weights(line, start + i, floor, WIDTH)[1])
        is_open = (mass > 0) & (goal > 0)
        chosen, missing = tl.where(is_open, start, chosen), tl.where(is_open, goal, missing)
        goal -= mass
    weights = _kept_weights(line, chosen + i, floor, WIDTH)[1]
    reaching = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) >= missing), i, BLOCK))
    return chosen + tl.minimum(reaching, tl.max(tl.where(weights > 0, i, 0)))


@triton.jit
def _sample(
    tokens: tl.tensor, logprobs: tl.tensor, kept: tl.tensor, logits: tl.tensor, settings: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    line, own = logits + row * WIDTH, settings + 5 * row
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    scale = 1 / tl.where(temperature == 0, 1.0, temperature)
    top, total = _softmax_terms(line, scale, WIDTH, BLOCK)
    best = tl.full((BLOCK,), WIDTH - 1, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = _logits_at(line, i, WIDTH)
        best = tl.minimum(best, tl.where(x == top, i, WIDTH))
        tl.store(line + i, tl.where(x == top, 1.0, tl.exp((x - top) * scale)), i < WIDTH)
    tl.debug_barrier()  # from here on, threads read each other's weights
    token, count, mass = tl.min(best), tl.full((), WIDTH, tl.int32), total
    if temperature != 0:
        floor = tl.zeros((), tl.float32)
        if (top_k > 0) & (top_k < WIDTH):
            floor = _highest_floor(line, top_k, 0.0, WIDTH, BLOCK)
        if top_p < 1:
            nucleus = top_p * _at_least(line, floor, WIDTH, BLOCK)[1]
            floor = tl.maximum(floor, _highest_floor(line, 1, nucleus, WIDTH, BLOCK))
        floor = tl.maximum(floor, tl.load(own + 3))
        count, mass = _at_least(line, floor, WIDTH, BLOCK)
        token = _draw(line, floor, (1 - tl.load(own + 4)) * mass, WIDTH, BLOCK)
    logprob = tl.log(tl.load(line + token) / mass)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.where(total > 0, logprob, float("nan")))
    tl.store(kept + row, count)
