"""Sends an update, by the transport that suits both sides."""

import secrets
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import Any

import torch
from torch import Tensor

from strop.background import in_background
from strop.engine.remote.buckets import Entries, encode
from strop.engine.remote.link import Link, LostError
from strop.engine.remote.transports import Group, TransportError, gpu_of, share
from strop.errors import StropError
from strop.model.hardware import choose_device
from strop.options import TrainOptions


@dataclass(frozen=True)
class HostCopy:
    name: str  # no other update, of any trainer, has it
    version: int
    adapter_config: dict[str, Any] | None
    entries: Entries
    buckets: list[Tensor]


def choose_transport(wanted: str, mine: str | None, theirs: list[str | None], near: bool) -> str:
    """`mine` and `theirs` are GPUs, and `near` means over loopback."""
    is_apart = bool(mine) and all(theirs) and mine not in theirs  # NCCL takes one rank for a GPU
    has_nccl = is_apart and torch.distributed.is_nccl_available()
    if wanted == "broadcast":
        return "nccl" if has_nccl else "gloo"
    if wanted == "ipc" and not (mine and all(theirs) and near):
        raise StropError(
            "weight_transport ipc needs the trainer and the server on GPUs of one machine, "
            "connected over loopback. Use http."
        )
    return wanted


class Sender:
    def __init__(self, link: Link, trainer: str, options: TrainOptions) -> None:
        self._link, self._trainer, self._wanted = link, trainer, options.weight_transport
        self._device = choose_device(options.device)
        if self._device.type == "cuda" and self._device.index is None:  # threads differ in theirs
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._group: Group | None = None
        self.transport, self._ranks = "http", 0

    def meet(self, gpus: list[str | None]) -> None:
        """Call it for each new claim, which may be on another server than the last."""
        self.leave_group()
        near, self._ranks = ip_address(self._link.own_address).is_loopback, 1 + len(gpus)
        self.transport = choose_transport(self._wanted, gpu_of(self._device), gpus, near)

    def send(self, copy: HostCopy) -> None:
        transport = self.transport if copy.adapter_config is None else "http"
        try:
            self._send(copy, transport)
        except BaseException:
            self.leave_group()
            raise

    def leave_group(self) -> None:
        if self._group:
            self._group.close()
        self._group = None

    def _send(self, copy: HostCopy, transport: str) -> None:
        if transport in ("gloo", "nccl") and not self._group:
            self._group = self._join_group(transport)
        names = {"trainer": self._trainer, "upload": secrets.token_hex(8)}
        contents = {"adapter_config": copy.adapter_config, "tensors": copy.entries}
        start = names | contents | {"weights": copy.name, "version": copy.version}
        reply = self._link.call("/weights/begin", start)
        for index, bucket in enumerate(copy.buckets):
            post = partial(self._link.call, "/weights/bucket", index=index, **names)
            if transport == "http":
                reply = post(encode(bucket))
            elif transport == "ipc":
                staged = bucket.to(self._device)
                reply = post({"size": len(bucket), "handle": share(staged)})
            elif self._group:
                # A collective can't be interrupted, so the request is what watches the server.
                sending = in_background(partial(self._group.broadcast, bucket))
                reply = post({"size": len(bucket)})
                self._result(sending)
        if reply.get("weights") != copy.name:
            raise LostError("it did not complete the update")

    def _join_group(self, backend: str) -> Group:
        link, own = self._link, {"trainer": self._trainer}
        rendezvous = link.host, link.call("/group/open", own)["port"]
        device = self._device if backend == "nccl" else torch.device("cpu")
        # The request beside it must time out first: NCCL's own timeout ends the process.
        place = rendezvous, link.own_address, 0, self._ranks, device, link.timeout + 60
        joining = in_background(partial(Group, *place))
        link.call("/group/join", own | {"backend": backend})
        return self._result(joining)

    def _result[Result](self, future: Future[Result]) -> Result:
        try:
            return future.result(max(self._link.patience, 0))
        except (TransportError, TimeoutError) as error:
            raise LostError(str(error) or "The process group hangs.", "transport") from None
