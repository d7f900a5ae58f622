"""The trainable weights, in fp32 whatever the model computes in."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from strop.model.offloading import offloaded
from strop.model.projection import WeightVersion
from strop.ranks import ALONE, Ranks


class UnlearntRows(NamedTuple):
    master: Tensor
    rows: list[int]
    learnt_size: float  # the root mean square of the layer's other rows


class TrainableWeights:
    """Each trainable parameter has an fp32 master, which collects gradients and takes updates.

    A parameter that is itself fp32 (as LoRA's factors are) is its own master. Of a sharded one,
    only this rank's `rows` are here.
    """

    def __init__(
        self,
        network: nn.Module,
        originals: Mapping[str, Tensor],
        version: WeightVersion,
        ranks: Ranks = ALONE,
    ) -> None:
        """`originals` are the fp32 values of parameters that have been cast down."""
        self.version, self.ranks = version, ranks
        self.is_displaced = False  # swapped or offloaded. It stays true if a move was cut short.
        self.unlearnt: list[UnlearntRows] = []
        self.snapshots: list[list[Tensor]] = []
        trained = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self._sharded: dict[str, Any] = {n: p for n, p in trained.items() if is_sharded(p)}
        self.rows = {name: _own_rows(len(p), ranks) for name, p in self._sharded.items()}
        self.parameters = {name: own_part(parameter) for name, parameter in trained.items()}
        self.masters: dict[str, Tensor] = dict(self.parameters)
        for name, parameter in self.parameters.items():
            if parameter.dtype is not torch.float32:
                self.masters[name] = master = originals.get(name, parameter).detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_hand_over, master))
        self._by_parameter: dict[Tensor, Tensor] = {
            self.parameters[n]: master for n, master in self.masters.items()
        }

    def mark_unlearnt(self, name: str, rows: list[int], learnt_size: float) -> None:
        own = self.rows.get(name, range(len(self.masters[name])))
        places = [row - own.start for row in rows if row in own]
        self.unlearnt.append(UnlearntRows(self.masters[name], places, learnt_size))

    def sum_gradients(self) -> None:
        """After a batch's last pass, gives each master the gradient of all ranks' samples."""
        if self.ranks.size == 1:
            return
        for name, parameter in self._sharded.items():  # FSDP has summed these
            if parameter.grad is not None:
                self.masters[name].grad, parameter.grad = own_part(parameter.grad), None
        others = [master for name, master in self.masters.items() if name not in self.rows]
        for master in others:
            grad = master.grad
            master.grad = torch.zeros_like(master) if grad is None else grad.contiguous()
        self.ranks.add_up([master.grad for master in others if master.grad is not None])

    def drop_gradients(self) -> None:
        for tensor in *self.parameters.values(), *self.masters.values():
            tensor.grad = None

    def gradient_norm(self) -> Tensor:
        counted = (m for n, m in self.masters.items() if n in self.rows or self.ranks.is_first)
        grads = (master.grad for master in (counted if self.rows else self.masters.values()))
        norm = torch.nn.utils.get_total_norm([grad for grad in grads if grad is not None])
        return torch.tensor(self.ranks.gather(norm.item())).norm() if self.rows else norm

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
        self.snapshots.append([p.detach().clone() for p in self.parameters.values()])
        return self.snapshots[-1]

    @contextmanager
    def swapped(self, snapshot: list[Tensor]) -> Iterator[None]:
        """Inside, the model is the one that the snapshot was taken of."""
        self.is_displaced = True
        self._exchange(snapshot)
        try:
            yield
        finally:
            self._exchange(snapshot)
            self.is_displaced = False

    @contextmanager
    def offloaded(self, tensors: list[Tensor]) -> Iterator[None]:
        """For tensors that a checkpoint may read."""
        self.is_displaced, moved = bool(tensors), ExitStack()
        moved.enter_context(offloaded(tensors))
        try:
            yield
        finally:
            moved.close()
            self.is_displaced = False

    @torch.no_grad()
    def _exchange(self, snapshot: list[Tensor]) -> None:
        for index, parameter in enumerate(self.parameters.values()):
            incoming, snapshot[index] = snapshot[index], parameter.clone()
            parameter.copy_(incoming)
        self.version.number += 1


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # importing DTensor would cost every run a second


def own_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, all ranks must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def _own_rows(count: int, ranks: Ranks) -> range:
    each = -(-count // ranks.size)  # as `torch.chunk` cuts
    return range(count)[ranks.rank * each : (ranks.rank + 1) * each]


def _hand_over(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in fp32."""
    if parameter.grad is not None:
        master.grad = (
            parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        )
        parameter.grad = None
