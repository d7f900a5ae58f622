import subprocess
import sys
from collections import Counter
from itertools import islice

import psutil
import pytest

from strop import StropError
from strop.data.dataset import Batches
from strop.options import DataOptions
from support import TOOL_USE, chat, marked, prepare, sums, write_rows


def rows_of(dataset):
    return [example.row for example in dataset]


@pytest.fixture
def two_files(tmp_path):
    rows = sums(24)
    return write_rows(tmp_path / "a.jsonl", rows[:20]), write_rows(tmp_path / "b.jsonl", rows[20:])


def test_max_samples_is_for_each_dataset(llama, two_files):
    data = prepare(llama, two_files, max_samples=2)[0].train
    assert [e.place.rpartition("/")[2] for e in data] == [
        f"{name}.jsonl, line {line}" for name in "ab" for line in (1, 2)
    ]


def test_row_counts(llama, two_files):
    names = [f"{two_files[0]}#5", f"{two_files[1]}#10"]
    first, again, other = (rows_of(prepare(llama, names, seed=seed)[0].train) for seed in (1, 1, 2))
    assert first == again != other
    assert len({row for row in first if row < 20}) == 5
    assert sorted(Counter(row for row in first if row >= 20).values()) == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("strategy", "sizes"), [("all_exhausted", (20, 10)), ("first_exhausted", (8, 4))]
)
def test_weights(llama, two_files, strategy, sizes):
    data = prepare(llama, two_files, dataset_weights=[2, 1], stopping_strategy=strategy)[0]
    rows = rows_of(data.train)
    assert (sum(row < 20 for row in rows), sum(row >= 20 for row in rows)) == sizes
    assert len(set(rows)) == sizes[0] + 4
    with pytest.raises(StropError, match="2 datasets, but 1 dataset_weights"):
        prepare(llama, two_files, dataset_weights=[1])


@pytest.mark.parametrize("seed", range(4))
def test_the_split_keeps_equal_prompts_on_one_side(llama, seed):
    rows = []
    for number in range(10):
        rows += [
            {"prompt": chat(f"Q{number}", "C", "More?"), "completion": "A"},
            {"instruction": f"Q{number}", "output": "B", "system": "S"},
            {"messages": [*chat("", "Hi")[1:], *chat(f"Q{number}", "C", "More?", "D")]},
        ]
    data = prepare(llama, rows, val_size=0.2, seed=seed)[0]
    trained, held = rows_of(data.train), rows_of(data.validation)
    assert (len(held), sorted(trained + held)) == (6, list(range(30)))
    assert not {row // 3 for row in trained} & {row // 3 for row in held}


def test_conversations_that_all_open_alike_can_be_split(llama):
    rows = [{"messages": chat("Hi", "Hello", f"Q{number}", "A")} for number in range(10)]
    assert len(prepare(llama, rows, val_size=3)[0].validation) == 3
    with pytest.raises(StropError, match="leaves nothing to train on"):
        prepare(llama, rows[:1] * 10, val_size=3)


def test_repeated_rows_do_not_reach_the_held_out_side(llama, two_files):
    data = prepare(llama, f"{two_files[0]}#60", val_size=0.25)[0]
    assert (len(data.train), len(data.validation)) == (45, 5)
    assert not set(rows_of(data.train)) & set(rows_of(data.validation))


def test_a_val_dataset_that_overlaps_is_reported(llama, capsys):
    prepare(llama, sums(3), val_dataset=sums(5)[2:])
    assert "1 of 3 held-out rows have a prompt that is trained on" in capsys.readouterr().err


def test_packing_counts_packs(llama):
    rows = [{"text": "x" * length} for length in range(1, 19)]
    settings = {"stage": "pt", "max_length": 20, "packing": True, "batch_size": 1}
    batches = Batches(
        prepare(llama, rows, **settings)[0].train,
        DataOptions(model=llama, dataset=rows, **settings),
    )
    packs = list(islice(batches, batches.per_epoch))
    assert sorted(row for pack in packs for row in rows_of(pack)) == list(range(18))
    assert len(packs) == 11
    assert all(sum(len(e.samples[0].token_ids) for e in pack) <= 20 for pack in packs)


def test_workers_give_what_one_process_does(roomy, monkeypatch):
    rows = [*sums(9), {"question": "?"}, TOOL_USE, sums(1)[0] | {"check": lambda: 1}, *sums(3)]
    results, others = [], set(psutil.Process().children())
    for size in (100, 2):
        monkeypatch.setattr("strop.data.reading.batches.BATCH_ROWS", size)
        data, renderer, problems = prepare(roomy, rows, skip_bad_rows=True)
        texts = [marked(example.samples[0], renderer) for example in data.train]
        results.append((texts, problems, data.columns, renderer.tokenizer.chat_template))
    assert results[0] == results[1]
    assert "<tool_call>" in results[1][-1]
    with pytest.raises(StropError, match="row 9: nothing to train on"):
        prepare(roomy, rows)
    assert set(psutil.Process().children()) <= others


def test_rewards_get_cells_that_cannot_be_pickled(llama):
    rows = [sums(1)[0] | {"check": lambda: 1}]
    assert prepare(llama, rows, stage="grpo")[0].train[0].conversation.cells["check"]() == 1


@pytest.mark.skipif(psutil.cpu_count() < 2 or sys.platform != "linux", reason="no workers")
def test_workers_end_with_a_killed_parent():
    program = (
        "import itertools, time\n"
        "from strop.data.workers import in_parallel\n"
        "for _ in in_parallel(time.sleep, itertools.repeat(0.01)): print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert psutil.Process(parent.pid).children()
        parent.kill()
        parent.communicate(timeout=20)  # the pipe closes when its last holder has ended
