"""One completion, from request to result."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from strop.data.renderer import Renderer
from strop.engine.grammar import Constraint
from strop.engine.text import TextStream, vocabulary_of
from strop.errors import StropError
from strop.options import SamplingOptions

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    options: SamplingOptions


@dataclass(frozen=True)
class Completion:
    text: str  # without the EOS token, or from a stop string on
    token_ids: list[int]  # all that were sampled
    logprobs: list[float]  # under the distribution that each token was drawn from
    finish_reason: FinishReason
    kept: list[int] = field(repr=False)  # how many tokens each was drawn from
    weight_version: int = field(repr=False)
    # If asked for: at each place the likeliest (token id, log-prob), best first.
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list, repr=False)
    error: str | None = None  # why it could not go on, if its finish_reason is "error"


class Sequence:
    def __init__(
        self, request: Request, index: int, renderer: Renderer, streams_text: bool
    ) -> None:
        """`index` tells apart the completions of one request."""
        self.options, self.renderer = request.options, renderer
        self.token_ids, self.prompt_length = list(request.prompt_ids), len(request.prompt_ids)
        self.max_length = min(
            self.prompt_length + self.options.max_new_tokens, renderer.context_length
        )
        self.logprobs: list[float] = []
        self.kept: list[int] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []
        self.random = _generator(request, index)
        self._uniform: float | None = None
        self.stop_ids = [] if self.options.ignore_eos else renderer.stop_ids
        self.constraint = Constraint(renderer, self.options) if self.options.constraints else None
        self.edits_logits = bool(self.constraint or self.options.logit_bias)
        size = vocabulary_of(renderer).size
        if (highest := max(self.options.logit_bias, default=0)) >= size:
            raise StropError(f"logit_bias has the token id {highest}; the last is {size - 1}.")
        # A constraint describes the text byte for byte, a leading space included.
        continues = bool(self.constraint) or vocabulary_of(renderer).is_open(request.prompt_ids)
        self.text = TextStream(renderer, self.options.stop, continues)
        self.decodes_eagerly = streams_text or bool(self.options.stop)
        self.completion: Completion | None = None
        self.is_abandoned = False  # whether it failed in another process, which may have crashed
        self._taken = 0  # characters
        # The built-in engine's state.
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.offered = 0  # of its pages, for reuse
        self.awaited: int | None = None  # its row in a draw that the device may still be making
        self.drafted = 0  # the same in a draft model's cache
        self.siblings: list[Sequence] = []  # wait for this one's prefill, and then share it

    def uniform(self) -> float:
        """The number that picks its next token. A draw that is thrown away does not use it up."""
        if self._uniform is None:
            self._uniform = self.random.random(dtype=np.float32)
        return self._uniform

    def append(self, token: int, logprob: float, kept: int, weight_version: int) -> None:
        self._uniform = None
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.kept.append(kept)
        stopped = token in self.stop_ids
        full = len(self.token_ids) >= self.max_length
        if not stopped:
            self.text.token_ids.append(token)
        if stopped or full or self.decodes_eagerly:
            may_stop = len(self.logprobs) >= self.options.min_new_tokens
            stopped |= self.text.update(final=stopped or full, may_stop=may_stop)
        if stopped or full:
            self._finish("stop" if stopped else "length", weight_version)
        elif self.constraint and not self.constraint.consume(token):
            self.fail(self.constraint.error, weight_version)

    def take_text(self) -> str:
        """What is safe to show, and has not been taken before."""
        new = (self.completion.text if self.completion else self.text.settled)[self._taken :]
        self._taken += len(new)
        return new

    def fail(self, error: str, weight_version: int) -> None:
        """Ends this sequence with what it has so far. Those beside it go on."""
        self.text.update(final=True, may_stop=False)
        self._finish("error", weight_version, error)

    def _finish(self, reason: FinishReason, weight_version: int, error: str | None = None) -> None:
        self.constraint = None  # its tables can take megabytes
        self.completion = Completion(
            text=self.text.text,
            token_ids=self.token_ids[self.prompt_length :],
            logprobs=self.logprobs,
            finish_reason=reason,
            kept=self.kept,
            weight_version=weight_version,
            top_logprobs=self.top_logprobs,
            error=error,
        )


def _generator(request: Request, index: int) -> np.random.Generator:
    """Depends on the request alone, so neither batching nor preemption changes what is drawn."""
    if request.options.seed is None:
        return np.random.default_rng()
    prompt = hashlib.blake2b(np.array(request.prompt_ids, "<i4").tobytes(), digest_size=16)
    return np.random.default_rng([int.from_bytes(prompt.digest()), index, request.options.seed])
