"""A tiny model is first taught its lines, so that real episodes take a known course."""

import threading

import pytest

import strop
from strop import StropError
from strop.data.templates.calls import read_answer
from strop.rl import rollouts
from strop.rl.environments import World
from support import TOOL_USE, add_call, chat, train_options


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One
        b: Two
    """
    return a + b


def like_add(function):
    function.__name__, function.__doc__ = add.__name__, add.__doc__
    return function


@pytest.fixture(scope="module")
def caller(roomy, tmp_path_factory):
    tools = World(train_options("-", tools=add)).schemas()
    settings = {"tuner_type": "full", "learning_rate": 1e-2, "max_steps": 120, "dtype": "float32"}
    folder = tmp_path_factory.mktemp("caller")
    return strop.train(
        model=roomy, dataset=[TOOL_USE | {"tools": tools}], output_dir=folder, **settings
    )


def play(model, folder, **options):
    defaults = {"dataset": [{"prompt": "Sum?", "secret": "x"}], "dtype": "float32", "max_steps": 1}
    defaults |= {"num_generations": 3, "max_completion_length": 100, "temperature": 0.05}
    return strop.train(stage="grpo", model=model, output_dir=folder, **defaults | options)


def by_position(completions):
    return list(range(len(completions)))


def test_tool_output_is_in_the_context_but_has_no_loss(caller, tmp_path, monkeypatch):
    made, make = [], rollouts.make_sample
    monkeypatch.setattr(rollouts, "make_sample", lambda *a: made.append(make(*a)) or made[-1])
    run = play(caller, tmp_path, tools=add, reward_funcs=by_position)
    _, call, result, answer = TOOL_USE["messages"]
    assert run.read_log("completions.jsonl")[0]["messages"] == [
        call,
        result | {"name": "add"},
        answer,
    ]
    renderer, sample = strop.load(run).renderer, made[0]
    assert renderer.decode(sample.token_ids[sample.loss_indices]) == (
        '<tool_call>\n{"name": "add", "arguments": {"a": 31, "b": 72}}\n</tool_call>It is 103.'
    )
    tools = World(train_options("-", tools=add)).schemas()
    whole = renderer.tokenizer.apply_chat_template(TOOL_USE["messages"], tools, return_dict=False)
    assert sample.token_ids.tolist() == whole[:-1]  # less the newline after the last turn
    assert (run.metrics[0]["turns"], run.metrics[0]["logprob_gap"] < 1e-3) == (2, True)


def test_a_tool_that_fails_or_hangs_tells_the_model(caller, tmp_path):
    turns, released = iter(["raise", "hang", "work"]), threading.Event()

    @like_add
    def flaky(a: int, b: int) -> int:
        if (turn := next(turns, "work")) == "raise":
            raise ValueError("no sums today")
        return released.wait() if turn == "hang" else a + b

    run = play(caller, tmp_path, tools=flaky, reward_funcs=by_position, tool_timeout=1, max_turns=2)
    released.set()
    results = {record["messages"][1]["content"] for record in run.read_log("completions.jsonl")}
    assert results == {"Error: no sums today", "Error: timed out", "103"}


class Quiz:
    def __init__(self, secret):
        self.left = len(secret) + 1

    def step(self, message):
        self.left -= 1
        return ("Again" if self.left else None), len(message["content"]) % 3


@pytest.mark.parametrize("stage", ["grpo", "ppo"])
def test_sampler_and_trainer_agree_across_turns(llama, tmp_path, stage):
    settings = {"temperature": 1, "presence_penalty": 1, "min_new_tokens": 2, "num_generations": 8}
    settings |= {
        "dataset": [{"prompt": "Q", "secret": "xy"}],
        "max_completion_length": 30,
        "stop": list("aeiou01234"),
    }
    run = strop.train(
        stage=stage, model=llama, environment=Quiz, dtype="float32", output_dir=tmp_path, **settings
    )
    records = run.read_log("completions.jsonl")
    for record in (
        whole := [
            r for r in records if len(r.get("messages", ())) == 5 and r["finish_reason"] == "stop"
        ]
    ):
        assert record["reward"] == sum(len(m["content"]) % 3 for m in record["messages"][::2])
    assert whole
    assert 0 < run.metrics[0]["logprob_gap"] < 1e-3


def test_a_slow_episode_holds_up_no_other(caller, tmp_path):
    first, others_done = threading.Lock(), threading.Semaphore(0)

    class Uneven:
        def __init__(self):
            self.is_slow, self.turns = first.acquire(blocking=False), 0

        def step(self, message):
            self.turns += 1
            if self.is_slow:
                return None, float(others_done.acquire(timeout=30))
            if self.turns == 2:
                others_done.release()
            return [TOOL_USE["messages"][2]] if self.turns == 1 else None, 0

    tools = World(train_options("-", tools=add)).schemas()
    run = play(
        caller, tmp_path, environment=Uneven, dataset=[{"messages": chat("Sum?"), "tools": tools}]
    )
    assert sorted(record["reward"] for record in run.read_log("completions.jsonl")) == [0, 0, 1]


def test_an_episode_that_earns_nothing_scores_zero(llama, tmp_path):
    class Strict:
        def step(self, message):
            return (None, 1.0) if len(message["content"]) < 4 else None

    settings = {"temperature": 1, "stop": list("aeiou01234"), "max_completion_length": 20}
    (step,) = play(llama, tmp_path, environment=Strict, num_generations=32, **settings).metrics
    assert (step["unscored"], 0 < step["reward"] < 1, step["grad_norm"] > 0) == (0, True, True)


def test_mistakes(llama, tmp_path):
    class Broken:
        def step(self, message):
            return 1 / 0

    with pytest.raises(StropError, match="environment failed on row 0 with ZeroDivisionError"):
        play(llama, tmp_path / "a", environment=Broken, temperature=1, stop=list("aeiou01234"))
    with pytest.raises(StropError, match="needs type hints"):
        play(llama, tmp_path / "b", tools=lambda a: a, reward_funcs=by_position)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "x"}}\n</tool_call>',
        '{"name": "add", "parameters": {"a": 1, "b": "x"}}',
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\nx\n</parameter>\n</function>\n</tool_call>",
    ],
)
def test_calls_are_read(text):
    assert read_answer(text)["tool_calls"] == [add_call(a=1, b="x")]
    assert "tool_calls" not in read_answer(f"<think>{text}</think>No")
