"""What vLLM, SGLang and LMDeploy share. They get token ids, and Strop makes text of theirs."""

import copy
import math
import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from strop.console import say
from strop.data.renderer import Renderer
from strop.drivers import Ask, Draw
from strop.engine.grammar import json_rule
from strop.engine.host import LOOPBACK, Host, Reply
from strop.engine.protocol import Engine
from strop.engine.sampler import NOT_FINITE
from strop.engine.sequence import Sequence
from strop.engine.staging import config_of
from strop.errors import StropError
from strop.model.hardware import choose_device, fastest_dtype
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions, SamplingOptions, TrainOptions
from strop.runs.source import Source

PATIENCE = 0.02  # seconds that a step waits for tokens: its caller may have requests to add


class Placement:
    """An engine's process, and the devices and the precision that it is to use."""

    def __init__(
        self, options: EngineOptions, devices: list[int] | None = None, **variables: str
    ) -> None:
        """Without `devices`, it has all from `options.device` on."""
        # In QLoRA, the importance weights correct for a sampler that is not quantized.
        trains = isinstance(options, TrainOptions)
        for name in "kv_cache_tokens", "speculative_model", "int8_weights", "quantization_bit":
            if getattr(options, name) and not (trains and name == "quantization_bit"):
                raise StropError(
                    f"{name} is for Strop's own engines. With infer_backend "
                    f"{options.infer_backend}, use the {options.infer_backend}_* options."
                )
        if options.device == "cpu" and options.infer_backend != "vllm":
            raise StropError(f"infer_backend {options.infer_backend} needs a GPU, not device cpu.")
        device = choose_device(options.device)
        self.device, self.dtype = device.type, options.dtype
        if self.device == "cuda":
            devices = devices or list(range(device.index or 0, torch.cuda.device_count()))
            names = os.environ.get("CUDA_VISIBLE_DEVICES")
            visible = [names.split(",")[i] if names else str(i) for i in devices]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        elif self.dtype == "auto":
            self.dtype = str(fastest_dtype(device, fused=False)).removeprefix("torch.")  # type: ignore[assignment]
        joins = options.vllm_distributed_executor_backend == "ray" and "RAY_ADDRESS" in os.environ
        local = {} if joins else {n: v for n, v in LOOPBACK.items() if n not in os.environ}
        self.host = Host(options.infer_backend, local | variables)

    @contextmanager
    def starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.host.close()
            raise


