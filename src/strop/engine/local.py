"""Engines that run Strop's own Model, which may be the trainer's."""

from strop.engine.protocol import Engine
from strop.model import Model
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions


class LocalEngine(Engine):
    def __init__(self, model: Model, options: EngineOptions) -> None:
        super().__init__(model.renderer, options, model.vocabulary)
        self.model = model

    def load_weights(self, update: WeightUpdate) -> None:
        raise NotImplementedError
