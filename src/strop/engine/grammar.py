"""Holds a completion to a JSON schema, a regular expression or a grammar, with llguidance."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from strop.data.renderer import Renderer
from strop.engine.text import vocabulary_of
from strop.errors import StropError, first_line
from strop.options import SamplingOptions

# At most one space, after a separator: a model that may write whitespace can do so for ever.
JSON_SPACING: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# llguidance recurses through a schema's references, and a stack that overflows ends the process.
LONGEST_GRAMMAR, STACK_BYTES = 200_000, 1 << 30
_STACK_SETTING = threading.Lock()
_TOKENIZERS = WeakKeyDictionary[Renderer, Any]()


class Constraint:
    """One sequence's place in its grammar."""

    def __init__(self, renderer: Renderer, options: SamplingOptions) -> None:
        (self._name,) = options.constraints
        self._tokenizer = _tokenizer(renderer)
        if len(grammar := _grammar(options)) > LONGEST_GRAMMAR:
            raise StropError(
                f"The {self._name} can't be used: it has over {LONGEST_GRAMMAR:,} characters."
            )
        self._matcher = _compiled(self._tokenizer, grammar)
        self._is_shared = True
        if self._matcher.is_error():
            raise StropError(f"The {self._name} can't be used: {self._cause}")

    def allowed(self, width: int) -> np.ndarray | None:
        """Whether each of `width` tokens may come next. None if the grammar has failed."""
        if self._is_shared:  # copied late, so that a long queue takes no memory
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            return None
        # Rows that only pad the model's head are beyond the bits, and get zeros.
        allowed = np.unpackbits(bits, count=width, bitorder="little").view(bool)
        only = [int(allowed.argmax())] if np.count_nonzero(allowed) == 1 else []
        if only and not self._matcher.is_accepting() and not self._matcher.validate_tokens(only):
            # llguidance forces a special token for text that spells it, and then refuses it.
            spelled = self._tokenizer.greedy_tokenize(self._tokenizer.decode_str(only))
            allowed[only], allowed[spelled[:1]] = False, True
        return allowed

    def consume(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    @property
    def error(self) -> str:
        return f"The {self._name} could not be followed: {self._cause}"

    @property
    def _cause(self) -> str:
        return first_line(ValueError(self._matcher.get_error()))[:300]


def json_rule(schema: dict[str, Any]) -> str:
    """A schema as part of a grammar in Lark."""
    return f"%json {json.dumps(schema | {'x-guidance': JSON_SPACING})}"


def _grammar(options: SamplingOptions) -> str:
    """llguidance resolves a `$ref` inside its schema only: it has no means to fetch one."""
    from llguidance import LLMatcher

    try:
        if options.json_schema is not None:
            schema = json.dumps(options.json_schema, allow_nan=False)
            return LLMatcher.grammar_from_json_schema(schema, overrides=JSON_SPACING)
        if options.regex is not None:
            return LLMatcher.grammar_from_regex(options.regex)
        return LLMatcher.grammar_from_lark(options.grammar or "")
    except (ValueError, TypeError, RecursionError) as error:
        cause = first_line(error)
        raise StropError(f"The {options.constraints[0]} can't be used: {cause}") from None


@lru_cache(maxsize=16)
def _compiled(tokenizer: Any, grammar: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    def compile_and_try() -> Any:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        return matcher

    with ThreadPoolExecutor(1) as pool:
        with _STACK_SETTING:
            usual = threading.stack_size(STACK_BYTES)
            try:
                compiled = pool.submit(compile_and_try)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _tokenizer(renderer: Renderer) -> Any:
    from llguidance.hf import from_tokenizer

    if renderer not in _TOKENIZERS:
        try:
            size = vocabulary_of(renderer).size
            _TOKENIZERS[renderer] = from_tokenizer(renderer.tokenizer, size, renderer.stop_ids)
        except ValueError as error:
            cause = first_line(error)
            raise StropError(f"This model's tokenizer can't follow a grammar: {cause}") from None
    return _TOKENIZERS[renderer]
