"""Hidden states to log-probs. Logits exist only for loss tokens, a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from strop.kernels import Kernels
from strop.kernels.transfers import to_device
from strop.model.distribution import History, keep_likeliest, penalize
from strop.model.projection import Projection, WeightVersion, is_plain_linear
from strop.model.token_rows import replace_logits, token_rows
from strop.stream import Stream

# A CPU's chunk stays in its cache. A GPU's is large enough to be worth reading the weights for.
CHUNK_LOGITS, GPU_CHUNK_LOGITS = 6_000_000, 2**27
FEWEST_CHUNK_ROWS = 64
KEEP_ALL = 2**30


@dataclass(frozen=True)
class Targets:
    """The distinct predictions that a Stream's samples need."""

    rows: np.ndarray  # the Stream's token that makes each prediction
    token_ids: np.ndarray
    temperature: np.ndarray
    kept: np.ndarray
    histories: list[History | None]

    def __getitem__(self, part: slice) -> "Targets":
        return Targets(*(values[part] for values in vars(self).values()))


def find_targets(stream: Stream) -> tuple[Targets, np.ndarray]:
    """The targets, and which of them each loss token is. Shared answers are scored once."""
    token_ids, owners, temperature, kept = [], [], [], []
    histories: list[History | None] = []
    for number, sample in enumerate(stream.samples, start=1):
        indices, sampled = sample.loss_indices, sample.sampled
        token_ids.append(sample.token_ids[indices])
        owners.append(np.full(len(indices), number if sampled else 0))
        temperature.append(np.full(len(indices), sampled.options.temperature if sampled else 1))
        kept.append(sampled.kept if sampled else np.full(len(indices), KEEP_ALL))
        if sampled and sampled.options.depends_on_history:
            # In an episode, each turn was sampled with all before it as its prompt.
            starts = np.maximum.accumulate(np.where(np.diff(indices, prepend=-2) > 1, indices, 0))
            turns = zip(indices, starts, strict=True)
            histories += [History(sampled.options, sample.token_ids[:i], at) for i, at in turns]
        else:
            histories += [None] * len(indices)
    keys = np.stack([stream.predictors, np.concatenate(token_ids), np.concatenate(owners)])
    keys, firsts, which = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    settings = np.concatenate(temperature).astype(np.float32)[firsts], np.concatenate(kept)[firsts]
    return Targets(keys[0], keys[1], *settings, [histories[i] for i in firsts]), which.ravel()


class Head:
    def __init__(
        self, network: Any, kernels: Kernels, version: WeightVersion, bypass: bool = False
    ) -> None:
        """With `bypass`, the decoder's output is the logits already."""
        self.kernels, config = kernels, network.config.get_text_config()
        self.project: Callable[[Tensor], Tensor] = torch.clone
        self.scale, self.softcap, self.trainable = 1.0, 0.0, False
        chunk = GPU_CHUNK_LOGITS if network.device.type == "cuda" else CHUNK_LOGITS
        self.chunk_rows = max(FEWEST_CHUNK_ROWS, chunk // config.vocab_size)
        self.token_rows = None if bypass else token_rows(network.get_output_embeddings())
        if bypass:
            return
        layer = self.token_rows.base if self.token_rows else network.get_output_embeddings()
        self.project = layer
        if is_plain_linear(layer):
            self.project = Projection([layer], kernels, version, hasattr(network, "is_sharded"))
        self.scale = (getattr(config, "logit_scale", None) or 1) / getattr(
            config, "logits_scaling", 1
        )
        self.softcap = getattr(config, "final_logit_softcapping", None) or 0.0
        self.trainable = any(parameter.requires_grad for parameter in layer.parameters())
        if self.trainable:
            self.chunk_rows *= 4  # each chunk also pays for a whole weight gradient
        self.trainable |= bool(self.token_rows and self.token_rows.rows.requires_grad)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._products(hidden).float()
        if self.token_rows:
            logits = replace_logits(logits, hidden, self.token_rows)
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def logprobs(self, hidden: Tensor, targets: Targets, stop_ids: list[int]) -> Tensor:
        chunks, end = [], 0
        parts = hidden.chunk(max(-(-len(hidden) // self.chunk_rows), 1))
        for part in parts:
            chosen, end = targets[end : end + len(part)], end + len(part)
            # The last chunk's backward pass comes first, so keeping its logits costs no memory.
            if not torch.is_grad_enabled() or (self.trainable and part is parts[-1]):
                chunks.append(self._logprobs(part, chosen, stop_ids))
            elif self.trainable:
                chunks.append(
                    checkpoint(self._logprobs, part, chosen, stop_ids, use_reentrant=False)
                )
            else:
                # A log-prob depends on its own row only. So its slope can be taken now and scaled
                # later, and the logits are neither kept nor computed again.
                leaf = part.detach().requires_grad_()
                logprobs = self._logprobs(leaf, chosen, stop_ids, only_summed=True)
                (slope,) = torch.autograd.grad(logprobs.sum(), leaf)
                chunks.append(logprobs.detach() + ((part - part.detach()).float() * slope).sum(-1))
        return torch.cat(chunks)

    def _products(self, hidden: Tensor) -> Tensor:
        """GPT-2's logits are near -100, where bf16 has steps of 0.5."""
        is_own = isinstance(self.project, Projection)
        return self.project(self.project.widened(hidden) if is_own else hidden)  # type: ignore[attr-defined]

    def _logprobs(
        self, hidden: Tensor, targets: Targets, stop_ids: list[int], only_summed: bool = False
    ) -> Tensor:
        token_ids = to_device(targets.token_ids, hidden.device)
        is_plain = not (self.token_rows or self.softcap or any(targets.histories))
        if is_plain and self.scale == 1 and hidden.dtype is torch.bfloat16:
            logits = self._products(hidden)  # the kernel widens them; fp16's gradients would vanish
        else:
            logits = penalize(self.logits(hidden), targets.histories, stop_ids)
        logits = keep_likeliest(logits, targets.kept, token_ids)
        temperature = to_device(targets.temperature, hidden.device)
        return _TargetLogprobs.apply(self.kernels, only_summed, logits, token_ids, temperature)


class _TargetLogprobs(torch.autograd.Function):
    """Uses up its logits: their memory becomes the gradient."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, only_summed: bool, *inputs: Tensor) -> Tensor:
        """If they are `only_summed`, the backward pass needs no scaling."""
        logits, *targets = inputs
        logprobs, slope = kernels.target_logprobs(logits.detach(), *targets)
        ctx.save_for_backward(slope)
        ctx.only_summed = only_summed
        return logprobs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (slope,) = ctx.saved_tensors
        return (
            None,
            None,
            slope if ctx.only_summed else slope.mul_(gradients[0][:, None]),
            None,
            None,
        )
