"""Which passes are recorded and then replayed, without the Python between their kernels."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import Tensor

from strop.engine.passes import Pass
from strop.kernels.layouts import power_of_two
from strop.model import Model
from strop.model.sharing import addresses

RECORD_AFTER = 2  # passes of the same shape, so that weights are packed and the shape is common
MOST_REPLAYS = 64
LARGEST_REPLAY = 2_500_000  # tokens x width x layers, on a CPU. A larger pass would gain little.


class Replays:
    """On a CPU: small passes, until the weights or the cache change."""

    def __init__(self, model: Model) -> None:
        # Other paths run foreign code, which may depend on more than the tensors that it is given.
        self.model, self.record = (
            model,
            model.kernels.record if model.decoder.name == "fused" else None,
        )
        self.recorded: dict[tuple[int, ...], tuple[Pass, Callable[[int], Tensor]]] = {}
        self._seen = Counter[tuple[int, ...]]()

    def run(self, inputs: Pass, forward: Callable[[Pass], Tensor]) -> Tensor:
        """The next call may overwrite the result."""
        if not self.record or not self._is_worth_it(inputs):
            return forward(inputs)
        count, wanted = len(inputs.tokens), len(inputs.rows)
        fitted = inputs.padded(bucket(count)) if inputs.decodes else inputs
        shape = tuple(array.size for array in fitted.arrays)
        if shape in self.recorded:
            held, replay = self.recorded[shape] = self.recorded.pop(shape)  # now the newest
            held.become(fitted)
            return replay(count)[:wanted]
        self._seen[shape] += 1
        if self._seen[shape] <= RECORD_AFTER:
            return forward(inputs)
        if len(self.recorded) == MOST_REPLAYS:
            del self.recorded[oldest := next(iter(self.recorded))], self._seen[oldest]
        result, replay = self.record(partial(forward, fitted), len(fitted.tokens))
        self.recorded[shape] = fitted, replay
        return result[:wanted]

    def doubt(self) -> None:
        """The weights or the cache have changed."""
        self.recorded.clear()
        self._seen.clear()

    def _is_worth_it(self, inputs: Pass) -> bool:
        config = self.model.network.config
        return len(inputs.tokens) * config.hidden_size * config.num_hidden_layers <= LARGEST_REPLAY


class GraphReplays(Replays):
    """On a GPU: all decoding, for as long as the weights stay in place."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._addresses: list[int] = []
        self._is_in_doubt = True
        if "dynamic" in str(getattr(model.network.config, "rope_parameters", None)):
            self.record = None  # such RoPE looks at the positions on the host

    def doubt(self) -> None:
        self._is_in_doubt = True  # the weights may be away just now

    def _is_worth_it(self, inputs: Pass) -> bool:
        if self._is_in_doubt and (now := addresses(self.model)) != self._addresses:
            super().doubt()
            self._addresses = now
        self._is_in_doubt = False
        return inputs.decodes


def bucket(sequences: int) -> int:
    """Padding costs little: a CPU skips it, and a GPU is busy reading the weights."""
    return min(power_of_two(sequences), sequences + -sequences % 32)
