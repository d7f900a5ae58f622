"""vLLM, SGLang and LMDeploy, under ms-swift's names. Most are an engine's own, after the prefix."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from strop.options.base import JsonObject, OnlyFor, Options
from strop.options.sampling import RL

TITLES = {"vllm": "vLLM", "sglang": "SGLang", "lmdeploy": "LMDeploy"}
VLLM, SGLANG, LMDEPLOY = (OnlyFor("infer_backend", name) for name in TITLES)
HERE = OnlyFor("vllm_mode", "colocate")  # a server has its own
Fraction = Annotated[float, Field(gt=0, le=1)]


class VllmOptions(Options):
    """vLLM"""

    vllm_gpu_memory_utilization: Annotated[Fraction | None, VLLM, RL, HERE] = None
    """vLLM's share of each device's memory. By default 0.9, and 0.3 beside a trainer."""
    vllm_tensor_parallel_size: Annotated[PositiveInt, VLLM, RL, HERE] = 1
    """The devices that each layer is split over."""
    vllm_pipeline_parallel_size: Annotated[PositiveInt, VLLM, RL, HERE] = 1
    """The stages that the layers are divided into."""
    vllm_data_parallel_size: Annotated[PositiveInt, VLLM, RL, HERE] = 1
    """The copies of the model that share the requests."""
    vllm_enable_expert_parallel: Annotated[bool, VLLM, RL, HERE] = False
    """Give each device whole experts."""
    vllm_distributed_executor_backend: Annotated[Literal["mp", "ray"] | None, VLLM, RL, HERE] = None
    """What runs the workers: `mp` for local processes, or `ray`. By default, one process for each
    device."""
    vllm_max_model_len: Annotated[Annotated[int, Field(ge=2)] | None, VLLM, RL, HERE] = None
    """The most tokens in a prompt and its completion. By default the model's limit, or what fits
    in the cache."""
    vllm_max_num_seqs: Annotated[PositiveInt | None, VLLM, RL, HERE] = None
    """Replaces `max_batch_size`."""
    vllm_enable_prefix_caching: Annotated[bool | None, VLLM, RL, HERE] = None
    """Reuse what was computed for a prefix. By default, where vLLM can."""
    vllm_enforce_eager: Annotated[bool, VLLM, RL, HERE] = False
    """Use neither compilation nor CUDA graphs: a quicker start, and slower steps."""
    vllm_disable_custom_all_reduce: Annotated[bool, VLLM, RL, HERE] = True
    """Use NCCL in place of vLLM's own kernel."""
    vllm_disable_cascade_attn: Annotated[bool | None, VLLM, RL, HERE] = None
    """Do without the attention kernel for shared prefixes. By default, as vLLM chooses."""
    vllm_quantization: Annotated[str | None, VLLM, RL, HERE] = None
    """One of vLLM's methods, such as `fp8`."""
    vllm_speculative_config: Annotated[JsonObject | None, VLLM, RL, HERE] = None
    """vLLM's settings for speculative decoding, as a JSON object."""
    vllm_enable_lora: Annotated[bool | None, VLLM, RL, HERE] = None
    """True starts vLLM ready for adapters, and false merges each into the weights. By default, it
    is made ready once there is one."""
    vllm_max_lora_rank: Annotated[Annotated[int, Field(ge=1, le=512)] | None, VLLM, RL, HERE] = None
    """The rank to make room for. An adapter that needs more gets more."""
    vllm_use_async_engine: Annotated[bool | None, VLLM, RL, HERE] = None
    """Use vLLM's asynchronous engine. By default, only with data parallelism, which needs it."""
    full_determinism: Annotated[bool, VLLM, RL, HERE] = False
    """Make vLLM's results independent of what else is in its batch, at a cost in speed."""
    vllm_engine_kwargs: Annotated[JsonObject, VLLM, RL, HERE] = {}
    """Any other of vLLM's engine arguments, as a JSON object."""


