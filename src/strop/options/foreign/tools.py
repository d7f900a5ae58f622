"""How a config is known to be another tool's, and what that tool assumes for keys left out."""

import re
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.options.foreign.names import NATIVE
from strop.options.foreign.settings import Settings, as_list


@dataclass(frozen=True)
class Tool:
    name: str
    marks: str  # keys that neither Transformers nor TRL has; those joined by + count together
    defaults: Callable[[Settings], dict[str, Any]]
    per_device_batch_size: int
    rows_per_step: int  # what accumulation is raised to, if it is not given
    sampling: dict[str, Any]  # in chat and batch inference

    def evidence(self, keys: Collection[str], native: Set[str]) -> int:
        marks = [set(mark.split("+")) for mark in self.marks.split()]
        return sum(mark <= set(keys) and not mark <= native for mark in marks)


def _llama_factory_defaults(settings: Settings) -> dict[str, Any]:
    stage = settings.value("stage", "sft")
    defaults = {
        "learning_rate": 5e-5,
        "num_train_epochs": 3,
        "max_length": 2048,
        "packing": stage == "pt",
    }
    if settings.value("tuner_type", "lora") == "lora":
        defaults["lora_rank"] = 8
    if stage in ("dpo", "kto"):
        defaults["beta"] = 0.1
    if stage == "ppo":
        defaults |= {"beta": 0.2, "target_kl": 6, "num_iterations": 4}
        defaults |= LLAMA_FACTORY.sampling | {"max_completion_length": 1024}
    sources = as_list(settings.value("dataset")) + as_list(settings.value("val_dataset"))
    return defaults | ({"dataset_dir": "data"} if any(map(_is_bare_name, sources)) else {})


def _is_bare_name(source: Any) -> bool:
    name = re.fullmatch(r"([^/\\*?#]+)(#\d+)?", source) if isinstance(source, str) else None
    return name is not None and not Path(name[1]).is_file()


def _swift_defaults(settings: Settings) -> dict[str, Any]:
    full = settings.value("tuner_type") == "full"
    defaults: dict[str, Any] = {
        "learning_rate": 1e-5 if full else 1e-4,
        "num_train_epochs": 3,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
    }
    if not full:
        defaults |= {"lora_rank": 8, "lora_alpha": 32, "lora_dropout": 0.05}
    if "dataset_weights" in settings:
        defaults["stopping_strategy"] = "first_exhausted"
    if settings.value("loss_type") == "simpo":
        defaults |= {"simpo_gamma": 1, "sft_weight": 1}
    if settings.value("stage") == "ppo":
        defaults |= {"num_iterations": 4, "temperature": 0.9, "max_completion_length": 512}
    if settings.value("stage") == "grpo":
        defaults |= {"beta": 0.04, "temperature": 0.9, "max_completion_length": 512}
        defaults |= {"truncation_strategy": "left", "loss_type": "grpo"}
    return defaults


LLAMA_FACTORY = Tool(
    "LLaMA-Factory",
    """
    finetuning_type cutoff_len adapter_name_or_path training_stage pref_beta pref_loss plot_loss
    mix_strategy model_name_or_path+template model_name_or_path+stage+do_train
    """,
    _llama_factory_defaults,
    per_device_batch_size=8,
    rows_per_step=1,
    sampling={"temperature": 0.95, "top_p": 0.7, "top_k": 50},
)
SWIFT = Tool(
    "ms-swift",
    """
    train_type rlhf_type split_dataset_ratio adapters external_plugins use_hf attn_impl loss_scale
    quant_bits add_version tuner_type+target_modules
    tuner_type+torch_dtype+per_device_train_batch_size
    """,
    _swift_defaults,
    per_device_batch_size=1,
    rows_per_step=16,
    sampling={},
)


def recognise(config: Collection[str], flags: Collection[str], own: Set[str]) -> Tool | None:
    """The config decides if it can: a flag must not change what the rest of a file means."""
    native = {*NATIVE, *own}
    if config and set(config) <= native:
        return None
    for keys in (config, {*config, *flags}):
        if lead := LLAMA_FACTORY.evidence(keys, native) - SWIFT.evidence(keys, native):
            return LLAMA_FACTORY if lead > 0 else SWIFT
    return None
