"""Embeddings, classes and rankings: their inputs, and their replies."""

from base64 import b64encode
from typing import Any

import numpy as np

from strop.inference.tasks import Classifier, Embedder, Encoded, Reranker
from strop.inference.tasks.task import Task
from strop.server.errors import ApiError
from strop.server.fields import EmbeddingFields, InputFields, RerankFields, listed
from strop.server.prompts import text_messages


def encode(task: Task, fields: InputFields | RerankFields) -> list[Encoded]:
    return task.encode_all(_items(fields), fields.truncate)


def embeddings(task: Embedder, fields: EmbeddingFields, vectors: np.ndarray) -> dict[str, Any]:
    if (size := fields.dimensions or task.size) > task.size:
        raise ApiError(400, f"This model's vectors have {task.size} dimensions.", "dimensions")
    if size < task.size:  # a shortened vector keeps its length, as OpenAI's do
        whole, kept = (np.linalg.norm(part, axis=1) for part in (vectors, vectors[:, :size]))
        vectors = vectors[:, :size] * (whole / np.maximum(kept, 1e-12))[:, None]
    if fields.encoding_format == "base64":
        written = [b64encode(vector.tobytes()).decode() for vector in vectors.astype("<f4")]
    else:
        written = vectors.tolist()
    data = [{"object": "embedding", "index": i, "embedding": one} for i, one in enumerate(written)]
    return {"object": "list", "data": data}


def classes(task: Classifier, _: InputFields, rows: np.ndarray) -> dict[str, Any]:
    data = [
        {
            "index": i,
            "label": task.labels[row.argmax()],
            "probs": row.tolist(),
            "num_classes": len(row),
        }
        for i, row in enumerate(rows)
    ]
    return {"object": "list", "labels": task.labels, "data": data}


def ranking(_: Reranker, fields: RerankFields, scores: np.ndarray) -> dict[str, Any]:
    documents, results = _documents(fields), []
    for index in np.argsort(-scores, kind="stable")[: fields.top_n].tolist():
        document = {"document": {"text": documents[index]}} if fields.return_documents else {}
        results.append({"index": index, "relevance_score": float(scores[index])} | document)
    return {"results": results}


def _items(fields: InputFields | RerankFields) -> list[Any]:
    if isinstance(fields, RerankFields):
        return [(fields.query, document) for document in _documents(fields)]
    if fields.input is not None and fields.messages is None:
        return listed(fields.input)
    if fields.messages is not None and fields.input is None:
        return [text_messages(fields.messages)]
    raise ApiError(400, "Give either input or messages.", "input")


def _documents(fields: RerankFields) -> list[str]:
    return [one if isinstance(one, str) else one.text for one in fields.documents]
