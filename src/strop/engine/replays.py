"""Which passes are recorded and then replayed, without the Python between their kernels."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import Tensor

from strop.engine.passes import Pass
from strop.model import Model
from strop.model.sharing import addresses

RECORD_AFTER = 2  # passes of the same shape, so that weights are packed and the shape is common
# Tokens x width x layers. A CPU's replay holds all its activations, and a larger one gains little.
LARGEST_REPLAY = 600_000


class Replays:
    """On a CPU: small passes, in their own shapes, until the weights or the cache change."""

    most = 12

    def __init__(self, model: Model) -> None:
        # Other paths run foreign code, which may depend on more than the tensors that it is given.
        self.model, self.record = (
            model,
            model.kernels.record if model.decoder.name == "fused" else None,
        )
        self.recorded: dict[tuple[int, ...], tuple[Pass, Callable[[], Tensor]]] = {}
        self._seen = Counter[tuple[int, ...]]()

    def run(self, inputs: Pass, forward: Callable[[Pass], Tensor]) -> Tensor:
        """The next call may overwrite the result."""
        if not self.record or not (fitted := self._fit(inputs)):
            return forward(inputs)
        shape = tuple(array.size for array in fitted.arrays)
        if shape in self.recorded:
            held, replay = self.recorded[shape] = self.recorded.pop(shape)  # now the newest
            held.become(fitted)
            return replay()[: len(inputs.rows)]
        self._seen[shape] += 1
        if self._seen[shape] <= RECORD_AFTER:
            return forward(fitted)[: len(inputs.rows)]
        if len(self.recorded) == self.most:
            del self.recorded[oldest := next(iter(self.recorded))], self._seen[oldest]
        result, replay = self.record(partial(forward, fitted))
        self.recorded[shape] = fitted, replay
        return result[: len(inputs.rows)]

    def doubt(self) -> None:
        """The weights or the cache have changed."""
        self.recorded.clear()
        self._seen.clear()

    def _fit(self, inputs: Pass) -> Pass | None:
        """The pass in the shape to record, if it is worth that."""
        config = self.model.network.config
        size = len(inputs.tokens) * config.hidden_size * config.num_hidden_layers
        return inputs if size <= LARGEST_REPLAY else None


class GraphReplays(Replays):
    """On a GPU: all decoding, in a few batch sizes, for as long as the weights stay in place."""

    most = 96

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._addresses: list[int] = []
        self._is_in_doubt = True
        if "dynamic" in str(getattr(model.network.config, "rope_parameters", None)):
            self.record = None  # such RoPE looks at the positions on the host

    def doubt(self) -> None:
        self._is_in_doubt = True  # the weights may be away just now

    def _fit(self, inputs: Pass) -> Pass | None:
        if not inputs.decodes:
            return None
        if self._is_in_doubt and (now := addresses(self.model)) != self._addresses:
            super().doubt()
            self._addresses = now
        self._is_in_doubt = False
        return inputs.padded(bucket(len(inputs.tokens)))


def bucket(sequences: int) -> int:
    """Powers of two up to 64, where reading the weights takes all the time. Then steps of 32."""
    return min(1 << (sequences - 1).bit_length(), sequences + -sequences % 32)
