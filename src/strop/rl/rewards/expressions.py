"""Compares formulas with math-verify. Only a Worker imports this, and keeps the time."""

import logging
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off


def same_expression(gold: str, answer: str) -> bool:
    return verify(_parsed(gold), _parsed(answer), timeout_seconds=None)


def _parsed(latex: str) -> list[Any]:
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)


same_expression("x + 1", "1 + x")  # builds the parser's tables before any deadline runs
