"""Classifiers, reward models and both kinds of reranker."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from strop.errors import StropError
from strop.inference.tasks.causal import CausalReader
from strop.inference.tasks.files import ModelFiles
from strop.inference.tasks.outside import AskingReader, PooledCausalReader, plain_reader
from strop.inference.tasks.plain import PlainReader
from strop.inference.tasks.task import Encoded, Task, checked_text
from strop.options.tasks import TaskOptions

# Qwen3-Reranker was trained on these very words.
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_OPENING = f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n"
QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def _scorer(
    files: ModelFiles, options: TaskOptions
) -> tuple[CausalReader | PlainReader, list[str]]:
    """A model with a score head, and the names of its outputs."""
    source = files.source
    others = [name for name, _ in files.modules if name != "Transformer"]
    if others and files.task == "reranker":
        raise StropError(f"Strop can't run the module {others[0]} of the reranker {source.name}.")
    if files.is_tuned_here or files.has_reward_head:
        causal = (PooledCausalReader if options.is_outside else CausalReader)(source, options, True)
        return causal, causal.renderer.labels or ["LABEL_0"]
    plain = plain_reader(files, options, pooling=None)
    names = plain.config.id2label
    return plain, [str(names[number]) for number in sorted(names)]


class Classifier(Task):
    reader: CausalReader | PlainReader

    def __init__(self, files: ModelFiles, options: TaskOptions) -> None:
        self.reader, self.labels = _scorer(files, options)
        is_plain = isinstance(self.reader, PlainReader)
        self._problem = files.config.get("problem_type") if is_plain else None

    def classify(self, texts: Iterable[Any], truncate: bool = False) -> np.ndarray:
        """[texts, labels] probabilities. A reward model or a regression gives its raw scores."""
        return self.run(self.encode_all(texts, truncate))

    def _run(self, encoded: list[Encoded]) -> Tensor:
        logits = self.reader.logits(encoded)
        if len(self.labels) == 1 or self._problem == "regression":
            return logits
        is_multiple = self._problem == "multi_label_classification"
        return logits.sigmoid() if is_multiple else logits.softmax(-1)


class Reranker(Task):
    """A cross-encoder, or a reward model that takes the document for the query's answer."""

    reader: CausalReader | PlainReader

    def __init__(self, files: ModelFiles, options: TaskOptions) -> None:
        self.reader, labels = _scorer(files, options)
        self._activates = options.reranker_use_activation
        if len(labels) > 2:
            raise StropError(
                f"{options.model} has {len(labels)} labels, so it is no reranker. "
                "Use task_type seq_cls."
            )

    def rerank(self, query: str, documents: Iterable[str], truncate: bool = False) -> np.ndarray:
        """A score for each document, in their order. Higher is more relevant."""
        documents = [documents] if isinstance(documents, str) else documents
        return self.run(self.encode_all([(query, document) for document in documents], truncate))

    def _encode(self, item: Any, truncate: bool) -> Encoded:
        match item:
            case (str(query), str(document)):
                return self._encode_pair(checked_text(query), checked_text(document), truncate)
        raise StropError("expected a query and a document, both as text.")

    def _encode_pair(self, query: str, document: str, truncate: bool) -> Encoded:
        return self.reader.encode_pair(query, document, truncate)

    def _logits(self, encoded: list[Encoded]) -> Tensor:
        """[items, 1], or [items, 2] against and for."""
        return self.reader.logits(encoded)

    def _run(self, encoded: list[Encoded]) -> Tensor:
        logits = self._logits(encoded)
        scores = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        return scores.sigmoid() if self._activates else scores


class GenerativeReranker(Reranker):
    """Asks a causal model if the document fits, and weighs its "yes" against its "no"."""

    reader: CausalReader

    def __init__(self, files: ModelFiles, options: TaskOptions) -> None:
        if files.is_encoder:
            raise StropError(f"{options.model} writes no text. Use task_type reranker.")
        self.reader = (AskingReader if options.is_outside else CausalReader)(files.source, options)
        self._activates = options.reranker_use_activation
        self._instruction = self.reader.renderer.template.system or INSTRUCTION
        self._is_qwen = str(files.config.get("model_type")).startswith("qwen3") and (
            "<|im_start|>" in self.reader.tokenizer.get_added_vocab()
        )
        answers = self.reader.renderer.pieces.encode(["no", "yes"])
        if any(len(ids) != 1 for ids in answers):
            raise StropError(f'{options.model} needs one token for "yes", and one for "no".')
        self._answer_ids = [ids[0] for ids in answers]

    def _encode_pair(self, query: str, document: str, truncate: bool) -> Encoded:
        """Truncated, the document loses its end, so that the question stays whole."""
        ids, tokenizer = self._question(query, document), self.reader.tokenizer
        while truncate and document and (excess := len(ids) - self.reader.longest) > 0:
            tokens = tokenizer.encode(document, add_special_tokens=False, verbose=False)
            document = document[: min(len(tokenizer.decode(tokens[:-excess])), len(document) - 1)]
            ids = self._question(query, document)
        return Encoded(ids)

    def _question(self, query: str, document: str) -> list[int]:
        text = f"<Instruct>: {self._instruction}\n<Query>: {query}\n<Document>: {document}"
        renderer = self.reader.renderer
        if self._is_qwen:  # not by its chat template, which differs between its releases
            return renderer.pieces.encode([QWEN_OPENING + text + QWEN_CLOSING])[0].tolist()
        messages = [{"role": "system", "content": JUDGE}, {"role": "user", "content": text}]
        return renderer.prompt_ids(messages, enable_thinking=False)

    def _logits(self, encoded: list[Encoded]) -> Tensor:
        return self.reader.token_logits(encoded, self._answer_ids)
