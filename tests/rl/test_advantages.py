import numpy as np
import pytest

from strop.rl.advantages import group_advantages

GROUPS = [[1, 0, 0, None], [3, 3, 3, 3]]


@pytest.mark.parametrize(
    ("estimator", "scale", "best"),
    [
        ("grpo", "group", (2 / 3) / (np.std([1, 0, 0], ddof=1) + 1e-4)),
        ("grpo", "batch", (2 / 3) / (np.std([1, 0, 0, 3, 3, 3, 3], ddof=1) + 1e-4)),
        ("grpo", "none", 2 / 3),
        ("rloo", "none", 1),
        ("reinforce_plus_plus", "batch", (2 / 3) / (np.sqrt(6 / 9 / 6) + 1e-4)),
    ],
)
def test_estimators(estimator, scale, best):
    first, second = group_advantages(GROUPS, estimator, scale)
    assert first == pytest.approx([best, -best / 2, -best / 2, None])
    assert second == [0] * 4


def test_rounding_is_no_signal():
    assert group_advantages([[0.35] * 8, [0.1 + 0.2, 0.3]]) == [[0] * 8, [0, 0]]
    assert group_advantages([[None, 5], [None, None]]) == [[None, 0], [None, None]]


def test_single_completions_are_compared_with_the_batch():
    assert group_advantages([[1], [3]], "reinforce_plus_plus", "none") == [[-1], [1]]
