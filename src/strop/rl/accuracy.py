"""Whether a completion's final answer is the solution's."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from numbers import Integral
from typing import Any

from strop.data.templates.calls import split_reasoning
from strop.errors import StropError

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})(?:\.\d{1,100})?|(?<![\w.])\.\d{1,100})"
# A hyphen right after a number or a word is a dash or a subtraction, not a sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?{_DIGITS}(?:/[1-9]\d{{0,100}})?")
_LIST_SEPARATOR = re.compile(r"(?:[\s,;|$%*]|\bor\b|\band\b|\bmaybe\b)+", re.IGNORECASE)
_BRACED = reduce(lambda inner, _: rf"(?:[^{{}}]|\{{{inner}\}})*+", range(5), "[^{}]*")
# LaTeX that changes only how an answer looks.
_SPELLINGS = [
    (re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}"), r"\1"),
    (re.compile(r"(?<!\\)\\[()\[\]]"), "$"),
    (re.compile(r"\\[!,]|\\left|\\right\b|\^\{?\\circ\}?|\\(?=[$%])"), ""),
    (re.compile(r"\{,\}"), ","),
    (re.compile("\N{MINUS SIGN}"), "-"),
]
_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# math-verify would read a word as a product of letters, and a date as a subtraction.
_NO_FORMULA = re.compile(
    r"(?<![\\a-zA-Z])(?<!begin\{)(?<!end\{)(?!sqrt|sin|cos|tan|log|exp)[a-zA-Z]{4}"
    r"|(?<![\\a-zA-Z])[A-Z][a-zA-Z]?\d|\d[-/:.]\d+[-/:.]\d|\b(?:or|and|is)\b"
)
_INLINE = re.compile(r"\$+([^$]+)\$+")
# Ways to mark an answer, the most explicit first.
_MARKS = [
    re.compile(r"####\s*((?:(?!####).)+)"),
    re.compile(rf"\\boxed\{{({_BRACED})\}}"),
    re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL),
    re.compile(
        r"(?:\banswer is\b:?|(?<!the )\banswer\**:)\**\s*((?:(?!\banswer(?: is|:)).)+)",
        re.IGNORECASE,
    ),
]
# Markdown's `#### Step 1` and `#### 1. Plan` are not answers.
_HEADING = re.compile(r"#### *(?:step\b|\d+\. +[*a-z]).*(?=\n\s*\S)", re.IGNORECASE)


def solution_text(solution: Any, reward: str) -> str:
    if isinstance(solution, float):
        return f"{Decimal(str(solution)):f}"
    if not isinstance(solution, str | Integral) or not str(solution).strip():
        raise StropError(
            f"{reward} needs text or a number as 'answer' or 'solution', not {solution!r:.60}."
        )
    return str(solution)


def is_correct(completion: str, solution: str, same_expression: Callable[[str, str], bool]) -> bool:
    """`same_expression` is slow, so it is asked only about formulas that differ as text."""
    completion, solution = _simplify(completion), _simplify(solution)
    verdict = _plain_verdict(*(_FRACTION.sub(r"\1/\2", text) for text in (completion, solution)))
    if verdict is not None:
        return verdict
    [*_, gold] = _formulas(_marked(solution) or [solution])
    answers = _formulas(_marked(completion) or [completion])
    if not re.search(r"[\d\\^+=]", gold) or any(map(_NO_FORMULA.search, [gold, *answers])):
        return False
    return all(answer and same_expression(gold, answer) for answer in dict.fromkeys(answers))


def _plain_verdict(completion: str, solution: str) -> bool | None:
    """None if comparing numbers or text does not settle it."""
    gold = (_marked(solution) or [solution])[-1]
    marked = _marked(completion)
    if len(numbers := list(_NUMBER.finditer(gold))) == 1 and _is_quantity(gold, numbers[0]):
        marked = [answer for answer in marked if _NUMBER.search(answer)]
        guesses = (
            set().union(*map(_stated_numbers, marked)) if marked else _last_numbers(completion)
        )
        if marked and not all(map(_stated_numbers, marked)):
            return None
        return guesses == {_value(numbers[0][0])}
    # An explanation may follow a marked answer, in further sentences.
    stated = [{_words(answer), _words(answer.split(". ")[0])} for answer in marked]
    return all(_words(gold) in readings for readings in stated or [{_words(completion)}]) or None


def _formulas(answers: list[str]) -> list[str]:
    """Where an answer is prose, every formula in its first sentence is a guess."""
    sentences = [answer.strip().split(". ")[0] for answer in answers]
    return [f.strip(" .*\n") for text in sentences for f in _INLINE.findall(text) or [text]]


def _simplify(text: str) -> str:
    text = _HEADING.sub("", split_reasoning(text)[1])
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _marked(text: str) -> list[str]:
    """The answers under the most explicit mark."""
    for mark in _MARKS:
        answers = mark.findall(text)
        if mark is _MARKS[0] and any(other.search(text) for other in _MARKS[1:]):
            answers = [answer for answer in answers if _NUMBER.search(answer)]
        if answers:
            return answers
    return []


def _is_quantity(gold: str, number: re.Match[str]) -> bool:
    """`$5` and `5 apples` are; `5x`, `\\sqrt{5}` and `H2O` are not."""
    before, after = gold[: number.start()], gold[number.end() :]
    return bool(
        re.fullmatch(r"[\s$€£*]*", before) and re.fullmatch(r"[%$*.]*(\s[a-zA-Z\s.]*)?", after)
    )


def _stated_numbers(answer: str) -> set[Fraction]:
    """What a marked answer starts with, or what its working ends in."""
    sentence = re.split(r"\.\s|\(|\b(?:since|because|as)\b", answer.lstrip("( "))[0]
    text = sentence.rpartition("=")[2] if _NUMBER.search(sentence) else answer
    return _listed(text, list(_NUMBER.finditer(text)))


def _last_numbers(text: str) -> set[Fraction]:
    return _listed(text, list(_NUMBER.finditer(text))[::-1])


def _listed(text: str, numbers: list[re.Match[str]]) -> set[Fraction]:
    """The first of `numbers`, and those that are listed beside it as further guesses."""
    if not numbers:
        return set()
    before, after = text[: numbers[0].start()], text[numbers[0].end() :]
    if before.endswith(("{", "^", "√")) or after.lstrip(" ").startswith(("\\", "^", "√", "π")):
        return set()  # it is only a part of a formula
    values = {_value(numbers[0][0])}
    for one, other in pairwise(numbers):
        between = text[min(one.end(), other.end()) : max(one.start(), other.start())]
        if not _LIST_SEPARATOR.fullmatch(between):
            break
        values.add(_value(other[0]))
    return values


def _value(number: str) -> Fraction:
    numerator, _, denominator = re.sub(r"[,$]", "", number).partition("/")
    return Fraction(Decimal(numerator)) / int(denominator or 1)


def _words(text: str) -> str:
    word = "".join(text.split()).strip(".*$\"'").casefold()
    return word[1:-1] if re.fullmatch(r"\(\w\)", word) else word
