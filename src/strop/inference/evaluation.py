"""`strop eval`: inference with each model, and then scores for what they wrote."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from strop.console import say
from strop.errors import StropError
from strop.inference import origin
from strop.inference.grading import Grader, Grades, samples_of
from strop.inference.job import Job, default_name, job_id
from strop.inference.measures import Measure, measure, measure_perplexity, pass_rates, row_means
from strop.inference.metrics import PERPLEXITY
from strop.inference.parallel import on_ranks
from strop.inference.predictors import DocumentLikelihood, Likelihood, predictor_for
from strop.inference.report import Report, claimed, write_report
from strop.inference.results import Results
from strop.inference.rows import Rows
from strop.inference.tasks import task_of
from strop.options import TrainOptions
from strop.options.inference import EvalOptions
from strop.ranks import Ranks

PREFIXES = "", "base_"  # of each model's files


def run_evaluation(options: EvalOptions) -> Report:
    return on_ranks(_evaluate, options)


def _evaluate(options: EvalOptions, ranks: Ranks) -> Report:
    training, only, seed = origin.training_of(options), None, None
    if not (options.dataset or options.val_dataset):
        options, only, seed = origin.with_held_out_rows(options, training)
    options = _with_metrics(options, training)
    results = origin.results_folder(options)
    rows = Rows(options, Path(options.output_dir or results), only, seed)
    wants_perplexity = PERPLEXITY in options.metric
    others = [spec for spec in options.metric if spec != PERPLEXITY]
    # With the token ids in the file, other rewards can score the same responses later.
    update = {"metric": others, "n": max(options.n, *options.pass_at, 1), "logprobs": True}
    options = options.model_copy(update=update)
    models = list(filter(None, (options, origin.base_of(options, training))))
    answering: list[Job] = []
    if others or options.reward_funcs or options.reward_model:
        answering = [Job(predictor_for(model), rows) for model in models]
        grader = Grader(answering[0].predictor, rows, options.reward_model)
    elif _wants_passes(options):
        raise StropError("pass_at and pass_threshold need a metric that scores responses.")
    likelihood = DocumentLikelihood if training and training.stage == "pt" else Likelihood
    reading = [Job(likelihood(model), rows) for model in models if wants_perplexity]

    # Whatever the metrics are, so that other ones find the saved responses.
    own_name = default_name(rows, [job_id(predictor_for(model), rows) for model in models])
    folder = Path(options.output_dir or results / f"eval-{own_name}")

    def score(answers: list[Results], losses: list[Results]) -> Report:
        grades = [grader.grade(written) for written in answers]
        sums = [_losses(written) for written in losses]
        measures = dict(_measures(grades, options))
        measures |= {PERPLEXITY: measure_perplexity(*sums)} if sums else {}
        name, *base = (model.adapter or model.model for model in models)
        notes = list(_notes(answers, grades, sums, options))
        report = Report(folder.resolve(), name, next(iter(base), None), len(rows), measures, notes)
        write_report(report, rows, answers, grades, sums)
        return report

    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(claimed(folder, (answering + reading)[0].id)))
        files = _run(answering, folder, "responses", ranks), _run(reading, folder, "losses", ranks)
        report = ranks.first(lambda: score(*files))
    say(f"Responses, scores and the report are in {report.path}")
    if not any(found.model for found in report.metrics.values()):
        raise StropError(f"No row got a score for {', '.join(report.metrics)}.")
    return report


def _with_metrics(options: EvalOptions, training: TrainOptions | None) -> EvalOptions:
    task = task_of(options)
    if training and not (options.metric or options.reward_funcs or options.reward_model):
        options = origin.with_own_rewards(options, training)
    if not (options.metric or options.reward_funcs or options.reward_model):
        wants_answers = task != "causal_lm" or _wants_passes(options) or options.n > 1
        options = options.model_copy(update={"metric": ["acc" if wants_answers else PERPLEXITY]})
    if PERPLEXITY in options.metric and task != "causal_lm":
        raise StropError(f"perplexity needs a model that writes text, not task_type {task}.")
    return options


def _wants_passes(options: EvalOptions) -> bool:
    return bool(options.pass_at) or "pass_threshold" in options.model_fields_set


def _run(jobs: list[Job], folder: Path, name: str, ranks: Ranks) -> list[Results]:
    paths = (folder / f"{prefix}{name}.jsonl" for prefix in PREFIXES)
    return [job.run(path, "output_dir", ranks) for job, path in zip(jobs, paths, strict=False)]


def _losses(results: Results) -> np.ndarray:
    pairs = ((line.get("loss"), line.get("tokens")) for line in results)
    return np.fromiter(pairs, np.dtype((float, 2)), len(results))


def _measures(grades: list[Grades], options: EvalOptions) -> Iterator[tuple[str, Measure]]:
    for name in grades[0] if grades else ():
        each = [of_model[name] for of_model in grades]
        yield name, measure(*map(row_means, each))
        for k, rates in pass_rates(
            each, options.pass_at, options.pass_threshold, _wants_passes(options)
        ):
            yield f"{name} pass@{k}", measure(*rates)


def _notes(
    answers: list[Results], grades: list[Grades], sums: list[np.ndarray], options: EvalOptions
) -> Iterator[str]:
    """What a reader of the figures has to know."""
    if answers and options.n > 1 and not options.sampling.temperature:
        yield "A row's responses are not independent samples, which pass@k assumes."
    for whose, results, own in zip(("model", "base model"), answers, grades, strict=False):
        reasons = (s.get("finish_reason") for line in results for s in samples_of(line))
        if cut := sum(reason == "length" for reason in reasons):
            yield f"{cut:,} of the {whose}'s responses were cut off at the length limit."
        for name, grade in own.items():
            missing = np.isnan(grade)
            if partly := int(missing[~missing.all(axis=1)].sum()):
                yield f"{name} left out {partly:,} of the {whose}'s responses in rows that count."
    if sums[1:] and np.nansum(abs(sums[0][:, 1] - sums[1][:, 1])):
        yield "The models cut the text into different tokens, so their perplexities don't compare."
