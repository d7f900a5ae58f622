from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from strop.data.renderer import Renderer
from strop.data.sample import Sample
from strop.errors import StropError
from strop.kernels.transfers import to_device
from strop.model.attention import Attend, AttendToAncestors, Past
from strop.model.decoder import Decoder, without_sharing
from strop.model.fused import FusedDecoder
from strop.model.head import Head, find_targets
from strop.model.noise import NoisyPass, noisy
from strop.model.prefix import Prefix
from strop.model.readout import Readout
from strop.model.saving import adapter_config, save_model, weight_update
from strop.model.scores import Scoring
from strop.model.thrift import Thrift
from strop.model.updates import WeightUpdate
from strop.model.weights import TrainableWeights, own_part
from strop.stream import Plan, Stream, Trunk, build_stream, divide, plan_micro_batches

Integers = np.ndarray | Tensor


@dataclass(eq=False, repr=False)
class Model:
    """One set of weights, for the trainer and the engine alike."""

    network: Any  # the Transformers model
    adapter: Any | None  # the PEFT model around it, for LoRA
    weights: TrainableWeights
    renderer: Renderer
    decoder: Decoder
    head: Head
    dtype: torch.dtype
    scoring: Scoring | None = None
    adapter_options: dict[str, Any] = field(default_factory=dict)  # those that its adapter settles
    shards: Any | None = None  # under FSDP

    def __post_init__(self) -> None:
        self.device: torch.device = self.network.device
        self.ranks = self.weights.ranks
        self.kernels = self.head.kernels
        self.vocabulary: int = self.network.config.get_text_config().vocab_size
        self.prefix: Prefix | None = getattr(self.network, "learned_prefix", None)
        self.virtual_tokens = self.prefix.length if self.prefix else 0
        # Learned positions end where the context does, and a prefix takes the first of them.
        has_rope = getattr(self.network.config.get_text_config(), "rope_parameters", None)
        self.context_taken = 0 if has_rope else self.virtual_tokens
        self.renderer.context_length -= self.context_taken
        self._noise: NoisyPass | None = None
        self.thrift = Thrift(self.decoder, self.head, may_retry=not self.shards)

    def in_int8(self) -> "Model":
        """A view that multiplies by rounded weights. It follows every update of this model."""
        if not isinstance(self.decoder, FusedDecoder):
            raise StropError(f"int8_weights needs the fused path, not the {self.decoder.name} one.")
        parts = self.network, replace(self.kernels, prepare_matrix=self.kernels.prepare_int8_matrix)
        version = self.weights.version
        return replace(self, decoder=FusedDecoder(*parts, version), head=Head(*parts, version))

    def hidden_states(
        self, token_ids: Integers, positions: Integers, rows: Integers, attend: Attend
    ) -> Tensor:
        ids, places, wanted = (to_device(a, self.device) for a in (token_ids, positions, rows))
        if self.shards:
            return self.shards(self.decoder, ids, places, wanted, attend)
        return self.decoder(ids, places, wanted, attend)

    def micro_batches(
        self, samples: list[Sample], budget: int
    ) -> Iterator[tuple[list[Sample], Readout]]:
        """Yields some samples at a time, with what the model says about their loss tokens.

        All ranks give the same samples, and each gets its share.
        To get gradients, call `backward` on each loss before asking for the next, and go on to the
        end: shared prefixes get their backward pass once all their branches have had theirs.
        """
        lengths, room = [len(sample.token_ids) for sample in samples], self.renderer.context_length
        if self.context_taken and max(lengths, default=0) > room:
            raise StropError(f"The prefix leaves room for {room} tokens. Set max_length to that.")
        if self._noise and samples:
            self._noise = self._noise._replace(length=sum(lengths) / len(lengths))
        own, budget = divide(samples, self.ranks.size)[self.ranks.rank], self.thrift.limit(budget)
        plan = plan_micro_batches(own, budget, self.decoder.uses_attend, trunks=not self.shards)
        return self._in_step(plan, samples) if self.shards else self._walk(plan, None)

    @torch.no_grad()
    def read(self, samples: list[Sample], budget: int, *names: str) -> list[list[np.ndarray]]:
        """For each of these attributes of a Readout, each sample's part of it."""
        numbers = {sample: number for number, sample in enumerate(samples)}

        def read_own() -> dict[int, tuple[np.ndarray, ...]]:
            own: dict[int, tuple[np.ndarray, ...]] = {}
            for some, readout in self.micro_batches(samples, budget):
                if not readout.is_filler:
                    ends = np.cumsum([len(sample.loss_indices) for sample in some])[:-1]
                    parts = [np.split(getattr(readout, name).cpu().numpy(), ends) for name in names]
                    own |= {numbers[s]: tuple(p[i] for p in parts) for i, s in enumerate(some)}
            return own

        own = self.thrift.retrying(read_own)
        found = {number: one for part in self.ranks.gather(own) for number, one in part.items()}
        return [[found[numbers[sample]][i] for sample in samples] for i in range(len(names))]

    def logprobs(self, samples: list[Sample], budget: int) -> list[np.ndarray]:
        """Each sample's log-probs of its loss tokens."""
        return self.read(samples, budget, "logprobs")[0]

    @contextmanager
    def noise(self, seed: int) -> Iterator[None]:
        """Inside, passes with gradients have the run's dropout and NEFTune, drawn from `seed`."""
        self._noise = NoisyPass(seed, number=self.ranks.rank << 32, length=1)
        try:
            yield
        finally:
            self._noise = None

    def save(self, folder: Path) -> None:
        """Under FSDP all ranks must call this. The first one writes."""
        save_model(self, folder)

    def weight_update(self) -> WeightUpdate:
        """For an engine that has loaded the base model. Under FSDP all ranks must read it."""
        return weight_update(self)

    def adapter_config(self) -> dict[str, Any] | None:
        return adapter_config(self)

    def memory(self, of_network: bool) -> list[Tensor]:
        """The tensors that only training reads, and perhaps the network's own."""
        weights = self.weights
        masters = [m for name, m in weights.masters.items() if m is not weights.parameters[name]]
        network = map(own_part, self.network.parameters()) if of_network else ()
        return [*masters, *chain(*weights.snapshots), *network]

    def _in_step(self, plan: Plan, samples: list[Sample]) -> Iterator[tuple[list[Sample], Readout]]:
        """FSDP's ranks must run equally many passes, with gradients for the same weights."""
        assert self.shards
        missing = max(self.ranks.gather(len(plan))) - len(plan)
        try:
            yield from self._walk(plan, None)
            for _ in range(missing):
                shortest = min(samples, key=lambda sample: len(sample.token_ids))
                mates = [s for s in samples if s.group == shortest.group is not None]
                stream = build_stream(mates or [shortest])
                yield stream.samples, replace(self._read(stream, None), is_filler=True)
        finally:
            self.shards.release()

    def _walk(self, plan: Plan, past: Past | None) -> Iterator[tuple[list[Sample], Readout]]:
        for piece in plan:
            if isinstance(piece, Trunk):
                yield from self._walk_trunk(piece, past)
            else:
                yield piece.samples, self._read(piece, past)

    def _walk_trunk(
        self, trunk: Trunk, past: Past | None
    ) -> Iterator[tuple[list[Sample], Readout]]:
        attend = self._attend(trunk.prefix, past)
        attend.recorded = recorded = Past()
        self._run(trunk.prefix, np.zeros(1, np.int64), attend)
        attend.recorded = None
        # The branches see detached copies, which collect the gradient that the trunk is owed.
        leaves = {layer: (_leaf(k), _leaf(v)) for layer, (k, v) in recorded.items()}
        yield from self._walk(trunk.branches, leaves)
        owed = [
            (tensor, leaf.grad)
            for layer in recorded
            for tensor, leaf in zip(recorded[layer], leaves[layer], strict=True)
            if leaf.grad is not None
        ]
        if owed:
            torch.autograd.backward([tensor for tensor, _ in owed], [grad for _, grad in owed])

    def _read(self, stream: Stream, past: Past | None) -> Readout:
        if getattr(self.decoder, "runs_alone", False):
            stream = without_sharing(stream)
        targets, which = find_targets(stream)
        hidden = self._run(stream, targets.rows, self._attend(stream, past))
        order, score = to_device(which, self.device), getattr(self.network, "score", None)
        return Readout(hidden, targets, order, self.head, self.renderer.stop_ids, score)

    def _attend(self, stream: Stream, past: Past | None) -> AttendToAncestors:
        if self.prefix and not past:  # a trunk's keys and values include the prefix
            past = self.prefix.past(self.dtype)
        return AttendToAncestors(stream, self.kernels, past, self.virtual_tokens)

    def _run(self, stream: Stream, rows: np.ndarray, attend: Attend) -> Tensor:
        noise, self.thrift.running = None, len(stream.token_ids)
        if self._noise and torch.is_grad_enabled():
            noise = self._noise = self._noise._replace(number=self._noise.number + 1)
        with noisy(noise):
            positions = stream.positions + self.virtual_tokens
            return self.hidden_states(stream.token_ids, positions, rows, attend)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
