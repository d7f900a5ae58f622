import pytest

from strop.data.conversation import Conversation
from strop.rl.episode import Episode
from strop.rl.rewards.answers import Accuracy
from support import train_options

WORKED = "He buys 20 * 50 = <<20*50=1000>>1000 nails in 2 days.\n#### 1,000"


@pytest.fixture(scope="module")
def is_correct():
    accuracy = Accuracy(train_options("unused"))
    return lambda completion, gold: accuracy(Conversation([], solution=gold), Episode(completion))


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
        ("\\boxed{\\sqrt{12}}", "2\\sqrt{3}"),
        ("\\boxed{2^{10}}", 1024),
        ("\\boxed{1\\frac{1}{2}}", "1.5"),
        ("\\boxed{\\frac{1}{2}\\pi}", "\\frac{\\pi}{2}"),
        ("The answer is $1 + x^2$. It has no roots.", "$x^2+1$"),
        ("So it is \\(1 + x\\) in all", "x+1"),
        ("So it is \\(5\\) in all", "\\[5\\]"),
        ("So we get $(x+1)^2$", "x^2 + 2x + 1"),
        ("<answer>\\{2, 1\\}</answer>", "\\{1,2\\}"),
        ("\\boxed{\\left[0, \\frac{1}{2}\\right)}", "[0, 0.5)"),
    ],
)
def test_right_answers(is_correct, completion, solution):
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
        ("\\boxed{x+2}", "x+1"),
        ("\\boxed{x+2} or \\boxed{1+x}", "x+1"),
        ("The answer is $x+2$ or $1+x$", "x+1"),
        ("\\boxed{(2, 1)}", "(1, 2)"),
        ("\\boxed{}", "x+1"),
        ("\\boxed{2014}", "2020-01-05"),
        ("\\boxed{silent}", "listen"),
        ("\\boxed{O2H}", "H2O"),
        ("Paris or Rome", "Paris"),
        ("9" * 5000, "9"),
        ("1" + ",000" * 3000, "1"),
    ],
    ids=lambda value: value[:30],
)
def test_wrong_answers_and_lists_of_guesses(is_correct, completion, solution):
    assert not is_correct(completion, solution)
