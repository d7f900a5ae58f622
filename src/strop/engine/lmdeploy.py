from strop.engine.outside import OutsideEngine, with_passed
from strop.engine.staging import write_merged
from strop.options import SamplingOptions


class LmdeployEngine(OutsideEngine):
    lacks = "presence_penalty", "frequency_penalty", "logit_bias", "grammar"

    def _load(self) -> None:
        options, model = self.options, self.source.base
        if options.dtype == "float32":
            raise self._refusal("dtype float32")
        if self.source.adapter:
            model = write_merged(self.source, options.dtype, self.host.folder / "model")
            self.renderer.tokenizer.save_pretrained(model)
        arguments = options.engine_arguments("lmdeploy", "vision_batch_size")
        arguments |= {"dtype": options.dtype, "max_batch_size": options.max_batch_size}
        arguments |= options.step_tokens_as("max_prefill_token_num")
        sees = hasattr(self.config, "vision_config") and not self.source.adapter
        longest = self.host.start(
            model=model,
            arguments=with_passed(arguments, {}, options),
            trust=options.trust_remote_code,
            vision_batch_size=options.lmdeploy_vision_batch_size if sees else None,
        )
        self._fit_context(longest, is_chosen=bool(options.lmdeploy_session_len))

    def _has_logprobs(self, options: SamplingOptions) -> bool:
        """Its two engines take them at different points, and it chooses the engine."""
        return False
