"""Models that read instead of write: embedders, classifiers and rerankers."""

from strop.errors import StropError
from strop.garbage import collector_paused
from strop.inference.tasks.embedding import Embedder
from strop.inference.tasks.files import ModelFiles
from strop.inference.tasks.scoring import Classifier, GenerativeReranker, Reranker
from strop.inference.tasks.task import Encoded
from strop.options.tasks import TaskOptions, TaskType
from strop.runs.source import locate

__all__ = ["Classifier", "Embedder", "Encoded", "Reranker", "load_task", "task_of"]


def task_of(options: TaskOptions) -> TaskType:
    """Resolves `auto`, without loading weights."""
    return ModelFiles(locate(options)).task if options.task_type == "auto" else options.task_type


@collector_paused()
def load_task(options: TaskOptions) -> Embedder | Classifier | Reranker:
    if options.int8_weights or options.speculative_model:
        raise StropError("int8_weights and speculative_model are for models that write text.")
    files = ModelFiles(locate(options))
    task = files.task if options.task_type == "auto" else options.task_type
    backend = options.infer_backend
    if task != "causal_lm" and (
        backend == "lmdeploy" or (backend == "sglang" and task != "embedding")
    ):
        raise StropError(f"infer_backend {backend} does not support task_type {task}. Use vllm.")
    match task:
        case "embedding":
            return Embedder(files, options)
        case "seq_cls":
            return Classifier(files, options)
        case "reranker":
            return Reranker(files, options)
        case "generative_reranker":
            return GenerativeReranker(files, options)
    raise StropError(
        f"{options.model} writes text. To use it otherwise, set task_type to embedding or "
        "generative_reranker."
    )
