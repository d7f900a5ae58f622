"""From rewards to how much better than expected each completion, or each token, was."""

import numpy as np

Rewards = list[float | None]  # of one prompt's completions; those without one stay out


def differs(rewards: Rewards) -> bool:
    """Equal rewards can differ from their own mean by rounding, which must not become a signal."""
    known = _known(rewards)
    return len(known) > 1 and bool(np.ptp(known) > 1e-12 * np.abs(known).max())


def group_advantages(
    groups: list[Rewards], estimator: str = "grpo", scale: str = "group"
) -> list[Rewards]:
    everything = [reward for group in groups for reward in group]
    if all(len(group) == 1 for group in groups):  # then the batch is all that there is to compare
        centred = [[value] for value in _centred(everything, estimator)]
    else:
        centred = [_centred(group, estimator) for group in groups]
    if scale == "none":
        return centred
    if estimator == "reinforce_plus_plus":
        everything = [value for group in centred for value in group]
    spreads = (
        [_spread(group) for group in groups]
        if scale == "group"
        else [_spread(everything)] * len(groups)
    )
    return [
        [value and value / spread for value in group]
        for group, spread in zip(centred, spreads, strict=True)
    ]


def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """GAE over the tokens that the model wrote. What came between them takes no time."""
    surprises = rewards + gamma * np.append(values[1:], 0) - values
    advantages, ahead = np.empty(len(rewards)), 0.0
    for index in reversed(range(len(rewards))):
        advantages[index] = ahead = surprises[index] + gamma * lam * ahead
    return advantages


def whitened(arrays: list[np.ndarray], keep_mean: bool = False) -> list[np.ndarray]:
    joined = np.concatenate(arrays)
    mean, spread = joined.mean(), np.sqrt(joined.var(ddof=len(joined) > 1) + 1e-8)
    return [(array - mean) / spread + mean * keep_mean for array in arrays]


def _centred(rewards: Rewards, estimator: str) -> Rewards:
    if not differs(rewards):
        return [None if reward is None else 0.0 for reward in rewards]
    known = _known(rewards)
    factor = len(known) / (len(known) - 1) if estimator == "rloo" else 1  # the others' mean
    return [None if reward is None else float(reward - known.mean()) * factor for reward in rewards]


def _spread(rewards: Rewards) -> float:
    return float(_known(rewards).std(ddof=1)) + 1e-4 if differs(rewards) else 1.0


def _known(rewards: Rewards) -> np.ndarray:
    return np.array([reward for reward in rewards if reward is not None])
