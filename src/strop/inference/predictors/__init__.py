"""What a job does with each row: answer it, measure its likelihood, or run another task on it."""

from strop.inference.predictors.answers import Answers
from strop.inference.predictors.base import Predictor
from strop.inference.predictors.likelihood import DocumentLikelihood, Likelihood
from strop.inference.predictors.readings import Classes, Embeddings, Relevance
from strop.inference.tasks import task_of
from strop.options.inference import JobOptions

__all__ = ["Answers", "Classes", "DocumentLikelihood", "Likelihood", "Predictor", "predictor_for"]

_KINDS: dict[str, type[Predictor]] = {
    "causal_lm": Answers,
    "embedding": Embeddings,
    "seq_cls": Classes,
    "reranker": Relevance,
    "generative_reranker": Relevance,
}


def predictor_for(options: JobOptions) -> Predictor:
    task = task_of(options)
    return _KINDS[task](options.model_copy(update={"task_type": task}))
