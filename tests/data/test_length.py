import pytest
from hypothesis import given
from hypothesis import strategies as st

from strop import StropError
from strop.data.draft import Draft, Span
from strop.data.length import split, truncate
from strop.options import DataOptions
from support import END, brief, chat, prepare, sums, write_rows

LONG = {"prompt": "abcdefghij", "completion": "0123456789"}  # 42 tokens, of which 22 are template


def test_long_rows_are_dropped_and_reported(llama, tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [*sums(2), {"question": "q" * 600, "answer": "a"}])
    data, _, (problem,) = prepare(llama, path)
    assert (len(data.train), problem.row, problem.action) == (2, 2, "dropped")
    assert f"Dropped 1 of 3 rows (over 512 tokens): {path}, line 3" in capsys.readouterr().err
    with pytest.raises(StropError, match=r"No rows are left.*line 1: it has 37 tokens"):
        prepare(llama, path, max_length=5)


@pytest.mark.parametrize(
    ("strategy", "limit", "expected"),
    [
        ("right", 34, "user:abcdefghij;assistant:[0123]"),
        ("left", 30, "ghij;assistant:[0123456789;]"),
        ("balanced", 24, "user:abcdef[0123456789;]"),
        ("balanced", 16, "user:abcde[0123]"),
    ],
)
def test_truncation(llama, capsys, strategy, limit, expected):
    assert brief(llama, [LONG], truncation_strategy=strategy, max_length=limit) == [expected]
    assert "Truncated 1 of 1 rows" in capsys.readouterr().err


@pytest.mark.parametrize(("strategy", "limit"), [("right", 30), ("left", 8)])
def test_a_row_that_truncation_leaves_without_an_answer(llama, strategy, limit):
    with pytest.raises(StropError, match="leaves no answer"):
        prepare(llama, [LONG], truncation_strategy=strategy, max_length=limit)


def test_balanced_truncation_keeps_the_turn_that_is_trained(llama):
    rows = [{"messages": chat("a" * 50, "b", "c", "d")}]
    (text,) = brief(llama, rows, truncation_strategy="balanced", max_length=40, mask_history=True)
    assert text.endswith("b;user:c;assistant:[d;]")


def test_a_pair_keeps_one_prompt(llama):
    rows = [{"prompt": "abcdefghij", "chosen": "0", "rejected": "0123456789"}]
    texts = brief(llama, rows, stage="dpo", truncation_strategy="left", max_length=30)
    assert texts == ["ghij;assistant:[0;]", "ghij;assistant:[0123456789;]"]


def test_a_prompt_in_rl_keeps_its_end(llama):
    settings = {"stage": "grpo", "truncation_strategy": "left", "max_length": 18}
    assert brief(llama, [LONG], **settings) == ["ghij;assistant:"]


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=4),
    st.integers(2, 60),
    st.sampled_from(["right", "left", "balanced"]),
    st.booleans(),
)
def test_a_cut_answer_never_ends_its_turn(turns, limit, strategy, mask_history):
    ids, spans = [], []
    for prompt, answer in turns:
        start = len(ids) + prompt
        ids += [*range(10 + len(ids), 10 + start + answer - 1), END]
        spans.append(Span(start, len(ids)))
    answers = [ids[span.start : span.end] for span in spans]
    options = DataOptions(
        model="m", dataset="d", truncation_strategy=strategy, mask_history=mask_history
    )
    (cut,) = truncate([Draft(ids, spans)], limit, options, bos=None)
    assert len(cut.token_ids) <= limit
    for start, end in cut.trained:
        kept = cut.token_ids[start:end]
        assert start > 0
        assert any(answer[: len(kept)] == kept for answer in answers)


@given(st.integers(2, 60), st.integers(2, 12), st.booleans())
def test_split_text_predicts_every_token_once(length, limit, adds_bos):
    ids = list(range(length))
    parts = split(Draft(ids, [Span(1, length)]), limit, adds_bos)
    assert max(len(part.token_ids) for part in parts) <= limit
    assert [t for part in parts for a, b in part.trained for t in part.token_ids[a:b]] == ids[1:]


def test_long_text_is_split_and_reported(llama, capsys):
    texts = brief(llama, [{"text": "abcdefg"}], stage="pt", max_length=5)
    assert texts == ["[abcd]", "d[efg]", "g[</s>]"]
    assert "Split 1 of 1 rows" in capsys.readouterr().err
