"""What a model is used for, once it is trained."""

from typing import Literal

from strop.options.schema import EngineOptions

TaskType = Literal["causal_lm", "embedding", "seq_cls", "reranker", "generative_reranker"]


class TaskOptions(EngineOptions):
    """Task"""

    task_type: Literal["auto", TaskType] = "auto"
    """Write text, embed it, classify it, or score documents for a query. `auto` goes by the
    model's files."""
    reranker_use_activation: bool = True
    """Give a reranker's scores from 0 to 1, instead of logits."""
