"""What vLLM mixes into its workers, as their `worker_extension_cls`."""

from typing import Any

from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead


class WorkerExtension:
    def strop_adaptable_layers(self: Any, layers: list[str]) -> list[str]:
        """Of these, by Transformers' names. vLLM passes over an adapter's others in silence."""
        model, names = self.get_model(), set()
        parts = getattr(model, "packed_modules_mapping", {})
        for name, module in model.named_modules():
            if isinstance(module, BaseLayerWithLoRA):
                parent, _, last = name.rpartition(".")
                names |= {f"{parent}.{part}" for part in parts.get(last, [last])}
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        renamed = mapper.get_rename_mapper().map_name if mapper else str
        return [layer for layer in layers if renamed(layer) in names]

    def strop_repack_head(self: Any) -> None:
        """On a CPU, a tied head multiplies by a packed copy, which a reload leaves as it was."""
        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)
