"""The protocol of the three paths through a model, and the two that run Transformers' modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, GradientCheckpointingLayer

from strop.errors import StropError
from strop.kernels import Kernels
from strop.kernels.layouts import Attention
from strop.model.attention import Attend, window_of
from strop.model.plugging import plug_projections
from strop.model.projection import WeightVersion
from strop.stream import Stream, build_stream


class UnsupportedError(StropError):
    """This path can't run this model."""


class Decoder(Protocol):
    name: str
    uses_attend: bool  # if not, it shares no prefixes and can't use the built-in engine

    def __call__(
        self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend
    ) -> Tensor:
        """The final hidden states of the tokens at `rows`. The inputs are [tokens]."""

    def checkpoint_activations(self) -> None:
        """From now on, keep only each layer's input for the backward pass."""


def recompute_in_backward(layers: list[Any]) -> None:
    # Transformers' own switch works only in training mode, which would turn dropout on.
    for layer in layers:
        layer.forward = partial(_call_checkpointed, layer.forward)


def _call_checkpointed(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    replayable = partial(copy_context().run, forward, **keywords)  # with this pass's noise
    return checkpoint(replayable, *arguments, use_reentrant=False)


class _ModuleDecoder:
    def __init__(self, network: Any) -> None:
        self.network = network

    def checkpoint_activations(self) -> None:
        modules = self.network.modules()
        recompute_in_backward([m for m in modules if isinstance(m, GradientCheckpointingLayer)])


class AttentionDecoder(_ModuleDecoder):
    """The model's own layers, with Strop's attention and products plugged in."""

    name, uses_attend = "attention", True

    def __init__(self, network: Any, kernels: Kernels, version: WeightVersion) -> None:
        super().__init__(network)
        require_plain_attention(network.config.get_text_config())
        network.set_attn_implementation("strop")
        plug_projections(network, kernels, version)

    def __call__(
        self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend
    ) -> Tensor:
        output = self.network.base_model(
            input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend
        )
        return output.last_hidden_state[0, rows]


@contextmanager
def own_attention(network: Any) -> Iterator[None]:
    """Unplugs Strop's attention, if the model trains with it."""
    plugged = network.config._attn_implementation == "strop"
    if plugged:
        network.set_attn_implementation("eager")
    try:
        yield
    finally:
        if plugged:
            network.set_attn_implementation("strop")


class PaddedDecoder(_ModuleDecoder):
    """The unmodified model on a right-padded batch, with one row for each leaf of the tree."""

    name, uses_attend = "padded", False

    def __init__(self, network: Any, with_head: bool = False) -> None:
        super().__init__(network)
        self.with_head = with_head  # returns logits, for heads that Strop can't reproduce
        # With such RoPE, a longer neighbour would change a leaf's angles.
        self.runs_alone = rope_depends_on_length(network.config.get_text_config())

    def __call__(
        self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend
    ) -> Tensor:
        branch_starts = (torch.nonzero(positions.diff() != 1)[:, 0] + 1).tolist()
        runs = torch.arange(len(positions), device=positions.device).tensor_split(branch_starts)
        leaves = [runs[0]]
        for run in runs[1:]:
            leaves.append(torch.cat([leaves[-1][: positions[run[0]]], run]))
        inputs = [token_ids[leaf] for leaf in leaves]
        batches = [[ids] for ids in inputs] if self.runs_alone else [inputs]
        outputs = [out for ids in batches for out in self._run(pad_sequence(ids, batch_first=True))]
        own_parts = [out[positions[run]] for out, run in zip(outputs, runs, strict=True)]
        return torch.cat(own_parts)[rows]

    def _run(self, batch: Tensor) -> Tensor:
        if self.with_head:
            return self.network(input_ids=batch, use_cache=False).logits
        return self.network.base_model(input_ids=batch, use_cache=False).last_hidden_state


def without_sharing(stream: Stream) -> Stream:
    """Each sample as a leaf of its own, for models where even a prefix depends on what follows."""
    parts = [build_stream([sample]) for sample in stream.samples]
    starts = np.cumsum([0, *(len(part.token_ids) for part in parts[:-1])])
    return replace(
        stream,
        token_ids=np.concatenate([part.token_ids for part in parts]),
        positions=np.concatenate([part.positions for part in parts]),
        ends=np.concatenate([part.ends + at for part, at in zip(parts, starts, strict=True)]),
        predictors=np.concatenate([p.predictors + at for p, at in zip(parts, starts, strict=True)]),
    )


def require_plain_attention(config: Any) -> None:
    """Rules out what a check on a small tree can't see."""
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(others))}")
    if rope_depends_on_length(config):
        raise UnsupportedError("its RoPE changes with the longest sequence in a batch")


def rope_depends_on_length(config: Any) -> bool:
    # Dynamic RoPE does too, but only past the context length, where Strop never goes.
    return "longrope" in str(getattr(config, "rope_parameters", None))


_HARMLESS_KEYWORDS = {"position_ids", "cache_position", "dropout", "is_causal", "return_dict"}


def _plugged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Tensors are [1, heads, tokens, size]. `attend` is a keyword, so checkpointing replays it."""
    for name, setting in {"attention_mask": attention_mask, **others}.items():
        if name not in _HARMLESS_KEYWORDS and setting is not None and setting is not False:
            raise UnsupportedError(f"its attention takes '{name}'")
    how = Attention(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=sliding_window or window_of(module.config, module.layer_idx),
        softcap=softcap or 0.0,
    )
    q, k, v = (part[0].transpose(0, 1).to(value.dtype) for part in (query, key, value))
    return attend(module.layer_idx, q, k, v, how)[None], None


AttentionInterface.register("strop", _plugged_attention)
