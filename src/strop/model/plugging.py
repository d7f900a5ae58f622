"""Gives the linear layers of any model Strop's products, which a CPU does faster than torch's."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import gelu
from transformers.activations import NewGELUActivation

from strop.kernels import Kernels
from strop.model.projection import Projection, WeightVersion, is_plain_linear

_GELU = partial(gelu, approximate="tanh")


class _Plugged:
    """In the place of a layer's `forward`."""

    def __init__(self, layer: Any, kernels: Kernels, version: WeightVersion) -> None:
        self.projection, self._own = Projection([layer], kernels, version), layer.forward

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype is not self.projection.weights[0].dtype or not x.numel():
            return self._own(x)
        return self.projection(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def plug_projections(network: Any, kernels: Kernels, version: WeightVersion) -> None:
    def visit(module: Any) -> None:
        if is_plain_linear(module) and "forward" not in vars(module):
            module.forward = _Plugged(module, kernels, version)
        elif type(module) is NewGELUActivation:  # GPT-2's, which takes eight passes
            module.forward = _GELU
        elif not hasattr(module, "adapter_layer_names") and not hasattr(module, "original_module"):
            for child in module.children():  # but PEFT's other layers are left whole
                visit(child)

    if kernels.name == "cpu" and not hasattr(network, "is_sharded"):
        visit(network.base_model)


def plugged_projections(network: Any) -> dict[Any, Projection]:
    layers = (layer for layer in network.modules() if isinstance(layer.forward, _Plugged))
    return {layer: layer.forward.projection for layer in layers}


def unplug_projections(network: Any) -> None:
    for layer in network.modules():
        if layer.forward is _GELU or isinstance(layer.forward, _Plugged):
            del layer.forward
