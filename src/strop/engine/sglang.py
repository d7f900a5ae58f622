from typing import Any

from strop.engine.outside import OutsideEngine, Placement, with_passed
from strop.engine.staging import write_merged
from strop.options import EngineOptions, SamplingOptions


class SglangEngine(OutsideEngine):
    reserved = 6

    def _load(self) -> None:
        model, folder = self.source.base, self.host.folder
        if self.source.adapter:
            model = write_merged(self.source, self.placement.dtype, folder / "model")
        self.renderer.tokenizer.save_pretrained(folder / "tokenizer")
        longest = start_sglang(self.placement, self.options, model, is_embedding=False)
        self._fit_context(longest, is_chosen=bool(self.options.sglang_context_length))

    def _check(self, options: SamplingOptions) -> None:
        super()._check(options)
        if options.repetition_penalty > 2:
            raise self._refusal("a repetition_penalty above 2")

    def _has_logprobs(self, options: SamplingOptions) -> bool:
        """It takes them before it cuts."""
        return not (options.truncates and options.temperature)


def start_sglang(
    placement: Placement, options: EngineOptions, model: str, is_embedding: bool
) -> int:
    """The tokenizer is in the host's folder."""
    dropped = "enable_ep_moe", "enable_dp_attention", "disable_cuda_graph"  # by SGLang 1.0
    arguments: dict[str, Any] = options.engine_arguments("sglang", *dropped)
    if options.sglang_enable_ep_moe and options.sglang_ep_size == 1:
        arguments["ep_size"] = options.sglang_tp_size
    if options.sglang_enable_dp_attention:
        arguments["attn_dp_size"] = arguments.pop("dp_size")
    for phase in ("prefill", "decode") if options.sglang_disable_cuda_graph else ():
        arguments[f"disable_{phase}_cuda_graph"] = True
    arguments |= {"dtype": placement.dtype, "max_running_requests": options.max_batch_size}
    arguments |= options.step_tokens_as("chunked_prefill_size")
    fixed = {
        "model_path": model,
        "tokenizer_path": str(placement.host.folder / "tokenizer"),
        "trust_remote_code": options.trust_remote_code,
        "is_embedding": is_embedding,
        "grammar_backend": "llguidance",
        "incremental_streaming_output": False,
    }
    return placement.host.start(arguments=with_passed(arguments, fixed, options))
