import copy
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from strop.console import say
from strop.data.renderer import Renderer
from strop.drivers import Ask
from strop.engine import staging
from strop.engine.outside import OutsideEngine, Placement
from strop.engine.vllm.adapters import left_out, obstacle_in, rank_of, room_for
from strop.engine.vllm.arguments import start_vllm
from strop.errors import StropError
from strop.model.hardware import choose_device
from strop.model.loading import outline_of
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions, SamplingOptions
from strop.runs.source import Source, adapter_weights

USUAL_RANK, COLDEST = 16, 0.01


class VllmEngine(OutsideEngine):
    def __init__(
        self,
        source: Source,
        renderer: Renderer,
        options: EngineOptions,
        placement: Placement,
        expected: Iterable[dict[str, Any]] = (),
    ) -> None:
        """`expected` are the configs of adapters that will come, to save a restart."""
        ranks = [rank_of(config) for config in expected if not _obstacle(config, options)]
        # On a CPU, vLLM gives the base model's rows of a mixed batch whatever is in its last slot.
        self._slots = max(len(ranks), 1) + (placement.device == "cpu")
        self._wanted_rank = max(ranks, default=USUAL_RANK if options.vllm_enable_lora else 0)
        self._rank, self._shape = 0, tuple[Any, ...]()  # what vLLM was started for
        self._weights: str | None = None  # where those that it holds came from
        self._adapter = 0
        self._first: tuple[str, str | None] | None = None  # weights and adapter, until an update
        self._update_folder = placement.host.folder / "update"
        self._is_whole = False
        self._merged: dict[str, Any] | None = None  # the config of the last adapter that had to be
        super().__init__(source, renderer, options, placement)

    def beside(self, source: Source, renderer: Renderer) -> "VllmEngine":
        """Another adapter, in the same batches."""
        for adapter in filter(None, (self.source.adapter, source.adapter)):
            if obstacle := self._left_out(adapter):
                raise cannot_share(adapter, obstacle)
        other = copy.copy(self)
        other.source, other.renderer = source, copy.copy(renderer)
        other.renderer.context_length = self.renderer.context_length
        folder = adapter_weights(source.name).parent
        other._adapter = self.host.call("add_adapter", path=str(folder))
        return other

    def token_logprobs(self, prompts: list[list[int]], tokens: list[int]) -> list[list[float]]:
        """Those of `tokens`, after each prompt."""
        calls = [{"ids": ids, "tokens": tokens, "adapter": self._adapter} for ids in prompts]
        with self._lock:
            return self.host.call_each("token_logprobs", calls)

    def load_weights(self, update: WeightUpdate) -> None:
        """All of it is written and checked before vLLM sees any."""
        staging.refuse_prefix(update.adapter_config, "The update")
        with self._lock:
            super()._require_awake()
            self.require_running()
            folder = Path(tempfile.mkdtemp(dir=self.host.folder))
            try:
                self._apply(update, folder)
                self._version, self._first = update.version, None
                folder, self._update_folder = self._update_folder, folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def sleep(self, level: int = 1) -> None:
        with self._lock:
            if not self._asleep:
                self._finish_running()
                super().sleep(level)
                if level == 2:
                    self._weights, self._is_whole = None, False
                self.host.call("sleep", level=level)

    def wake(self) -> None:
        with self._lock:
            if self._asleep:
                self.host.call("wake")
                if self._first and not self._is_whole:
                    self._hold(*self._first)
                super().wake()

    def _load(self) -> None:
        self.renderer.tokenizer.save_pretrained(self.host.folder / "tokenizer")
        if self.source.adapter:
            self._first = self._hold_adapter(self.source, self.host.folder / "model")
        else:
            self._hold(self.source.base)
            self._first = self.source.base, None

    def _apply(self, update: WeightUpdate, folder: Path) -> None:
        if update.adapter_config is None:
            trust = self.source.trust_remote_code
            self._hold(staging.write_weights(update, self.config, trust, folder))
        else:
            source = replace(self.source, adapter=staging.write_adapter(update, folder))
            self._hold_adapter(source, folder / "model")
        for shard in folder.rglob("model*.safetensors"):  # vLLM has them now
            shard.unlink()

    def _hold_adapter(self, source: Source, folder: Path) -> tuple[str, str | None]:
        """Unmerged where it can be, since half precision rounds a small merged change away."""
        config = staging.adapter_config_of(source.name)
        staging.refuse_prefix(config, source.name)
        if not (obstacle := _obstacle(config, self.options)) and config != self._merged:
            self._wanted_rank = max(self._wanted_rank, rank_of(config))
            self._hold(source.base, is_whole=False)
            if not (obstacle := self._left_out(source.name)):
                self._hold(source.base, path := str(adapter_weights(source.name).parent))
                return source.base, path
        merged = staging.write_merged(source, self.placement.dtype, folder)
        if config != self._merged:
            self._merged = config
            say(f"vLLM gets the adapter merged into the weights, because of {obstacle}.")
        self._hold(merged)
        return merged, None

    def _left_out(self, adapter: str) -> str | None:
        layers = [name for name, _ in self._outline.named_modules()]
        return left_out(adapter, self.host.call("adaptable_layers", layers=layers), self._outline)

    @cached_property
    def _outline(self) -> Any:
        return outline_of(self.config, self.source.trust_remote_code)

    def _hold(self, weights: str, adapter: str | None = None, is_whole: bool = True) -> None:
        """vLLM restarts if these weights have other shapes, or it has no room for the adapter."""
        self._finish_running()
        self._is_whole = False
        is_base = weights == self.source.base
        config = self.config if is_base else staging.config_of(replace(self.source, base=weights))
        text = config.get_text_config()
        shape = config.architectures, text.vocab_size, getattr(text, "tie_word_embeddings", False)
        held, self._weights = self._weights, None
        if shape != self._shape or self._wanted_rank > self._rank:
            self._shape, self._adapter = (), 0
            self._restart(weights)
            self._shape, self.vocabulary = shape, text.vocab_size
        elif weights != held:
            self.host.call("reload", path=weights)
        self._weights, (old, self._adapter) = weights, (self._adapter, 0)
        if old:
            self.host.call("remove_adapter", number=old)
        if adapter:
            self._adapter = self.host.call("add_adapter", path=adapter)
        self.host.call("forget_prefixes")
        self._is_whole = is_whole

    def _restart(self, weights: str) -> None:
        lora: dict[str, Any] = {"enable_lora": bool(self._wanted_rank)}
        if self._wanted_rank:
            self._rank = room_for(max(self._wanted_rank, self.options.vllm_max_lora_rank or 0))
            lora |= {"max_lora_rank": self._rank, "max_loras": self._slots}
        longest = start_vllm(self.placement, self.options, weights, runner="generate", **lora)
        self._fit_context(longest, is_chosen=bool(self.options.vllm_max_model_len))

    def _finish_running(self) -> None:
        """So each completion comes from one version of the weights."""
        while self._running:
            self._step()

    def _require_awake(self) -> None:
        super()._require_awake()
        if not self._is_whole:
            raise StropError("The engine's weights are missing. Call load_weights() first.")

    def _check(self, options: SamplingOptions) -> None:
        super()._check(options)
        if 0 < options.temperature < COLDEST:  # vLLM would raise it
            raise self._refusal(f"a temperature between 0 and {COLDEST}")

    def _arguments(self, ask: Ask) -> dict[str, Any]:
        return {"ask": ask, "adapter": self._adapter}


def check_shareable(adapter: str, options: EngineOptions) -> dict[str, Any]:
    """Returns its config."""
    if obstacle := _obstacle(config := staging.adapter_config_of(adapter), options):
        raise cannot_share(adapter, obstacle)
    return config


def cannot_share(adapter: str, obstacle: str) -> StropError:
    return StropError(
        f"vLLM can't serve {adapter} beside other models, because of {obstacle}. Give it a server "
        "of its own, or use the built-in engine."
    )


def _obstacle(config: dict[str, Any], options: EngineOptions) -> str | None:
    if options.vllm_enable_lora is False:
        return "vllm_enable_lora false"
    if options.dtype == "float32" and choose_device(options.device).type == "cuda":
        return "dtype float32"  # its kernels for adapters take half precision only
    return obstacle_in(config)
