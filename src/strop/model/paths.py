"""Picks the fastest path that agrees with the plain model: better slow than wrong."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from strop.console import say
from strop.data.sample import make_sample
from strop.errors import StropError, first_line
from strop.kernels import Kernels
from strop.model.attention import AttendToAncestors
from strop.model.decoder import AttentionDecoder, Decoder, PaddedDecoder, UnsupportedError
from strop.model.fused import FusedDecoder, is_llama_shaped
from strop.model.head import Head
from strop.model.plugging import unplug_projections
from strop.model.projection import WeightVersion
from strop.stream import Stream, build_stream

# The error that rounding explains, relative to the spread of the logits.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
PROBE_LENGTH, PROBE_WINDOW = 12, 5


def choose_path(
    network: Any, kernels: Kernels, version: WeightVersion, fused_only: bool = False
) -> tuple[Decoder, Head]:
    # SDPA leaves out soft-capping, so such a model is itself only with eager attention.
    if getattr(network.config.get_text_config(), "attn_logit_softcapping", None):
        network.set_attn_implementation("eager")
    own_attention = network.config._attn_implementation
    head = Head(network, kernels, version)
    candidates: list[Callable[[], tuple[Decoder, Head]]] = [
        lambda: (AttentionDecoder(network, kernels, version), head),
        lambda: (PaddedDecoder(network), head),
        lambda: (
            PaddedDecoder(network, with_head=True),
            Head(network, kernels, version, bypass=True),
        ),
    ]
    if is_llama_shaped(network):
        candidates.insert(0, lambda: (_fused(network, kernels, version), head))
    stream, problems = _probe(network), []
    with torch.no_grad(), _small_windows(network):
        expected = _plain_logits(network, stream)
        for build in candidates:
            try:
                decoder, chosen_head = build()
                _check(network, decoder, chosen_head, stream, expected)
            except Exception as error:  # foreign model code can fail in any way
                if fused_only:
                    raise UnsupportedError from error
                problems.append(first_line(error))
                network.set_attn_implementation(own_attention)
                unplug_projections(network)
                continue
            if problems:
                say(f"This model takes the slower '{decoder.name}' path: {problems[-1]}.")
            return decoder, chosen_head
    raise StropError(f"Strop can't run this model as a causal language model: {problems[-1]}.")


def _fused(network: Any, kernels: Kernels, version: WeightVersion) -> FusedDecoder:
    if network.dtype is not torch.float32:
        # Half precision's rounding can hide a real difference, such as a layer without RoPE.
        twin, plain = _narrow_twin(network), Kernels()
        stream, head = _probe(twin), Head(twin, plain, version)
        _check(twin, FusedDecoder(twin, plain, version), head, stream, _plain_logits(twin, stream))
    return FusedDecoder(network, kernels, version)


def _narrow_twin(network: Any) -> Any:
    """The same architecture and layers in fp32, with few, random weights."""
    config = copy.deepcopy(network.config)
    size = network.base_model.layers[0].self_attn.head_dim
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": size}
    widths = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
    config.update(heads | widths | {"pad_token_id": None, "initializer_range": 0.15})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return type(network)(config).float().eval()


def _probe(network: Any) -> Stream:
    """Three sequences that branch at different depths."""
    vocabulary = network.config.get_text_config().vocab_size
    rows = np.random.default_rng(0).integers(min(vocabulary, 5000), size=(3, PROBE_LENGTH + 1))
    rows[1, :7], rows[2, :3] = rows[0, :7], rows[0, :3]
    return build_stream([make_sample(0, row.tolist(), [(1, len(row))]) for row in rows])


def _plain_logits(network: Any, stream: Stream) -> Tensor:
    batch = torch.from_numpy(np.stack([sample.inputs for sample in stream.samples])).long()
    logits = network(input_ids=batch.to(network.device), use_cache=False).logits.float()
    if not logits.isfinite().all():
        raise StropError(f"The model's output is not finite in {network.dtype}.")
    return logits.flatten(0, 1)


def _check(network: Any, decoder: Decoder, head: Head, stream: Stream, expected: Tensor) -> None:
    attend = AttendToAncestors(stream, head.kernels)
    attend.recorded = {}
    arrays = stream.token_ids, stream.positions, stream.predictors
    token_ids, positions, rows = (torch.from_numpy(part).to(network.device) for part in arrays)
    actual = head.logits(decoder(token_ids, positions, rows, attend))
    layers = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    if decoder.uses_attend and len(attend.recorded) != layers:
        raise UnsupportedError("not all of its layers use Transformers' attention interface")
    centered = [logits - logits.mean(-1, keepdim=True) for logits in (actual, expected)]
    spread = centered[1].norm().clamp(min=1e-12)
    error = (centered[0] - centered[1]).norm() / spread
    # The plain model rounds its logits, which counts where they are all far from 0.
    rounding = (
        torch.finfo(network.dtype).eps
        / 4
        * expected.mean(-1, keepdim=True).expand_as(expected).norm()
        / spread
    )
    if not error <= TOLERANCE[network.dtype] + rounding:
        raise UnsupportedError(f"the '{decoder.name}' path is {error:.1%} off the plain model")


@contextmanager
def _small_windows(network: Any) -> Iterator[None]:
    """Shrinks any sliding window, so that the probe reaches past it."""
    holders = [network.config.get_text_config(), *network.modules()]
    windows = [(h, h.sliding_window) for h in holders if vars(h).get("sliding_window")]
    for holder, window in windows:
        holder.sliding_window = min(window, PROBE_WINDOW)
    try:
        yield
    finally:
        for holder, window in windows:
            holder.sliding_window = window
