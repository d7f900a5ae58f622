"""What a model's small files say about it."""

import json
from functools import cache, cached_property
from typing import Any

from safetensors import safe_open
from transformers.models.auto import modeling_auto as auto

from strop.console import say
from strop.errors import StropError
from strop.model.scores import VALUE_HEAD
from strop.options.tasks import TaskType
from strop.runs.source import Source, find_file, loading


class ModelFiles:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.config = self.read("config.json")
        self.adapter_config = self.read("adapter_config.json") if source.adapter else {}
        with loading(source.name):
            self.architecture: str = (self.config.get("architectures") or [""])[0]

    def read(self, file: str, kind: type = dict) -> Any:
        """The adapter's JSON file or else the base model's. It is empty if there is none."""
        if not (path := find_file(self.source.holder(file), file)):
            return kind()
        with loading(str(path.parent)):
            value = json.loads(path.read_bytes())
        if not isinstance(value, kind):
            raise StropError(f"{path} should hold a JSON {'object' if kind is dict else 'list'}.")
        return value

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The class and the folder of each of sentence-transformers' modules."""
        listed = self.read("modules.json", list)
        try:
            return [(module["type"].rpartition(".")[2], module["path"] + "") for module in listed]
        except (KeyError, TypeError, AttributeError):
            name = self.source.name
            raise StropError(f"A module in modules.json of {name} has no type or path.") from None

    @cached_property
    def is_encoder(self) -> bool:
        """Whether its tokens see those after them too."""
        config, family = self.config, str(self.config.get("model_type"))
        if config.get("use_bidirectional_attention") is True or config.get("is_causal") is False:
            return True
        if family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            return not (config.get("is_decoder") or self.architecture.endswith("ForCausalLM"))
        return bool(config.get("is_encoder_decoder"))

    @cached_property
    def writes(self) -> bool:
        """Whether it has a causal model's head."""
        has_head = self.architecture.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
        return has_head and not self.is_encoder

    @cached_property
    def is_tuned_here(self) -> bool:
        """An export of another tool's model is not: it reads its inputs as that model does."""
        settings = self.source.settings()
        return bool(settings) and not settings.get("is_foreign")

    @cached_property
    def has_reward_head(self) -> bool:
        """In the file that LLaMA-Factory writes. PPO's value head, in the same file, is none."""
        return self._head_kind not in (None, "value")

    @cached_property
    def _head_kind(self) -> str | None:
        if not (path := find_file(self.source.name, VALUE_HEAD)):
            return None
        with loading(self.source.name), safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("kind", "unknown")

    @cached_property
    def task(self) -> TaskType:
        modules = [name for name, _ in self.modules]
        is_named = "qwen3-reranker" in self.source.base.lower()  # its files are a chat model's
        if "LogitScore" in modules or (is_named and self.writes):
            return "generative_reranker"
        if self.read("config_sentence_transformers.json").get("model_type") == "CrossEncoder":
            return "reranker"
        if self.adapter_config.get("task_type") == "SEQ_CLS" or self.has_reward_head:
            if self._head_kind == "unknown":
                _note_doubtful_head(self.source.name)
            return "seq_cls"
        if self.architecture.endswith("ForSequenceClassification") and "Pooling" not in modules:
            labels = self.config.get("id2label")
            has_one = len(labels) == 1 if isinstance(labels, dict) else False
            return "reranker" if has_one and self.is_encoder else "seq_cls"
        is_bare_encoder = self.is_encoder and not self.config.get("is_encoder_decoder")
        return "embedding" if modules or is_bare_encoder else "causal_lm"


@cache  # a command asks for the task several times
def _note_doubtful_head(name: str) -> None:
    say(
        f"{name} has a {VALUE_HEAD}, so it is read as a reward model. LLaMA-Factory's PPO runs "
        "write that file too: for one of those, give --task_type causal_lm."
    )
