"""Which weights are held in which precision."""

from collections.abc import Iterable, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def cast_down(
    network: nn.Module, dtype: torch.dtype, device: torch.device, sharded: Set[Tensor]
) -> dict[str, Tensor]:
    """Casts the parameters, but not buffers such as RoPE's. Returns the trained ones in fp32.

    FSDP does this itself for the `sharded` ones that are trained.
    """
    originals = {}
    for name, parameter in network.named_parameters():
        if parameter.dtype != dtype and not (parameter.requires_grad and parameter in sharded):
            if parameter.requires_grad:
                originals[name] = parameter.detach().to(device)
            parameter.data = parameter.data.to(dtype)
    return originals


def upcast_norms(network: nn.Module, dtype: torch.dtype, originals: dict[str, Tensor]) -> None:
    """Norms compute in fp32, and hand `dtype` on to the next layer."""
    for prefix, module in network.named_modules():
        own = dict(module.named_parameters(prefix, recurse=False))
        if "Norm" in type(module).__name__ and own:
            for name, parameter in own.items():
                parameter.data = originals.pop(name, parameter.data).float().to(parameter.device)
            module.register_forward_pre_hook(_widen_inputs)
            module.register_forward_hook(partial(_narrow_output, dtype))


def _widen_inputs(module: nn.Module, inputs: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x.float() if isinstance(x, Tensor) else x for x in inputs)


def _narrow_output(dtype: torch.dtype, module: nn.Module, inputs: Any, output: Any) -> Any:
    return output.to(dtype) if isinstance(output, Tensor) else output
