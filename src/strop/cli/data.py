"""`strop data`: what would be trained on."""

from __future__ import annotations

import json
from itertools import groupby, islice
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.text import Text

from strop.cli.parser import Call
from strop.console import printable
from strop.data.dataset import Batches, Dataset, Example
from strop.data.preparation import Preparation
from strop.data.problems import MALFORMED
from strop.errors import StropError
from strop.options import DataOptions, parse_options
from strop.runs.source import locate
from strop.stream.tree import distinct_tokens, in_tree_order

if TYPE_CHECKING:
    from strop.data.renderer import Renderer

SHOWN_ROWS, SAMPLED_BATCHES, BINS, BAR_WIDTH = 3, 200, 10, 40
SIDES = {None: "", True: " (preferred)", False: " (not preferred)"}


def run(call: Call) -> None:
    show_data(parse_options(DataOptions, call.options, call.config), "json" in call.switches)


def show_data(options: DataOptions, as_json: bool) -> None:
    # The report goes on past bad rows, to list them all.
    preparation = Preparation(
        options if as_json else options.model_copy(update={"skip_bad_rows": True})
    )
    source = locate(options)
    from strop.data.renderer import Renderer

    renderer = Renderer(source, options)
    if as_json:
        _print_samples(preparation.run(renderer).train)
        return
    try:
        data = preparation.run(renderer).train
    finally:
        for problem in preparation.problems:
            print(printable(f"{problem.place}: {problem.action}: {problem.cause}"))
    _, firsts = np.unique(data.facts["origin"], return_index=True)
    for index in sorted({*range(min(SHOWN_ROWS, len(data))), *firsts.tolist()}):
        _print_example(data[index], renderer)
    _print_lengths(data.facts["length"])
    _print_totals(data, options)
    if (bad := preparation.problems.counts["skipped", MALFORMED]) and not options.skip_bad_rows:
        raise StropError(
            f"Training would stop at the {bad:,} malformed rows, unless skip_bad_rows."
        )


def _print_samples(data: Dataset) -> None:
    for example in data:
        for sample in example.samples:
            ids, labels = sample.token_ids.tolist(), sample.labels.tolist()
            print(json.dumps({"row": sample.row, "input_ids": ids, "labels": labels}))


def _print_example(example: Example, renderer: Renderer) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for sample in example.samples:
        console.print(Text(f"\n{printable(example.place)}{SIDES[sample.preferred]}", "bold"))
        shown = Text()
        tokens = zip(sample.token_ids.tolist(), sample.weights != 0, strict=True)
        for trained, run in groupby(tokens, key=lambda token: token[1]):
            text = printable(renderer.decode([token for token, _ in run], special=True))
            shown.append(f"⟦{text}⟧" if trained else text, "green" if trained else "dim")
        console.print(shown)


def _print_lengths(lengths: np.ndarray) -> None:
    least = int(lengths.min())
    width = (int(lengths.max()) - least) // BINS + 1
    counts = np.bincount((lengths - least) // width)
    print(f"\n{'Tokens':>17} {'Rows':>10}")
    for index, count in enumerate(counts):
        start, bar = least + index * width, "#" * -(-BAR_WIDTH * count // counts.max())
        print(f"{start:>7,} - {start + width - 1:>7,} {count:>10,} {bar}".rstrip())


def _print_totals(data: Dataset, options: DataOptions) -> None:
    total, with_loss = (int(data.facts[name].sum()) for name in ("tokens", "loss_tokens"))
    loss = f"{with_loss:,} have loss (shown in ⟦ ⟧)" if with_loss else "all are prompt"
    print(f"\n{len(data):,} rows, the longest of {data.longest:,} tokens.")
    print(f"Of {total:,} tokens, {loss}.")
    batches, alone, shared = Batches(data, options), 0, 0
    for batch in islice(batches, min(batches.per_epoch, SAMPLED_BATCHES)):
        samples = in_tree_order([sample for example in batch for sample in example.samples])
        alone += sum(len(sample.inputs) for sample in samples)
        shared += distinct_tokens(samples)
    groups = ", and a group shares its prompt" * options.samples_answers
    print(
        f"In batches of {options.batch_size:,}, prefix sharing saves "
        f"{1 - shared / alone:.0%} of the tokens{groups}."
    )
