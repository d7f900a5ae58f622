"""From what `dataset` names to the examples of a run, with a report of what was left out."""

from __future__ import annotations

import hashlib
import time
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from strop.console import say
from strop.data.conversation import Tool
from strop.data.dataset import FACTS, AddedTokens, Dataset, Entry
from strop.data.examples import ExampleMaker
from strop.data.layouts.columns import check_found
from strop.data.mixing import hold_out, mix
from strop.data.problems import MALFORMED, Problems
from strop.data.reading import Origin, find_origins, read_batches
from strop.data.shelf import Shelf
from strop.data.workers import in_parallel
from strop.errors import StropError
from strop.options import DataOptions

if TYPE_CHECKING:
    from strop.data.renderer import Renderer

SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class PreparedData:
    train: Dataset
    validation: Dataset
    columns: list[str]  # of all rows
    added_tokens: AddedTokens
    labels: list[str]  # a classifier's


class Preparation:
    """Making one only finds the datasets, which is quick and needs no model."""

    def __init__(self, options: DataOptions) -> None:
        self.options = options
        self.origins, self.held_out_origins = find_origins(options), find_origins(options, True)
        self.all_origins = self.origins + self.held_out_origins
        if len(options.dataset_weights) not in (0, len(self.origins)):
            raise StropError(
                f"There are {len(self.origins)} datasets, "
                f"but {len(options.dataset_weights)} dataset_weights."
            )
        self.problems = Problems()
        self._shelf = Shelf[Entry]()
        self._rows, self._added_tokens = 0, AddedTokens()
        self._digest, self._labels = hashlib.blake2b(digest_size=16), set[str]()
        self._columns: dict[str, None] = {}
        self._unused: dict[str, None] = {}

    def run(
        self, renderer: Renderer, tools: list[Tool] | None = None, keeps_prompts: bool = False
    ) -> PreparedData:
        options, maker = self.options, ExampleMaker(renderer, self.options, tools, keeps_prompts)
        train, repeats = self._make(self.origins, maker)
        held_out, _ = self._make(self.held_out_origins, maker)
        self._report(renderer)
        if not len(train) or (self.held_out_origins and not len(held_out)):
            first = next(iter(self.problems))
            name = "val_dataset" if len(train) else "dataset"
            raise StropError(f"No rows are left in {name}. For one, {first.place}: {first.cause}")
        if options.val_size:
            train, held_out = hold_out(train, options)
            say(f"Held out {len(held_out):,} rows, and kept {len(train):,} for training.")
        elif shared := np.isin(held_out["last_prompt"], train["last_prompt"]).sum():
            say(f"{shared:,} of {len(held_out):,} held-out rows have a prompt that is trained on.")
        if (mixed := mix(train, repeats, options)) is not train:
            counts = np.bincount(mixed["origin"], minlength=len(self.origins))
            shares = (f"{n:,} of {o.name}" for n, o in zip(counts, self.origins, strict=True))
            say(f"An epoch has these rows: {', '.join(shares)}")
        self._digest.update(mixed["entry"].tobytes())
        numbered = all(label.lstrip("-").isdecimal() for label in self._labels)
        labels = sorted(self._labels, key=int if numbered else str)
        datasets = (
            Dataset(self._shelf, facts, maker.limit, self._digest.hexdigest())
            for facts in (mixed, held_out)
        )
        return PreparedData(
            next(datasets), next(datasets), list(self._columns), self._added_tokens, labels
        )

    def _make(self, origins: list[Origin], maker: ExampleMaker) -> tuple[np.ndarray, list[float]]:
        """The examples' facts, and how many times over each dataset was asked for."""
        facts, last_line = [np.empty(0, FACTS)], time.monotonic()
        repeats: list[float] = []
        rows = read_batches(origins, self.options, repeats)
        with closing(in_parallel(maker, rows)) as batches:
            for made in batches:
                for problem in made.problems:
                    if problem.kind == MALFORMED and not self.options.skip_bad_rows:
                        raise StropError(
                            f"{problem.place}: {problem.cause}\n"
                            "`strop data` lists all bad rows, and skip_bad_rows leaves them out."
                        )
                self.problems.extend(made.problems)
                facts.append(np.array(made.facts, FACTS))
                facts[-1]["entry"] = np.arange(len(made.facts)) + len(self._shelf)
                self._shelf.extend(made.entries)
                self._rows += made.rows
                self._digest.update(made.checksum.to_bytes(4))
                self._labels |= made.labels
                self._columns |= made.columns
                self._unused |= made.unused
                self._added_tokens.read |= made.added_tokens.read
                self._added_tokens.written |= made.added_tokens.written
                maker.renderer.template.adopt(made.preludes)
                if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                    last_line = time.monotonic()
                    say(f"Prepared {self._rows:,} rows so far.")
        return np.concatenate(facts), repeats

    def _report(self, renderer: Renderer) -> None:
        check_found(self.options.columns, self._columns)
        renderer.template.announce()
        if self._unused:
            say(f"These columns are not trained on: {', '.join(self._unused):.500}")
        for line in self.problems.summary(self._rows):
            say(line)
