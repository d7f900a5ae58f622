import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from strop.inference import intervals
from strop.inference.measures import measure, pass_rates
from strop.inference.metrics import ROUGES, rouge_l, words


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        ("The cat sat on the mat.", "the cat is on the mat", (5 / 6, 3 / 5, 5 / 6)),
        ("the the the", "the cat", (2 / 5, 0, 2 / 5)),
        ("c b a", "a b c", (1, 0, 1 / 3)),
        ("我喜欢猫。", "我很喜欢狗", (6 / 9, 2 / 7, 6 / 9)),
        ("", "a b", (0, 0, 0)),
    ],
)
def test_rouge_equals_worked_examples(response, reference, expected):
    found = [measure(words(response), words(reference)) for measure in ROUGES.values()]
    assert found == pytest.approx(expected)


def test_words_in_other_scripts():
    assert words("用GPT-4写, Ｏｋ") == ["用", "gpt", "4", "写", "ok"]  # noqa: RUF001
    assert words("Café नमस्ते 안녕 ねこ") == ["café", "नमस्ते", "안녕", "ね", "こ"]


@given(st.text("abc", max_size=80), st.text("abc", min_size=1, max_size=80))
def test_rouge_l_equals_the_plain_table(one, other):
    table = np.zeros((len(one) + 1, len(other) + 1))
    for i, j in np.ndindex(len(one), len(other)):
        matched = table[i, j] + (one[i] == other[j])
        table[i + 1, j + 1] = max(matched, table[i, j + 1], table[i + 1, j])
    assert rouge_l(one, other) == pytest.approx(2 * table[-1, -1] / (len(one) + len(other)))


def test_pass_at_k_is_the_mean_over_all_subsets():
    passed = [1, 0, 0, 1, 0, 0, 0]
    for k in range(1, 8):
        expected = np.mean([any(subset) for subset in combinations(passed, k)])
        assert intervals.pass_at(k, 7, 2) == pytest.approx(expected)


def test_pass_at_k_leaves_out_rows_with_too_few_scores():
    grades = np.array([[1, 0, 0], [1, np.nan, 0], [np.nan] * 3])
    rates = {k: own for k, [own] in pass_rates([grades], [], 1.0)}
    np.testing.assert_allclose(rates[2], [2 / 3, 1, np.nan])
    np.testing.assert_allclose(rates[3], [1, np.nan, np.nan])
    assert not list(pass_rates([grades / 2], [], 1.0))


@pytest.mark.parametrize("count", [2, 3, 10, 100_000])
def test_intervals_equal_scipys(count):
    own, other = np.random.default_rng(0).normal(size=(2, count))
    expected = stats.ttest_1samp(own, 0).confidence_interval()
    assert intervals.mean(own)[1:] == pytest.approx(expected, rel=1e-5)
    expected = stats.ttest_rel(own, other).confidence_interval()
    assert intervals.difference(own, other)[1:] == pytest.approx(expected, rel=1e-5)
    for hits in (0, 1, count):
        expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
        assert intervals.mean(np.arange(count) < hits)[1:] == pytest.approx(expected, abs=1e-9)


def test_the_other_intervals_cover_the_truth_95_times_in_100():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        draws = random.random(80)
        tokens = random.integers(1, 50, 80)
        rates = random.normal(2, 0.3, 80)
        own, other = (
            (rates * tokens, tokens),
            ((rates + random.normal(0.1, 0.1, 80)) * tokens, tokens),
        )
        cases = [
            (intervals.difference(1.0 * (draws < 0.6), 1.0 * (abs(draws - 0.45) < 0.25)), 0.1),
            (intervals.perplexity(*own), math.exp(2)),
            (intervals.perplexity_difference(own, other), math.exp(2) - math.exp(2.1)),
        ]
        covered.append([found.low <= truth <= found.high for found, truth in cases])
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.03)


def test_models_are_compared_on_the_rows_that_both_have():
    found = measure(np.array([1, 1, np.nan, 0, 1]), np.array([0, np.nan, 1, 1, 0]))
    assert (found.rows, found.left_out, found.better, found.worse) == (3, 2, 2, 1)
    assert (found.model.value, found.base.value) == pytest.approx((2 / 3, 1 / 3))
    assert measure(np.array([np.nan])).model is None
    assert measure(np.array([0.5])).model == (0.5, None, None)
