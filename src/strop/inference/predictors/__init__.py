"""What a job does with each row: answer it, measure its likelihood, or run another task on it."""

from strop.inference.predictors.answers import Answers
from strop.inference.predictors.base import Predictor
from strop.inference.predictors.likelihood import Likelihood
from strop.inference.predictors.readings import Classes, Embeddings, Relevance
from strop.inference.tasks import task_of
from strop.options.inference import JobOptions

__all__ = ["Answers", "Classes", "Likelihood", "Predictor", "predictor_for"]


def predictor_for(options: JobOptions) -> Predictor:
    task = task_of(options)
    kinds = {"causal_lm": Answers, "embedding": Embeddings, "seq_cls": Classes}
    return kinds.get(task, Relevance)(options.model_copy(update={"task_type": task}))