class SglangOptions(Options):
    """SGLang"""

    sglang_tp_size: Annotated[PositiveInt, SGLANG, RL] = 1
    """The devices that each layer is split over."""
    sglang_pp_size: Annotated[PositiveInt, SGLANG, RL] = 1
    """The stages that the layers are divided into."""
    sglang_dp_size: Annotated[PositiveInt, SGLANG, RL] = 1
    """The copies of the model or, with DP attention, of its attention."""
    sglang_ep_size: Annotated[PositiveInt, SGLANG, RL] = 1
    """The devices that the experts are divided among."""
    sglang_enable_ep_moe: Annotated[bool, SGLANG, RL] = False
    """Divide the experts among all `sglang_tp_size` devices, unless `sglang_ep_size` is set."""
    sglang_enable_dp_attention: Annotated[bool, SGLANG, RL] = False
    """Data parallelism for attention alone."""
    sglang_mem_fraction_static: Annotated[Fraction | None, SGLANG, RL] = None
    """The share of each device's memory for the weights and the KV cache."""
    sglang_context_length: Annotated[Annotated[int, Field(ge=8)] | None, SGLANG, RL] = None
    """The most tokens in a prompt and its completion. By default, the model's limit."""
    sglang_disable_cuda_graph: Annotated[bool, SGLANG, RL] = False
    """Use no CUDA graphs."""
    sglang_quantization: Annotated[str | None, SGLANG, RL] = None
    """One of SGLang's methods, such as `fp8`."""
    sglang_kv_cache_dtype: Annotated[str, SGLANG, RL] = "auto"
    """The precision of the KV cache, such as `fp8_e4m3`."""
    sglang_disable_custom_all_reduce: Annotated[bool, SGLANG, RL] = True
    """Use NCCL in place of SGLang's own kernel."""
    sglang_speculative_algorithm: Annotated[str | None, SGLANG, RL] = None
    """Such as `EAGLE`, `NEXTN` or `NGRAM`."""
    sglang_speculative_num_steps: Annotated[PositiveInt | None, SGLANG, RL] = None
    """The draft model's steps."""
    sglang_speculative_eagle_topk: Annotated[PositiveInt | None, SGLANG, RL] = None
    """The branches in each of those steps."""
    sglang_speculative_num_draft_tokens: Annotated[PositiveInt | None, SGLANG, RL] = None
    """The drafted tokens that are checked at once."""
    sglang_engine_kwargs: Annotated[JsonObject, SGLANG, RL] = {}
    """Any other of SGLang's server arguments, as a JSON object."""


class LmdeployOptions(Options):
    """LMDeploy"""

    lmdeploy_tp: Annotated[PositiveInt, LMDEPLOY, RL] = 1
    """The devices that each layer is split over."""
    lmdeploy_session_len: Annotated[Annotated[int, Field(ge=2)] | None, LMDEPLOY, RL] = None
    """The most tokens in a prompt and its completion. By default, the model's limit."""
    lmdeploy_cache_max_entry_count: Annotated[Fraction, LMDEPLOY, RL] = 0.8
    """The KV cache's share of the memory that the weights leave."""
    lmdeploy_quant_policy: Annotated[NonNegativeInt, LMDEPLOY, RL] = 0
    """4 or 8 rounds the KV cache to that many bits."""
    lmdeploy_vision_batch_size: Annotated[PositiveInt, LMDEPLOY, RL] = 1
    """The batch size of a model's vision encoder. Strop itself sends no images."""
    lmdeploy_engine_kwargs: Annotated[JsonObject, LMDEPLOY, RL] = {}
    """Any other fields of LMDeploy's engine config, as a JSON object."""


class OutsideOptions(LmdeployOptions, SglangOptions, VllmOptions):
    def engine_arguments(self, backend: str, *others: str) -> dict[str, Any]:
        """The options that have a value, under the engine's names. `others` are Strop's own."""
        prefix, skipped = f"{backend}_", {"engine_kwargs", *others}
        names = (name for name in OutsideOptions.model_fields if name.startswith(prefix))
        values = {name.removeprefix(prefix): getattr(self, name) for name in names}
        return {name: v for name, v in values.items() if v is not None and name not in skipped}


# The others change only speed, memory and rounding.
CHANGE_RESULTS = {
    *("vllm_max_model_len", "vllm_quantization", "vllm_speculative_config", "vllm_engine_kwargs"),
    *("sglang_context_length", "sglang_quantization", "sglang_kv_cache_dtype"),
    *(name for name in SglangOptions.model_fields if "speculative" in name),  # they drop the seed
    *("sglang_engine_kwargs", "lmdeploy_session_len", "lmdeploy_quant_policy"),
    "lmdeploy_engine_kwargs",
}
