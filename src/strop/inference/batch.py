"""`strop infer`"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from strop.console import say
from strop.errors import StropError
from strop.inference.grading import Grader
from strop.inference.job import Job, default_name
from strop.inference.measures import measure, row_means
from strop.inference.metrics import reads_tokens
from strop.inference.origin import results_folder
from strop.inference.parallel import on_ranks
from strop.inference.predictors import predictor_for
from strop.inference.results import Results
from strop.inference.rows import Rows
from strop.options.inference import InferOptions
from strop.ranks import Ranks


def run_inference(options: InferOptions) -> Results:
    if not (options.dataset or options.val_dataset):
        raise StropError("The option 'dataset' is required.")
    return on_ranks(_infer, options)


def _infer(options: InferOptions, ranks: Ranks) -> Results:
    rows = Rows(options, Path(options.result_path or results_folder(options)))
    specs = [*options.metric, *options.reward_funcs]
    if reads_tokens(specs):
        options = options.model_copy(update={"logprobs": True})
    job = Job(predictor_for(options), rows)
    grader = Grader(job.predictor, rows) if specs else None
    default = results_folder(options) / f"{default_name(rows, [job.id])}.jsonl"
    results = job.run(Path(options.result_path or default), "result_path", ranks)
    say(f"The results are in {results.path}")
    if not grader:
        return results
    return ranks.first(partial(_graded, results, grader))


def _graded(results: Results, grader: Grader) -> Results:
    grades = grader.grade(results).items()
    return replace(results, metrics={name: measure(row_means(grade)) for name, grade in grades})
