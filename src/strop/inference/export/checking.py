"""Compares what the stored weights say about a fixed text with what the tuned model says."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from strop.console import say
from strop.data.renderer import Renderer
from strop.errors import StropError

_QUESTION = {"role": "user", "content": "Who are you? What is 17 + 25? Show it in Python."}
_ANSWER = "I am an assistant, and the sum is 42:\n\n```python\nprint(17 + 25)\n```\n你好, merci!"
_MOST_TOKENS, _MOST_ADDED = 160, 32
ROUNDING = 1e-4  # of the outputs' size: what fp32 arithmetic can account for
AFFORDABLE = 0.1  # of the effect of tuning: what `auto` lets a smaller type cost
# Errors beyond these shares of the outputs' size are faults, not rounding.
_LIMITS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.1, "q8_0": 0.2, "q4_k_m": 0.6}


class Fidelity(NamedTuple):
    storage: str
    error: float  # these two are root mean squares, of logits or scores
    effect: float | None  # None if the model that tuning started from is not known

    def summary(self) -> str:
        start = f"Read back, its outputs are {self.error:.2g} from the source model's"
        return f"{start}, which tuning moved by {self.effect:.2g}." if self.effect else f"{start}."


@dataclass
class Probe:
    token_ids: Tensor
    tuned: Tensor = field(init=False)
    starts: list[Tensor] = field(default_factory=list)  # of the models that tuning started from

    @staticmethod
    def of(renderer: Renderer) -> "Probe":
        ids = renderer.prompt_ids([_QUESTION]) + renderer.text_ids(_ANSWER)
        ids += sorted(renderer.tokenizer.added_tokens_decoder)[-_MOST_ADDED:]  # rows may be trained
        return Probe(torch.tensor([ids[-min(_MOST_TOKENS, renderer.context_length) :]]))

    @torch.no_grad()
    def outputs(self, network: Any, head: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """For each token, the scores of a head, or else the logits less their mean."""
        # Not `vocabulary_size`, whose look at the embeddings would round them once more.
        ids = self.token_ids.clamp(max=network.config.get_text_config().vocab_size - 1)
        if head:
            return head(network.base_model(input_ids=ids, use_cache=False).last_hidden_state[0])
        logits = network(input_ids=ids, use_cache=False).logits[0]
        return logits - logits.mean(-1, keepdim=True)

    @property
    def effect(self) -> float | None:
        """How far tuning moved the outputs. Of several stages, the smallest that did counts."""
        effects = [_distance(self.tuned, start) for start in self.starts]
        return min(filter(None, effects), default=0.0) if effects else None

    def is_affordable(self, network: Any, storage: str, head: Any = None) -> bool:
        """Whether rounding the weights to this type would keep what was trained."""
        rounded = self._outputs_if_stored(network, getattr(torch, storage), head)
        error, effect = _distance(rounded, self.tuned), self.effect
        if error <= min(self._limit(storage), AFFORDABLE * effect if effect else torch.inf):
            return True
        if effect:
            say(
                f"{storage} would move the outputs by {error:.2g}, and tuning moved them by only "
                f"{effect:.2g}: the weights stay in float32."
            )
        return False

    def check(self, found: Tensor, storage: str) -> Fidelity:
        error = _distance(found, self.tuned)
        if found.shape != self.tuned.shape or not error <= self._limit(storage):
            raise StropError(
                f"The export failed its check: read back in {storage}, its outputs are {error:.2g} "
                "from the source model's. Nothing was written."
            )
        floor = ROUNDING * _size(self.tuned)
        if any(
            _distance(start, self.tuned) > floor and _distance(start, found) <= error
            for start in self.starts
        ):
            problem = f"In {storage}, the model is no nearer to the tuned one than to its base"
            if not storage.startswith("q"):  # quantization adds noise, where this drops the update
                raise StropError(f"{problem}. Leave the type at auto. Nothing was written.")
            say(f"{problem}: quantization changes it more than tuning did.")
        return Fidelity(storage, error, self.effect)

    def _limit(self, storage: str) -> float:
        return _LIMITS[storage] * _size(self.tuned)

    def _outputs_if_stored(self, network: Any, dtype: torch.dtype, head: Any) -> Tensor:
        """Each weight is rounded as it is read, so there is no second copy of the model."""
        owned = [(m, n) for m in network.modules() for n, _ in m.named_parameters(recurse=False)]
        for module, name in owned:
            parametrize.register_parametrization(module, name, _Rounding(dtype), unsafe=True)
        try:
            return self.outputs(network, head)
        finally:
            for module, name in owned:
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)


@torch.no_grad()
def check_pooling(classifier: Any, inputs: list[list[int]]) -> None:
    """Transformers chooses the token that gives the scores. Strop trained the last one."""
    for ids in inputs:
        last = Probe(torch.tensor([ids])).outputs(classifier, classifier.score)[-1:]
        pooled = classifier(input_ids=torch.tensor([ids]), use_cache=False).logits
        if not _distance(pooled, last) <= _LIMITS["float32"] * _size(last):
            raise StropError(
                "The export failed its check: Transformers would not score an input's last token. "
                "Nothing was written."
            )


class _Rounding(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.stored).to(weight.dtype)


def _size(outputs: Tensor) -> float:
    return outputs.square().mean().sqrt().item()


def _distance(first: Tensor, second: Tensor) -> float:
    """Over the tokens that both models have."""
    width = min(first.shape[1], second.shape[1])
    return _size(first[:, :width] - second[:, :width])
