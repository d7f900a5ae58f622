"""From Strop's options to vLLM's engine arguments."""

import os
from typing import Any

import torch

from strop.engine.outside import Placement, with_passed
from strop.errors import StropError
from strop.model.hardware import choose_device, free_memory
from strop.options import EngineOptions, TrainOptions

_NOT_VLLMS = "use_async_engine", "enable_lora", "max_lora_rank"
MOST_CPU_CACHE = 2**31  # bytes: vLLM would take nine tenths of all memory


def place_vllm(options: EngineOptions, devices: list[int] | None = None) -> Placement:
    variables = {}
    if not _is_async(options) and "VLLM_ENABLE_V1_MULTIPROCESSING" not in os.environ:
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # it has a process of its own already
    if options.full_determinism and choose_device(options.device).type == "cuda":
        variables["VLLM_BATCH_INVARIANT"] = "1"
    return Placement(options, devices, **variables)


def start_vllm(placement: Placement, options: EngineOptions, model: str, **fixed: Any) -> int:
    """The tokenizer is in the host's folder. Returns the most tokens in a sequence."""
    arguments = {
        "dtype": placement.dtype,
        "seed": (getattr(options, "seed", None) or 0) % 2**32,
        "load_format": "safetensors",
        "max_model_len": -1,  # as much as fits
        "max_num_seqs": options.max_batch_size,
        "disable_log_stats": True,
        **_memory(placement, options),
        **options.engine_arguments("vllm", *_NOT_VLLMS),
    }
    for name, tokens in options.step_tokens_as("max_num_batched_tokens").items():
        arguments[name] = max(tokens, arguments["max_num_seqs"])
    if options.full_determinism and placement.device == "cpu":  # it has no invariant kernels there
        arguments |= {"max_num_seqs": 1, "enable_prefix_caching": False}
    fixed |= {
        "model": model,
        "tokenizer": str(placement.host.folder / "tokenizer"),
        "trust_remote_code": options.trust_remote_code,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": -1,
        "return_sampling_mask": False,
        "structured_outputs_config": {"backend": "guidance"},
        "worker_extension_cls": "strop.drivers.vllm_worker.WorkerExtension",
    }
    return placement.host.start(
        arguments=with_passed(arguments, fixed, options),
        is_async=_is_async(options),
        device=placement.device,
    )


def _memory(placement: Placement, options: EngineOptions) -> dict[str, Any]:
    if placement.device == "cuda":
        return {
            "gpu_memory_utilization": 0.3 if isinstance(options, TrainOptions) else 0.9,
            "enable_sleep_mode": getattr(options, "sleep_level", None) != 0,
        }
    passed = options.vllm_engine_kwargs
    if options.vllm_gpu_memory_utilization or "gpu_memory_utilization" in passed:
        return {}
    return {"kv_cache_memory_bytes": min(free_memory(torch.device("cpu")) // 4, MOST_CPU_CACHE)}


def _is_async(options: EngineOptions) -> bool:
    copies = options.vllm_engine_kwargs.get("data_parallel_size", options.vllm_data_parallel_size)
    if copies != 1 and options.vllm_use_async_engine is False:
        raise StropError("vllm_data_parallel_size above 1 needs vllm_use_async_engine.")
    return copies != 1 or bool(options.vllm_use_async_engine)
