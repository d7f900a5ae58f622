import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strop.runs import completions
from strop.runs.completions import CompletionLog
from strop.runs.folder import json_line
from strop.runs.series import read_series, thinned

TEXTS = st.text('aB"\\\n\u2028é中', max_size=4)
GROUPS = st.tuples(
    st.integers(0, 6), st.integers(0, 3), TEXTS, st.lists(TEXTS, min_size=1, max_size=3)
)


@given(st.lists(GROUPS, max_size=12), TEXTS.filter(bool))
def test_every_lookup_equals_a_plain_reading(drawn, text):
    groups = [
        [
            {
                "step": step,
                "row": row,
                "sample": n,
                "prompt": [{"content": prompt}],
                "completion": c,
            }
            for n, c in enumerate(answers)
        ]
        for step, row, prompt, answers in sorted(drawn, key=lambda group: group[0])
    ]
    half_written = '{"step": 9, "row": 1, "sample": 0, "prompt": "aB'
    log = CompletionLog(
        io.BytesIO(("".join(json_line(r) for g in groups for r in g) + half_written).encode())
    )
    steps = {group[0]["step"] for group in groups}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(completions, "BLOCK", 150)
        for step in range(8):
            found = log.of_step(step)
            assert log.step_before(step) == max((s for s in steps if s < step), default=None)
            assert log.step_from(step) == min((s for s in steps if s >= step), default=None)
            assert list(found) == [group for group in groups if group[0]["step"] == step]
        assert log.step_before(math.inf) == max(steps, default=None)
        assert sorted(map(str, log.of_row(1))) == sorted(str(g) for g in groups if g[0]["row"] == 1)

        def has_text(record):
            return any(
                text.lower() in t.lower()
                for t in (record["completion"], record["prompt"][0]["content"])
            )

        wanted = [group for group in groups if any(map(has_text, group))]
        assert sorted(map(str, log.with_text(text.upper() if text.isascii() else text))) == sorted(
            map(str, wanted)
        )
        assert list(log.with_text("sample")) == []


def test_series_follow_a_file_that_grows_and_is_cut(tmp_path):
    path, names = tmp_path / "metrics.jsonl", ("loss", "kl")
    assert not len(read_series(path, names)["loss"])
    path.write_text(
        '{"step": 1, "loss": 2, "other": "x"}\n{"step": 2, "loss": null, "kl": 0.5}\n{"st'
    )
    series = read_series(path, names)
    np.testing.assert_equal(series, {"step": [1, 2], "loss": [2, np.nan], "kl": [np.nan, 0.5]})
    path.write_text('{"step": 1, "loss": 3}\n')
    assert read_series(path, names)["loss"].tolist() == [3]


def test_thinning_keeps_spikes():
    values = np.zeros(1000)
    values[123] = 50
    steps, means, _, highest = thinned(np.arange(1000.0), values, 100)
    assert (steps[12], means[12], highest[12], highest.sum()) == (124.5, 5, 50, 50)
