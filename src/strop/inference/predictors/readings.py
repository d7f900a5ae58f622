"""Rows for the models that read instead of write: embedders, classifiers and rerankers."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched, islice
from typing import Any

import numpy as np

from strop.data.conversation import Conversation
from strop.data.layouts.columns import ANSWERS, REJECTED, plain
from strop.data.layouts.fields import Fields
from strop.data.layouts.values import as_json, as_text, is_blank
from strop.errors import StropError
from strop.inference.predictors.base import Line, Predictor
from strop.inference.rows import NumberedRow
from strop.inference.tasks import Encoded, load_task
from strop.runs.folder import Record

DOCUMENT = ("document", "passage")
DOCUMENTS = ("documents", "passages", "positive_messages", "negative_messages")


class _Reading(Predictor):
    @abstractmethod
    def inputs(self, row: Conversation) -> list[Any]: ...

    @abstractmethod
    def line(self, row: Conversation, outputs: list[np.ndarray], task: Any) -> Record: ...

    def predict(self, rows: Iterator[NumberedRow]) -> Iterator[Line]:
        task = load_task(self.options)
        if self.options.max_length:
            task.reader.longest = min(task.reader.longest, self.options.max_length)
        for chunk in batched(rows, self.options.max_batch_size):
            lines: dict[int, Record] = {}
            ready: list[tuple[NumberedRow, Conversation, list[Encoded]]] = []
            for row in chunk:
                try:
                    read = self.read(row)
                    encoded = [task.encode(one, self.options.truncate) for one in self.inputs(read)]
                    ready.append((row, read, encoded))
                except StropError as error:
                    lines[row.number] = self.failure(row, error)
            outputs = iter(task.run([one for _, _, encoded in ready for one in encoded]))
            for row, read, encoded in ready:
                own = list(islice(outputs, len(encoded)))
                lines[row.number] = self.line(read, own, task) | self.other_columns(row, read)
            yield from sorted(lines.items())


class Embeddings(_Reading):
    def read(self, row: NumberedRow) -> Conversation:
        return replace(row.read("grpo"), solution=None)

    def inputs(self, row: Conversation) -> list[Any]:
        if len(row.prompt) == 1:
            return [row.prompt[0]["content"]]
        return [replace(row, messages=row.prompt)]

    def line(self, row: Conversation, outputs: list[np.ndarray], task: Any) -> Record:
        return {"response": _short(outputs[0]), "prompt": row.written_prompt}


class Classes(_Reading):
    """A row is judged whole, with any answer. Of a pair, a reward model scores both sides."""

    def read(self, row: NumberedRow) -> Conversation:
        fields = Fields(row.cells, row.spelling)
        read = row.read("rm" if fields.first(REJECTED) or fields.ranked_answers() else "unlabelled")
        read.cells = row.cells
        return read

    def inputs(self, row: Conversation) -> list[Any]:
        if row.rejected:
            return [row, replace(row, messages=row.prompt + row.rejected)]
        return [row if row.text is None else row.text]

    def line(self, row: Conversation, outputs: list[np.ndarray], task: Any) -> Record:
        labels, prompt = task.labels, {"prompt": row.text or row.messages}
        if len(labels) == 1:
            scores = [_short(output)[0] for output in outputs]
            return dict(zip(("response", "rejected_response"), scores, strict=False)) | prompt
        line = {
            "response": labels[outputs[0].argmax()],
            "probabilities": dict(zip(labels, _short(outputs[0]), strict=True)),
        }
        if not row.rejected and row.target is not None:
            line["reference"] = _as_label(row.target, labels)
        return line | prompt


class Relevance(_Reading):
    """The query is the row's prompt. Its answer is the document, unless a column holds those."""

    def read(self, row: NumberedRow) -> Conversation:
        read, names = row.read("grpo"), self._names(row)
        if lists := [names[name] for name in DOCUMENTS if name in names]:
            documents = [d for name in lists for d in _documents(row.cells[name], name)]
            read.target = documents
        elif name := next((names[name] for name in DOCUMENT if name in names), None):
            read.target = as_text(row.cells[name], f"'{name}'")
        elif isinstance(read.solution, str):
            read.target = read.solution
        if not read.target:
            raise Fields(row.cells, row.spelling).lack_of(
                ANSWERS, "a reranker needs the column 'document' or 'documents'"
            )
        return read

    def shown_columns(self, row: NumberedRow, read: Conversation) -> Iterable[Any]:
        names = self._names(row)
        own = [names[name] for name in (*DOCUMENT, *DOCUMENTS) if name in names]
        return [*super().shown_columns(row, read), *own]

    def inputs(self, row: Conversation) -> list[Any]:
        documents = row.target if isinstance(row.target, list) else [row.target]
        return [(row.prompt[-1]["content"], document) for document in documents]

    def line(self, row: Conversation, outputs: list[np.ndarray], task: Any) -> Record:
        scores, query = _short(np.array(outputs)), row.prompt[-1]["content"]
        if isinstance(row.target, list):
            return {"response": scores, "prompt": query, "documents": row.target}
        return {"response": scores[0], "prompt": query, "document": row.target}

    @staticmethod
    def _names(row: NumberedRow) -> dict[str, Any]:
        """The columns that are filled in, by their plain or their new names."""
        filled = {plain(name): name for name, cell in row.cells.items() if not is_blank(cell)}
        renamed = row.spelling.known_names(row.cells).items()
        return filled | {new: old for new, old in renamed if plain(old) in filled}


def _documents(cell: Any, name: str) -> list[str]:
    """Texts, or ms-swift's lists of messages."""
    listed = as_json(cell, f"'{name}'")
    if not isinstance(listed, list):
        raise StropError(f"'{name}' should be a list.")
    texts = []
    for item in listed:
        match item:
            case [*_, {"content": text}] | {"text": text} | text:
                texts.append(as_text(text, f"an item of '{name}'"))
    return texts


def _as_label(written: str, labels: list[str]) -> str:
    """Datasets often number the classes that a model names, or write them in another case."""
    folded = {label.casefold(): label for label in labels}
    if written in labels or any(label.lstrip("-").isdecimal() for label in labels):
        return written
    return (dict(zip(map(str, range(len(labels))), labels, strict=True)) | folded).get(
        written.casefold(), written
    )


def _short(numbers: np.ndarray) -> list[float]:
    """The fewest digits that give the same float32, instead of seventeen."""
    return list(map(float, numbers.astype(np.float32).astype(str).tolist()))
