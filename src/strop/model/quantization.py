"""Frozen linear layers in 4 or 8 bits, held by bitsandbytes."""

import logging
import os
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BitsAndBytesConfig

from strop.errors import StropError, install_hint

# PEFT imports bitsandbytes for any LoRA. On processors with bf16 that would fetch native code from
# the hub and run it, for a kernel that Strop does not use. This makes the lookup fail, quietly.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def quantized_loading(bits: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The keywords for `from_pretrained`."""
    if not find_spec("bitsandbytes"):
        raise StropError(f"quantization_bit needs bitsandbytes. {install_hint('qlora')}")
    config = BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def settle_quantized(network: Any) -> None:
    """Makes each layer one fixed linear map, the same in training and in sampling."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for layer in network.modules():
        if isinstance(layer, Linear4bit):
            # Otherwise sampling repacks the weight for good, in a layout that has no backward.
            layer.support_avx512bf16_for_cpu = False
        elif isinstance(layer, Linear8bitLt):
            # LLM.int8 rounds the inputs too, in a way that depends on the other tokens in a batch.
            layer.forward = partial(_Int8Weights.apply, layer)  # type: ignore[method-assign]


class _Int8Weights(torch.autograd.Function):
    """Widens the weight again for the backward pass, so that no wide copy is kept."""

    @staticmethod
    def forward(ctx: Any, layer: Any, x: Tensor) -> Tensor:
        ctx.layer = layer
        return F.linear(x, _widened(layer.weight, x.dtype), layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradients[0] @ _widened(ctx.layer.weight, gradients[0].dtype)


def _widened(weight: Any, dtype: torch.dtype) -> Tensor:
    return (weight.data * (weight.SCB[:, None] / 127)).to(dtype)
