from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from strop.data.conversation import Conversation
from strop.errors import StropError
from strop.inference.tasks.causal import CausalReader
from strop.inference.tasks.files import ModelFiles
from strop.inference.tasks.outside import PooledCausalReader, plain_reader
from strop.inference.tasks.plain import PlainReader
from strop.inference.tasks.pooling import Pooling
from strop.inference.tasks.task import Encoded, Task, read_item
from strop.options.tasks import TaskOptions
from strop.runs.source import loading


class Embedder(Task):
    reader: CausalReader | PlainReader

    def __init__(self, files: ModelFiles, options: TaskOptions) -> None:
        source = files.source
        with loading(source.name):
            self._pooling = Pooling(files)
            settings = files.read("sentence_bert_config.json")
            general = files.read("config_sentence_transformers.json")
            name = general.get("default_prompt_name")
            self._prompt: str = general["prompts"][name] if name else ""
            self._lowers = bool(settings.get("do_lower_case"))
            self._is_sentence_model = bool(files.modules)
            is_causal = files.writes or files.is_tuned_here
            if is_causal and self._pooling.modes == ["lasttoken"]:
                if options.infer_backend == "sglang" and self._pooling.layers != [F.normalize]:
                    raise StropError("SGLang gives normalized vectors, with no Dense module.")
                kind = PooledCausalReader if options.is_outside else CausalReader
                self.reader = reader = kind(source, options)
                positions = reader.longest
                if not reader.has_states:
                    raise StropError("Strop can't reach this model's hidden states.")
            else:
                self.reader = plain_reader(files, options, self._pooling)
                positions = self.reader.positions
            if longest := settings.get("max_seq_length"):
                self.reader.longest = min(longest, positions)
            self._skipped = 0 if self._pooling.includes_prompt else self._prompt_length()
            self.size: int = self.run([]).shape[1]

    def embed(self, texts: Iterable[Any], truncate: bool = False) -> np.ndarray:
        """[texts, size]"""
        return self.run(self.encode_all(texts, truncate))

    def _encode(self, item: Any, truncate: bool) -> Encoded:
        item = read_item(item)
        if isinstance(item, Conversation):
            if item.text is not None:
                item = item.text
            elif self._is_sentence_model and len(item.messages) == 1:  # it was trained on bare text
                item = item.messages[0]["content"]
        if not isinstance(item, str):
            return self.reader.encode(item, truncate)
        encoded = self._encode_text(self._prompt + item, truncate)
        return replace(encoded, prompt_length=self._skipped)

    def _encode_text(self, text: str, truncate: bool) -> Encoded:
        return self.reader.encode(text.lower() if self._lowers else text, truncate)

    def _prompt_length(self) -> int:
        """Without the token that closes a text."""
        ids = self._encode_text(self._prompt, truncate=True).token_ids if self._prompt else []
        return len(ids) - bool(ids and ids[-1] in self.reader.tokenizer.all_special_ids)

    def _run(self, encoded: list[Encoded]) -> Tensor:
        pooling = self._pooling
        if isinstance(self.reader, CausalReader):
            return self.reader.last_states(encoded, pooling.finish)
        return pooling.finish(self.reader.pooled(encoded, pooling))
