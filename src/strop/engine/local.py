"""Engines that run Strop's own Model, which may be the trainer's."""

import gc
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from strop.engine.protocol import Engine
from strop.errors import StropError
from strop.model import Model, applying, load_model
from strop.model.offloading import discard, offloaded
from strop.model.sharing import drop_layouts, shares_weights
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions
from strop.runs.source import Source, locate


class LocalEngine(Engine):
    def __init__(self, model: Model, options: EngineOptions) -> None:
        super().__init__(model.renderer, options, model.vocabulary)
        self.model = model
        self._base = Source(model.network.name_or_path, None, options.trust_remote_code)
        self._adapter: Any = None  # the config and shapes of an update that can be overwritten
        self._is_updated = False
        self._missing: str | None = None  # why the weights are not whole
        self._on_waking = ExitStack()
        self._level = 0  # of the sleep that the weights are in

    @property
    def owns_weights(self) -> bool:
        """They are neither a trainer's, nor shared with the engines of other adapters."""
        return not self.model.weights.parameters and not shares_weights(self.model)

    def load_weights(self, update: WeightUpdate) -> None:
        if not self.owns_weights:
            raise StropError(
                "This engine shares its weights with a trainer or another engine, "
                "so it takes no updates."
            )
        with self._lock:
            super()._require_awake()
            self._is_updated, self._missing = True, "The last update was not completed"
            earlier, self._adapter = self._adapter, None
            if update.adapter_config is None:
                self._load_whole(update)
            else:
                self._load_adapter(update, update.adapter_config, earlier)
            version = self.model.weights.version
            version.number, version.updates = version.number + 1, update.version
            self.update_weights()
            self._missing = None

    def sleep(self, level: int = 1) -> None:
        with self._lock:
            super().sleep(level)
            self._release_cache()
            if not self.owns_weights or level <= self._level:
                return
            self._on_waking.close()
            self._level = level
            drop_layouts(self.model)
            if level == 1:
                self._on_waking.enter_context(offloaded(self._weights_on_device()))
            else:
                self._adapter, self._missing = None, "The weights were dropped in sleep"
                self._on_waking.callback(discard(self.model.network.parameters()))

    def wake(self) -> None:
        with self._lock:
            self._on_waking.close()
            self._level = 0
            if self._missing and not self._is_updated:
                self._rebuild(partial(load_model, locate(self.options)))
                self._missing = None
            super().wake()

    @abstractmethod
    def _require_runnable(self, model: Model) -> None: ...

    @abstractmethod
    def _release_cache(self) -> None: ...

    @abstractmethod
    def _adopt(self) -> None:
        """Sets up all that depends on `self.model`, which has been replaced."""

    def _require_awake(self) -> None:
        super()._require_awake()
        if self._missing:
            raise StropError(f"{self._missing}, so the engine can't sample until load_weights().")

    def _load_whole(self, update: WeightUpdate) -> None:
        if self.options.quantization_bit:
            raise StropError("An engine with quantization_bit takes only adapters as updates.")
        if self.model.adapter or self.model.prefix:
            self._rebuild(partial(load_model, self._base))
        embeddings = self.model.network.get_input_embeddings
        before = embeddings().weight.shape
        try:
            applying.overwrite_weights(self.model, update.tensors)
        finally:
            if embeddings().weight.shape != before:
                self._replace_model(applying.with_new_head(self.model))

    def _load_adapter(self, update: WeightUpdate, config: dict[str, Any], earlier: Any) -> None:
        state = {n: t.detach().to("cpu", copy=True).contiguous() for n, t in update.tensors}
        adapter = dict(config), {name: tensor.shape for name, tensor in state.items()}
        if adapter == earlier:
            applying.overwrite_adapter(self.model, state)
        else:
            self._rebuild(partial(applying.load_with_adapter, self._base, config, state))
        self._adapter = adapter

    def _rebuild(self, load: Callable[..., Model]) -> None:
        """From the base model's files. A device need not have room for two models."""
        self._release_cache()
        drop_layouts(self.model)
        with ExitStack() as if_it_fails:
            if_it_fails.callback(discard(self._weights_on_device()))
            context = self.renderer.context_length
            if_it_fails.callback(setattr, self.renderer, "context_length", context)
            self.renderer.context_length += self.model.context_taken
            model = load(self.renderer, self.options.for_engine())
            self._require_runnable(model)
            model = model.in_int8() if self.options.int8_weights else model
            if_it_fails.pop_all()
        self._replace_model(model)
        gc.collect()  # the old model has cycles

    def _replace_model(self, model: Model) -> None:
        self.model, self.vocabulary = model, model.vocabulary
        self._adopt()

    def _weights_on_device(self) -> list[torch.Tensor]:
        return [p for p in self.model.network.parameters() if p.device.type != "cpu"]
