import math

import pytest

from strop import StropError
from strop.engine import Completion
from strop.rl.accuracy import accuracy, is_correct
from strop.rl.advantages import group_advantages
from strop.rl.reward_functions import load_reward_functions
from strop.rl.scoring import Scorer
from support import prepare, sums

WORKED = "He buys 20 * 50 = <<20*50=1000>>1000 nails in 2 days.\n#### 1,000"


@pytest.mark.parametrize(
    ("completion", "solution"),
    [
        (WORKED, WORKED),
        ("1000", WORKED),
        ("The answer is 42, since 42 - 25 = 17.", "42"),
        ("To find the answer: add 17 and 25 to get 42", "42"),
        ("The answer is Paris. It is big.", "Paris"),
        ("The answer is (B).", "B"),
        ("\\boxed{\\text{B}}", "B"),
        ("So \\(\\boxed{10,\\!000 \\text{ km}}\\)", "10000"),
        ("So \\boxed{\\frac{\\sqrt{3}}{2}}", "\\frac{\\sqrt{3}}{2}"),
        ("#### 1000. That took 2 days.", WORKED),
        ("#### 1. Multiply\n20 * 50\n#### 1000", WORKED),
        ("So he pays $1,000.00 in all.", WORKED),
        ("#### 1000 nails in 2 days\nHope that helps with part 3!", WORKED),
        ("#### Step 1\n20 * 50\n#### Step 2\nThat makes 1000.", WORKED),
        ("#### Result\nThe answer is **1000**, after 2 days.", WORKED),
        ("The answer is 20 * 50 = 1000. Check: 1000 / 50 = 20.", WORKED),
        ("Thus $\\boxed{1{,}000}$ for 2 days", 1000),
        ("<think>Is it 5? #### 5</think><answer>\n1000\n</answer>", "1000"),
        ("5 - 8 = -3", "#### -3"),
        ("It falls by \N{MINUS SIGN}3.", -3),
        ("A loss: -$3", "-3"),
        ("10-3", "3"),
        ("\\boxed{\\frac{1}{2}}", 0.5),
        (".5", "1/2"),
        ("0.00001", 1e-5),
        ("42", "42 apples"),
        ("Answer: paris.", "Paris"),
        ("\\boxed{2\\sqrt{3}}", "So it is \\boxed{2 \\sqrt{3}}."),
    ],
)
def test_right_answers(completion, solution):
    assert is_correct(completion, solution)


@pytest.mark.parametrize(
    ("completion", "solution"),
    [
        ("", WORKED),
        ("\\boxed{2\\sqrt{3}}", "2"),
        ("\\boxed{\\sqrt{2}}", "2"),
        ("\\boxed{2^{10}}", "2"),
        ("\\boxed{\\frac{\\pi}{2}}", "2"),
        ("\\boxed{1\\frac{1}{2}}", "5.5"),
        ("\\boxed{" * 500, "2"),
        ("100", WORKED),
        ("1000 is not it: 999", WORKED),
        ("998, 999, 1000", WORKED),
        ("999 or 1000", WORKED),
        ("998\n999\n1000", WORKED),
        ("#### 1000, 999, 998", WORKED),
        ("#### 999\n#### 1000", WORKED),
        ("\\boxed{1000} or \\boxed{999}", WORKED),
        ("The answer is 999. The answer is 1000.", WORKED),
        ("1000 in all.\n#### 2", WORKED),
        ("3", "-3"),
        ("1/0", "1"),
        ("3", "\\sqrt{3}"),
        ("5", "5x"),
        ("Paris or Rome", "Paris"),
        ("9" * 5000, "9"),
        ("1" + ",000" * 3000, "1"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_answers_and_lists_of_guesses(completion, solution):
    assert not is_correct(completion, solution)


def test_accuracy_takes_text_or_messages():
    assert accuracy(["4", [{"role": "assistant", "content": "5"}]], solution=["4", "4"]) == [1, 0]


def test_advantages():
    assert group_advantages([0.35] * 8) == [0] * 8
    assert group_advantages([0.1 + 0.2, 0.3]) == [0, 0]
    assert group_advantages([1, None, 3, 2]) == pytest.approx([-1, None, 1, 0], abs=2e-4)
    assert group_advantages([None, 5]) == [None, 0]
    assert group_advantages([None, None]) == [None, None]


@pytest.fixture
def score(llama):
    data = prepare(llama, sums(2), stage="grpo")[0]
    rows = [example.conversation for example in data.train]
    groups = [[Completion(text, [], [], "stop", [], 0) for text in pair] for pair in ("ab", "cd")]
    return lambda *functions: Scorer(load_reward_functions(list(functions)), data).score(
        rows, groups
    )


def test_accuracy_refuses_a_row_without_an_answer_before_training(llama):
    data = prepare(llama, [*sums(2), {"question": "Why?"}], stage="grpo")[0]
    with pytest.raises(StropError, match="row 2: accuracy needs"):
        Scorer(load_reward_functions(["accuracy"]), data)


def test_none_never_becomes_zero(score):
    scores = score(lambda: [1, None, 3, math.nan], lambda: [None, None, 10, 20])
    assert scores.totals == [1, None, 13, None]
    assert scores.means() == {"reward": 7, "reward/<lambda>": 2, "reward/<lambda>_2": 15}


def test_a_reward_that_edits_its_arguments_harms_no_other(score):
    def vandal(completions, solution):
        completions.reverse()
        solution.clear()
        return [0] * 4

    assert score(
        vandal, lambda completions, solution: [c == "a" and solution[0] == "0" for c in completions]
    ).totals == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda completions: [1 / (c != "d") for c in completions],
            "row 1 .completion 'd'. with ZeroDivision",
        ),
        (lambda: 1.0, "a list of 4 numbers"),
        (lambda: [1.0], "a list of 4 numbers"),
        (lambda: [1, 1, "1", 1], "returned '1' for row 1"),
        (lambda: [math.inf] * 4, "not a finite number"),
        (lambda completions, gold: [], "'gold'.*It can take: question, answer"),
        ("acuracy", "Did you mean 'accuracy'"),
        ("absent.py:reward", "no Python file"),
        (f"{__file__}:scoer", "Did you mean 'score'"),
    ],
)
def test_bad_rewards(score, function, message):
    with pytest.raises(StropError, match=message):
        score(function)
