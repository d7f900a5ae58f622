import numpy as np


def group_advantages(rewards: list[float | None]) -> list[float | None]:
    """Standardizes the rewards of one prompt's completions. Those without one stay out."""
    known = np.array([reward for reward in rewards if reward is not None])
    # Equal rewards can differ from their own mean by rounding, which must not become a signal.
    if len(known) < 2 or np.ptp(known) <= 1e-12 * np.abs(known).max():
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = float(known.mean()), float(known.std(ddof=1)) + 1e-4
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
