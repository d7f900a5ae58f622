"""The trainable weights, in fp32 whatever the model computes in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from strop.model.projection import WeightVersion


class UnlearntRows(NamedTuple):
    master: Tensor
    rows: list[int]
    learnt_size: float  # the root mean square of the layer's other rows


class TrainableWeights:
    """Each trainable parameter has an fp32 master, which collects gradients and takes updates.

    A parameter that is itself fp32 (as LoRA's factors are) is its own master.
    """

    def __init__(
        self, network: nn.Module, originals: Mapping[str, Tensor], version: WeightVersion
    ) -> None:
        """`originals` are the fp32 values of parameters that have been cast down."""
        self.version = version
        self.is_swapped = False  # it stays true if an exchange was interrupted
        self.unlearnt: list[UnlearntRows] = []
        self.parameters = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self.masters: dict[str, Tensor] = dict(self.parameters)
        for name, parameter in self.parameters.items():
            if parameter.dtype is not torch.float32:
                self.masters[name] = master = originals.get(name, parameter).detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_hand_over, master))
        self._by_parameter: dict[Tensor, Tensor] = {
            self.parameters[n]: master for n, master in self.masters.items()
        }

    def master_of(self, tensor: Tensor) -> Tensor:
        """The tensor itself, if it is not trained."""
        return self._by_parameter.get(tensor, tensor)

    @torch.no_grad()
    def publish(self) -> None:
        """Makes the model, and so the engine, follow the masters. Call after changing them."""
        for name, parameter in self.parameters.items():
            if self.masters[name] is not parameter:
                parameter.copy_(self.masters[name])
        self.version.number += 1
        self.version.updates += 1

    def snapshot(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters.values()]

    @contextmanager
    def swapped(self, snapshot: list[Tensor]) -> Iterator[None]:
        """Inside, the model is the one that the snapshot was taken of."""
        self.is_swapped = True
        self._exchange(snapshot)
        try:
            yield
        finally:
            self._exchange(snapshot)
            self.is_swapped = False

    @torch.no_grad()
    def _exchange(self, snapshot: list[Tensor]) -> None:
        for index, parameter in enumerate(self.parameters.values()):
            incoming, snapshot[index] = snapshot[index], parameter.clone()
            parameter.copy_(incoming)
        self.version.number += 1


def _hand_over(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in fp32."""
    if parameter.grad is not None:
        master.grad = (
            parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        )
        parameter.grad = None
