"""One model on some rows, into one result file. Run again, it goes on where it was."""

import gc
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from strop.console import say
from strop.errors import StropError
from strop.inference.predictors import Predictor
from strop.inference.predictors.base import Line
from strop.inference.relay import Relay
from strop.inference.results import JobId, Results, ResultWriter
from strop.inference.rows import NumberedRow, Rows
from strop.options.engines import CHANGE_RESULTS, OutsideOptions
from strop.options.inference import ChatOptions, JobOptions
from strop.ranks import ALONE, Ranks
from strop.runs.source import SETTINGS, Source, find_file, locate

SECONDS_BETWEEN_LINES = 10
# These change no result, or are told apart by what they point at.
_FREE = {
    *("model", "adapter", "trust_remote_code", "chat_template", "device"),
    *("max_batch_size", "max_step_tokens", "kv_cache_tokens"),
    *("speculative_model", "num_speculative_tokens"),
    *(OutsideOptions.model_fields.keys() - CHANGE_RESULTS),
}
_DECISIVE = ChatOptions.model_fields.keys() - _FREE | {"max_length", "truncate", "logprobs"}
_SMALL_FILES = ("*config.json", "tokenizer.*", "*.jinja", "modules.json", "[0-9]_*/*", SETTINGS)


class Job:
    def __init__(self, predictor: Predictor, rows: Rows) -> None:
        self.predictor, self.rows = predictor, rows
        check_some_row(rows, predictor.read)
        self.id = job_id(predictor, rows)

    def run(self, path: Path, option: str, ranks: Ranks = ALONE) -> Results:
        """`option` is the one that set the path. The first rank writes the file."""
        total, batch_size = len(self.rows), self.predictor.options.write_batch_size
        if len(set(ranks.gather(self.id))) > 1:
            raise StropError("All machines must have the same model, rows and options.")
        writer = ResultWriter(path, self.id, option, batch_size)
        with ExitStack() as stack:
            numbers = (row.number for row in self.rows)
            done = ranks.first(lambda: stack.enter_context(writer.resumed(numbers)))
            if done:
                say(f"{path} has {done:,} of {total:,} rows already.")
            if done < total:
                self._write_rest(writer, range(done, total), ranks)
                gc.collect()  # frees the weights before the next job loads its own
            ranks.first(writer.flush)
        errors, first_error = ranks.gather((writer.errors, writer.first_error))[0]
        if errors == total:
            raise StropError(f"Every row in {path} has an error. For one, {first_error}")
        if errors:
            say(f"{errors:,} of {total:,} rows have an error. For one, {first_error}")
        return Results(path.resolve(), total, errors)

    def _write_rest(self, writer: ResultWriter, indices: range, ranks: Ranks) -> None:
        last_said = time.monotonic()

        def write(line: Line) -> None:
            nonlocal last_said
            writer.write(*line)
            if time.monotonic() - last_said > SECONDS_BETWEEN_LINES:
                last_said = time.monotonic()
                say(f"{writer.rows:,} of {len(self.rows):,} rows are done.")

        if ranks.size > 1:
            relay = Relay(ranks, indices, write)
            relay.carry(self._lines(relay.share()))
        else:
            for line in self._lines(indices):
                write(line)

    def _lines(self, indices: Iterable[int]) -> Iterator[Line]:
        """A rank that has no rows loads no model."""
        rows = map(self.rows.__getitem__, indices)
        if first := next(rows, None):
            yield from self.predictor.predict(chain([first], rows))


def job_id(predictor: Predictor, rows: Rows) -> JobId:
    options, source = predictor.options, locate(predictor.options)
    return JobId(
        _hash([_contents(name) for name in (source.base, source.adapter) if name]),
        _hash([rows.fingerprint, len(rows), options.val_dataset_sample and options.seed]),
        _hash([type(predictor).__name__, _settings(options, predictor.ignored_options)]),
    )


def default_name(rows: Rows, jobs: list[JobId]) -> str:
    """For a path that the same command finds again, and no other does."""
    safe = "".join(c if c.isalnum() else "-" for c in rows.name)[:40].strip("-")
    return f"{safe or 'rows'}-{_hash(jobs)}"


def check_some_row(rows: Rows, check: Callable[[NumberedRow], object]) -> None:
    """A fault that all rows have is the dataset's, and is reported before any model is loaded."""
    first = None
    for row in rows:
        try:
            check(row)
            return
        except StropError as error:
            first = first or f"{row.row.place}: {error}"
    raise StropError(f"No row can be used. For one, {first}")


def _settings(options: JobOptions, ignored: frozenset[str]) -> dict[str, Any]:
    """Defaults are left out, so that a newer Strop with more options finds the same job."""
    values = dict(options) | {"temperature": options.sampling.temperature}
    fields = JobOptions.model_fields
    names = _DECISIVE - ignored
    settings = {name: values[name] for name in names if values[name] != fields[name].default}
    if template := options.chat_template:
        path = Path(template)
        files = [path] if path.is_file() else _small_files(path)
        settings["chat_template"] = list(map(_file_hash, files)) or template
    return settings


def _contents(model: str) -> Any:
    if Path(model).is_dir():
        weights = Source(model, model, False).fingerprint()
        return [weights, *map(_file_hash, _small_files(Path(model)))]
    # A hub model's weights may not be here yet. Its folder is named after its commit.
    config = find_file(model, "config.json") or find_file(model, "adapter_config.json")
    return config.parent.name if config else model


def _small_files(folder: Path) -> list[Path]:
    return sorted({path for names in _SMALL_FILES for path in folder.glob(names) if path.is_file()})


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:8]
