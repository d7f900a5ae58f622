"""`strop data`: what would be trained on."""

import json
from dataclasses import asdict
from itertools import islice

from rich.console import Console
from rich.text import Text

from strop.cli.parser import Call
from strop.console import printable
from strop.data.dataset import Dataset
from strop.data.preparation import Preparation
from strop.data.problems import MALFORMED
from strop.data.summary import ShownSample, Summary, summarize
from strop.errors import StropError
from strop.options import DataOptions, parse_options
from strop.runs.source import locate

BAR_WIDTH, PROBLEMS_IN_JSON = 40, 20
SIDES = {None: "", True: " (preferred)", False: " (not preferred)"}


def run(call: Call) -> None:
    options = parse_options(DataOptions, call.options, call.config)
    lists_samples, is_summary = "json" in call.switches, "summary" in call.switches
    # The report goes on past bad rows, to list them all.
    preparation = Preparation(
        options if lists_samples else options.model_copy(update={"skip_bad_rows": True})
    )
    source = locate(options)
    from strop.data.renderer import Renderer

    renderer = Renderer(source, options)
    if lists_samples:
        _print_samples(preparation.run(renderer).train)
        return
    try:
        data = preparation.run(renderer).train
    finally:
        for problem in () if is_summary else preparation.problems:
            print(printable(f"{problem.place}: {problem.action}: {problem.cause}"))
    summary = summarize(data, renderer, options)
    if is_summary:
        problems = [one._asdict() for one in islice(preparation.problems, PROBLEMS_IN_JSON)]
        count = preparation.problems.counts.total()
        print(json.dumps(asdict(summary) | {"problems": problems, "problem_count": count}))
    else:
        _print_summary(summary, options)
    if (bad := preparation.problems.counts["skipped", MALFORMED]) and not options.skip_bad_rows:
        raise StropError(
            f"Training would stop at the {bad:,} malformed rows, unless skip_bad_rows."
        )


def _print_samples(data: Dataset) -> None:
    for example in data:
        for sample in example.samples:
            ids, labels = sample.token_ids.tolist(), sample.labels.tolist()
            print(json.dumps({"row": sample.row, "input_ids": ids, "labels": labels}))


def _print_summary(summary: Summary, options: DataOptions) -> None:
    for sample in summary.samples:
        _print_sample(sample)
    print(f"\n{'Tokens':>17} {'Rows':>10}")
    highest = max(count for _, _, count in summary.histogram)
    for least, most, count in summary.histogram:
        bar = "#" * -(-BAR_WIDTH * count // highest)
        print(f"{least:>7,} - {most:>7,} {count:>10,} {bar}".rstrip())
    loss = f"{summary.loss_tokens:,} have loss (shown in ⟦ ⟧)"
    print(f"\n{summary.rows:,} rows, the longest of {summary.longest:,} tokens.")
    print(f"Of {summary.tokens:,} tokens, {loss if summary.loss_tokens else 'all are prompt'}.")
    groups = ", and a group shares its prompt" * options.samples_answers
    print(
        f"In batches of {options.batch_size:,}, prefix sharing saves "
        f"{summary.saved_share:.0%} of the tokens{groups}."
    )


def _print_sample(sample: ShownSample) -> None:
    console, shown = Console(highlight=False, soft_wrap=True), Text()
    console.print(Text(f"\n{printable(sample.place)}{SIDES[sample.preferred]}", "bold"))
    for text, trained in sample.pieces:
        shown.append(printable(f"⟦{text}⟧" if trained else text), "green" if trained else "dim")
    console.print(shown)
