"""Which examples are held out, and how often each of the others comes in an epoch."""

import math

import numpy as np

from strop.errors import StropError
from strop.options import DataOptions


def hold_out(facts: np.ndarray, options: DataOptions) -> tuple[np.ndarray, np.ndarray]:
    """The examples to train on, and those held out. Equal prompts stay on one side."""
    size = options.val_size
    wanted = int(size) if size >= 1 else math.ceil(round(size * len(facts), 6))
    # Conversations that open alike go together too, unless most of them do.
    for key in ("first_prompt", "last_prompt"):
        _, groups, sizes = np.unique(facts[key], return_inverse=True, return_counts=True)
        if 2 * sizes.max() <= len(facts):
            break
    order = np.random.default_rng([options.seed, len(sizes)]).permutation(len(sizes))
    chosen, room = [], wanted
    for group in order.tolist():
        if sizes[group] <= room:
            chosen.append(group)
            if not (room := room - sizes[group]):
                break
    is_held = np.isin(groups, chosen or [sizes.argmin()])
    if is_held.all():
        raise StropError(
            f"val_size {size:g} leaves nothing to train on: "
            f"there are {len(facts):,} rows, with {len(sizes):,} different prompts."
        )
    return facts[~is_held], facts[is_held]


def mix(facts: np.ndarray, repeats: list[float], options: DataOptions) -> np.ndarray:
    """`repeats` says how many times over each dataset is wanted."""
    if not options.dataset_weights and set(repeats) == {1}:
        return facts
    parts = [facts[facts["origin"] == number] for number in range(len(repeats))]
    sizes = np.array([len(part) for part in parts]) * repeats
    if options.dataset_weights:
        if not sizes.all():
            raise StropError(
                f"Dataset {sizes.argmin() + 1} has a weight, but no rows are left of it."
            )
        epochs = sizes / options.dataset_weights
        everything = options.stopping_strategy == "all_exhausted"
        sizes = np.array(options.dataset_weights) * (epochs.max() if everything else epochs.min())
    random = np.random.default_rng(options.seed)
    return np.concatenate(
        [
            _resized(part, max(round(size), 1), random)
            for part, size in zip(parts, sizes, strict=True)
        ]
    )


def _resized(part: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    if not len(part):
        return part
    times, extra = divmod(size, len(part))
    some = np.sort(random.choice(len(part), extra, replace=False))
    return np.concatenate([np.tile(part, times), part[some]])
