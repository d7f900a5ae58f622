"""One completion, from request to result."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from strop.data.renderer import Renderer
from strop.engine.text import TextStream
from strop.options import SamplingOptions


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    options: SamplingOptions


@dataclass(frozen=True)
class Completion:
    text: str  # without the EOS token, or from a stop string on
    token_ids: list[int]  # all that were sampled
    logprobs: list[float]  # under the distribution that each token was drawn from
    finish_reason: Literal["stop", "length"]
    kept: list[int] = field(repr=False)  # how many tokens each was drawn from
    weight_version: int = field(repr=False)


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
        self.random = _generator(request, index)
        self.text = TextStream(renderer, self.options.stop)
        self.decodes_eagerly = streams_text or bool(self.options.stop)
        self.completion: Completion | None = None
        # The built-in engine's state.
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.siblings: list[Sequence] = []  # wait for this one's prefill, and then share it

    def append(self, token: int, logprob: float, kept: int, weight_version: int) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.kept.append(kept)
        stopped = token in self.renderer.stop_ids
        full = len(self.token_ids) >= self.max_length
        if not stopped:
            self.text.token_ids.append(token)
        if stopped or full or self.decodes_eagerly:
            may_stop = len(self.logprobs) >= self.options.min_new_tokens
            stopped |= self.text.update(final=stopped or full, may_stop=may_stop)
        if stopped or full:
            self.completion = Completion(
                text=self.text.text,
                token_ids=self.token_ids[self.prompt_length :],
                logprobs=self.logprobs,
                finish_reason="stop" if stopped else "length",
                kept=self.kept,
                weight_version=weight_version,
            )


def _generator(request: Request, index: int) -> np.random.Generator:
    """Depends on the request alone, so neither batching nor preemption changes what is drawn."""
    if request.options.seed is None:
        return np.random.default_rng()
    prompt = hashlib.blake2b(np.array(request.prompt_ids, "<i4").tobytes(), digest_size=16)
    return np.random.default_rng([int.from_bytes(prompt.digest()), index, request.options.seed])
