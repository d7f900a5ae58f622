"""What the tests of parallel inference run on two ranks."""

import time
from pathlib import Path

from rollout_servers import until
from strop.errors import StropError
from strop.inference import relay
from strop.inference.batch import _infer
from strop.options.inference import InferOptions


def run_all(cases, ranks):
    for name, options in cases.items():
        _infer(InferOptions(**options, result_path=f"{name}.jsonl"), ranks)
    failures = [(StropError("no room"), None), (KeyError("bug"), None), (None, StropError("full"))]
    return _lead(ranks), [ranks.gather(_failure(ranks, *errors)) for errors in failures]


def _lead(ranks):
    """How many lines the second rank makes while the first is stuck."""
    relay.MOST_BYTES_AHEAD, written, made, ahead = 100_000, [], Path("made"), []
    carrier = relay.Relay(ranks, range(100), written.append)

    def lines():
        if ranks.is_first:
            until(lambda: made.exists() and made.stat().st_size >= 10)
            time.sleep(1)  # in which it would make all the rest
            ahead.append(made.stat().st_size)
        for index in carrier.share():
            if not ranks.is_first:
                with made.open("a") as file:
                    file.write(".")
            yield index, {"text": "x" * 10_000}

    carrier.carry(lines())
    assert [number for number, _ in written] == list(range(100)) * ranks.is_first
    return sum(ahead)


def _failure(ranks, of_second_rank, of_writing):
    def write(line):
        if of_writing:
            raise of_writing

    def lines():
        for index in carrier.share():
            if of_second_rank and not ranks.is_first and index > 5:
                raise of_second_rank
            yield index, {}

    carrier = relay.Relay(ranks, range(10**9), write)
    try:
        carrier.carry(lines())
    except (StropError, KeyError) as error:
        return str(error)