class OutsideEngine(Engine):
    lacks: tuple[str, ...] = ()  # fields of SamplingOptions
    reserved = 0  # tokens of the model's context that it never fills

    def __init__(
        self, source: Source, renderer: Renderer, options: EngineOptions, placement: Placement
    ) -> None:
        """Its renderer is a copy, whose context is the engine's."""
        self.source, self.placement, self.host = source, placement, placement.host
        self._context = self._room = renderer.context_length - self.reserved
        self._running: dict[Sequence, int] = {}
        self._version = 0
        with placement.starting():
            self.config = config_of(source)
            super().__init__(copy.copy(renderer), options, self.config.get_text_config().vocab_size)
            self._load()

    @property
    def longest(self) -> int:
        return min(super().longest, self._room)

    def require_running(self) -> None:
        self.host.require_running()

    def update_weights(self) -> None:
        """Only `load_weights` changes them."""

    def load_weights(self, update: WeightUpdate) -> None:
        raise StropError(f"{self.host.title} is for inference only. It takes no new weights.")

    def close(self) -> None:
        with self._lock:
            self.host.close()

    @abstractmethod
    def _load(self) -> None: ...

    def _fit_context(self, longest: int, is_chosen: bool) -> None:
        """A limit that follows from free memory cuts nothing, or results would depend on that."""
        if longest < 0.9 * self._context and not is_chosen:
            say(f"{self.host.title} has room for sequences of {longest:,} tokens.")
        self._room = longest
        self.renderer.context_length = min(self._context, longest) if is_chosen else self._context

    def _check(self, options: SamplingOptions) -> None:
        for name in "num_beams", *self.lacks:
            if getattr(options, name) != SamplingOptions.model_fields[name].default:
                raise self._refusal(name)
        if options.temperature > 2 and self.host.backend != "sglang":
            raise self._refusal("a temperature above 2")
        for name in "presence_penalty", "frequency_penalty":
            if abs(getattr(options, name)) > 2:
                raise self._refusal(f"a {name} outside -2 to 2")
        if options.constraints and options.min_new_tokens:
            raise self._refusal(f"min_new_tokens together with {options.constraints[0]}")
        if options.top_logprobs:
            self.check_logprobs(options)

    def _refusal(self, what: str) -> StropError:
        return StropError(f"infer_backend {self.host.backend} does not support {what}.")

    def _arguments(self, ask: Ask) -> dict[str, Any]:
        return {"ask": ask}

    def _start(self, groups: list[list[Sequence]]) -> None:
        for group in groups:
            self._check(group[0].options)
            if (reach := group[0].max_length) > self._room:
                raise StropError(
                    f"A prompt and its completion can reach {reach} tokens, but {self.host.title} "
                    f"has room for {self._room}. Ask for fewer new tokens, give it more memory, or "
                    "choose a shorter context."
                )
        sequences = [one for group in groups for one in group if self._can_go_on(one)]
        calls = [(self._arguments(self._ask(s)), partial(self._hear, s)) for s in sequences]
        self._running.update(zip(sequences, self.host.send("generate", [*calls]), strict=True))

    def _can_go_on(self, sequence: Sequence) -> bool:
        """A resumed sequence's tokens become its prompt, which some options don't look at."""
        options = sequence.options
        penalties = [n for n in ("presence_penalty", "frequency_penalty") if getattr(options, n)]
        if sequence.logprobs and (names := options.constraints + penalties):
            sequence.fail(str(self._refusal(f"resuming with {names[0]}")), self._version)
        return not sequence.completion

    def _ask(self, sequence: Sequence) -> Ask:
        sequence.constraint = None  # it has been checked, and the engine follows it
        options: dict[str, Any] = sequence.options.model_dump() | {
            "seed": int(sequence.random.integers(2**63)),
            "max_new_tokens": sequence.max_length - len(sequence.token_ids),
        }
        least = sequence.options.min_new_tokens - len(sequence.logprobs)
        options["min_new_tokens"] = min(max(least, 0), options["max_new_tokens"])
        if (schema := options["json_schema"]) is not None:
            options["grammar"] = f"start: {json_rule(schema)}"
        counts = self.counts_kept and _is_cut(sequence.options)
        return Ask(
            prompt_ids=sequence.token_ids,
            stop_ids=sequence.stop_ids,
            options=options,
            counts_kept=counts,
        )

    def _hear(self, sequence: Sequence, reply: Reply) -> None:
        uncounted = 0 if _is_cut(sequence.options) else self.vocabulary
        for token, logprob, kept, likeliest in map(Draw._make, reply.get("part", ())):
            if logprob is not None and not math.isfinite(logprob):
                sequence.fail(f"{NOT_FINITE} in {self.host.title}.", self._version)
                break
            if sequence.options.top_logprobs:
                sequence.top_logprobs.append([(other, value) for other, value in likeliest])
            if logprob is None or not self._has_logprobs(sequence.options):
                logprob = math.nan
            sequence.append(token, logprob, kept or uncounted, self._version)
            if sequence.completion:
                break
        if "part" not in reply:
            early, sequence.is_abandoned = {"error": "it ended the completion early."}, True
            sequence.fail(self.host.complaint(early | reply), self._version)
        if sequence.completion:
            self._cancel({sequence})

    def check_logprobs(self, options: SamplingOptions) -> None:
        if not self._has_logprobs(options):
            cut = " under top_k, top_p or min_p" if self._has_logprobs(SamplingOptions()) else ""
            raise self._refusal(f"logprobs or top_logprobs{cut}")

    def _has_logprobs(self, options: SamplingOptions) -> bool:
        """Whether those that it gives are of the distribution that it draws from."""
        return True

    def _step(self) -> None:
        self.host.listen(PATIENCE if self._running else 0)

    def _cancel(self, sequences: set[Sequence]) -> None:
        self.host.cancel([self._running.pop(one) for one in sequences if one in self._running])


def _is_cut(options: SamplingOptions) -> bool:
    return options.truncates and options.temperature > 0


def with_passed(arguments: dict[str, Any], fixed: dict[str, Any], options: EngineOptions) -> Any:
    """The user's own arguments replace any but those that Strop's results rest on."""
    option = f"{options.infer_backend}_engine_kwargs"
    passed = getattr(options, option)
    if taken := [name for name in passed if name in fixed and passed[name] != fixed[name]]:
        raise StropError(f"{option} can't set {taken[0]}, which Strop needs to set itself.")
    return arguments | passed | fixed
