from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import strop
from strop.data.sample import make_sample
from strop.engine import engine_for
from strop.training.optimizer import Optimizer
from support import SMOLLM, chat, sums, train_options, trainable_model


def letters(completions, **_):
    return [sum(c.isascii() and c.isalpha() for c in text) / 8 for text in completions]


def by_position(completions, **_):
    return [float(index % 3) for index in range(len(completions))]


def train(model, folder, **options):
    defaults = {
        "stage": "grpo",
        "dataset": sums(7),
        "reward_funcs": by_position,
        "dtype": "float32",
        "batch_size": 3,
        "num_generations": 5,
        "max_completion_length": 12,
        "max_steps": 3,
        "learning_rate": 3e-3,
    }
    return strop.train(model=model, output_dir=folder, **defaults | options)


def column(run, name):
    return [metrics[name] for metrics in run.metrics]


def test_each_run_has_its_own_folder_wherever_a_reward_goes(llama, tmp_path, monkeypatch):
    def wandering(completions):
        monkeypatch.chdir(tmp_path / "runs")
        return by_position(completions)

    (tmp_path / "runs/same").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("strop.training.job.time", SimpleNamespace(strftime=lambda _: "runs/same"))
    run = train(llama, None, reward_funcs=wandering, max_steps=1)
    assert (run.path, len(run.metrics)) == (tmp_path / "runs/same-2", 1)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_reward_rises(llama, tmp_path, tuner):
    settings = {"max_steps": 30, "max_completion_length": 8, "num_generations": 16, "dtype": "auto"}
    settings["learning_rate"] = 1e-2  # so that it learns well whatever a processor's rounding draws
    run = train(
        llama, tmp_path, reward_funcs=letters, tuner_type=tuner, val_dataset=sums(9)[7:], **settings
    )
    rewards = column(run, "reward")
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2
    assert [score["step"] for score in run.validation] == [0, 8, 16, 24, 30]
    records = run.read_log("completions.jsonl")
    assert np.mean([r["reward"] for r in records if r["step"] == 30]) == pytest.approx(rewards[-1])


SAMPLING = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.5, "top_k": 20},
    {"top_p": 0.8, "min_p": 0.05},
    {
        "repetition_penalty": 1.5,
        "presence_penalty": -1,
        "frequency_penalty": 0.3,
        "min_new_tokens": 6,
    },
]


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-3), ("bfloat16", 0.08)])
@pytest.mark.parametrize("sampling", SAMPLING, ids=str)
def test_sampler_and_trainer_agree_after_each_update(llama, tmp_path, dtype, limit, sampling):
    run = train(llama, tmp_path, dtype=dtype, **sampling)
    assert min(column(run, "grad_norm")) > 0
    assert max(column(run, "logprob_gap")) < limit


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "lfm2"])
def test_they_agree_on_every_path(tiny, tmp_path, family, tuner):
    run = train(tiny(family), tmp_path, tuner_type=tuner, temperature=0.7)
    assert min(column(run, "grad_norm")) > 0
    assert max(column(run, "logprob_gap")) < 1e-3


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-3), ("bfloat16", 0.08)])
def test_they_agree_on_smollm(tmp_path, dtype, limit):
    run = train(SMOLLM, tmp_path, dtype=dtype, temperature=0.7, learning_rate=3e-4, batch_size=2)
    assert min(column(run, "grad_norm")) > 0
    assert max(column(run, "logprob_gap")) < limit


def test_the_gap_would_show_a_sampler_left_on_old_weights(llama, tmp_path, monkeypatch):
    stale = strop.load(llama, dtype="float32")
    monkeypatch.setattr("strop.training.sampling.engine_for", lambda *_: stale)
    first, *later = column(train(llama, tmp_path), "logprob_gap")
    assert first < 1e-3 < 0.08 < min(later)


@pytest.mark.parametrize(
    ("dtype", "tuner"), [("float32", "lora"), ("float32", "full"), ("bfloat16", "lora")]
)
def test_a_tiny_update_reaches_the_sampler(llama, dtype, tuner):
    model = trainable_model(llama, dtype=dtype, tuner_type=tuner)
    engine, options = engine_for(model, train_options("-")), train_options("-")
    # Alike enough to gain from one update, and many enough to average out bf16's rounding.
    prompts = [[token, *range(9, 28)] for token in range(4, 260)]

    def first_tokens():
        return [group[0] for group in engine.generate(prompts, temperature=0, max_new_tokens=1)]

    before = first_tokens()
    samples = [
        make_sample(0, p + c.token_ids, [(20, 21)]) for p, c in zip(prompts, before, strict=True)
    ]
    optimizer = Optimizer(model.weights, options)
    for _ in range(10):
        for _, readout in model.micro_batches(samples, 10_000):
            logprobs = readout.logprobs
            (-logprobs.mean()).backward()
        optimizer.step(1e-6, loss=0)
    gains = [
        new.logprobs[0] - old.logprobs[0] for old, new in zip(before, first_tokens(), strict=True)
    ]
    assert np.mean(gains) > 3 * np.std(gains) / np.sqrt(len(gains)) > 0


def test_frozen_weights_are_never_written(llama):
    model = trainable_model(llama, dtype="bfloat16")
    frozen = {n: p.clone() for n, p in model.network.named_parameters() if not p.requires_grad}
    engine, optimizer = (
        engine_for(model, train_options("-")),
        Optimizer(model.weights, train_options("-")),
    )
    for _ in range(1000):
        for master in optimizer.masters:
            master.grad = torch.randn_like(master)
        optimizer.step(1e-3, loss=0)
        engine.generate([[5]], max_new_tokens=1)
    assert all(torch.equal(model.network.get_parameter(name), old) for name, old in frozen.items())


def test_the_same_batch_split_three_ways_gives_the_same_update(llama, tmp_path):
    settings = {"beta": 0.1, "num_iterations": 2, "max_steps": 2, "adam_epsilon": 1e-5}
    whole, *others = (
        train(llama, tmp_path / str(n), micro_batch_tokens=n, **settings) for n in (9999, 40, 1)
    )
    for run in others:
        weights = [load_file(r.path / "final/adapter_model.safetensors") for r in (run, whole)]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
        assert column(run, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_kl_starts_at_zero_also_from_an_adapter(llama, tmp_path, tuner):
    tuned = strop.train(
        model=llama, dataset=sums(4), learning_rate=1e-2, max_steps=3, output_dir=tmp_path / "sft"
    )
    run = train(tuned.path, tmp_path / "grpo", beta=0.1, tuner_type=tuner)
    first, *later = column(run, "kl")
    assert first < 1e-9 < 1e-4 < min(later)
    assert max(column(run, "logprob_gap")) < 1e-3


@pytest.mark.parametrize(("prompts", "samples"), [(3, 2), (2, 5)])
def test_no_size_has_to_divide_another(llama, tmp_path, prompts, samples):
    sizes = {"batch_size": prompts, "num_generations": samples, "max_steps": -(-5 // prompts)}
    run = train(llama, tmp_path, dataset=sums(5), max_completion_length=2, **sizes)
    drawn = sorted(
        (record["row"], record["sample"]) for record in run.read_log("completions.jsonl")
    )
    assert drawn == [(row, sample) for row in range(5) for sample in range(samples)]


def test_later_steps_on_one_batch_are_clipped(llama, tmp_path):
    run = train(llama, tmp_path, num_iterations=3, learning_rate=1e-2)
    first, *later = column(run, "clip_fraction")
    assert first == 0 < min(later)
    assert {record["step"] for record in run.read_log("completions.jsonl")} == {1}


def test_equal_rewards_run_nothing(llama, tmp_path, capsys):
    run = train(llama, tmp_path, reward_funcs=lambda completions: [0.35] * len(completions))
    assert column(run, "grad_norm") == column(run, "logprob_gap") == [0, 0, 0]
    assert "no prompt's completions differed in reward" in capsys.readouterr().err


def test_what_a_reward_is_given(llama, tmp_path):
    seen = []

    def spy(**keywords):
        if len(keywords["completions"]) != 6:  # the trial
            return [0] * len(keywords["completions"])
        seen.append(keywords | {"step": keywords["trainer_state"].global_step})
        keywords["log_metric"]("length", 3)
        keywords["log_extra"]("note", list("abcdef"))
        return torch.arange(6.0)

    rows = [
        {"question": "Q1", "answer": 7, "level": {"hard": True}},
        {"messages": chat("Q2", "secret")},
        {"prompt": chat("Q3"), "solution": "s", "answer": "a"},
    ]
    run = train(llama, tmp_path, dataset=rows, reward_funcs=spy, num_generations=2, shuffle=False)
    given = seen[0]
    assert given["prompts"][::2] == ["Q1", chat("Q2"), chat("Q3")]
    assert given["solution"][::2] == [7, "secret", "s"]
    assert given["answer"][::2] == [7, None, "a"]
    assert given["level"][::2] == [{"hard": True}, None, None]
    texts = [record["completion"] for record in run.read_log("completions.jsonl")[:6]]
    assert given["completions"] == texts[:2] + [
        [{"role": "assistant", "content": t}] for t in texts[2:]
    ]
    assert sum(map(len, given["completion_ids"])) == run.metrics[0]["completion_tokens"]
    prompt_length = len(strop.load(llama).renderer.prompt_ids(chat("Q1")))  # so no answer got in
    assert run.metrics[0]["tokens"] == 6 * prompt_length + run.metrics[0]["completion_tokens"]
    assert [call["step"] for call in seen] == [0, 1, 2]
    assert run.metrics[0]["logged/length"] == 3
    assert run.read_log("completions.jsonl")[1]["extra"] == {"note": "b"}


def test_a_reward_from_a_file_is_found_again_by_the_config(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my rewards.py").write_text(
        "def long(completions, **_): return list(map(len, completions))"
    )
    run = train(llama, "first", reward_funcs=["my rewards.py:long", "accuracy"])
    monkeypatch.chdir(run.path)
    again = strop.train(run.path / "config.yaml", output_dir=tmp_path / "again")
    assert column(again, "reward/long") == column(run, "reward/long")
    assert column(again, "grad_norm") == column(run, "grad_norm")


def test_a_failing_last_validation_keeps_the_model(llama, tmp_path):
    def fails_at_the_end(completions, trainer_state):
        return [1 / (3 - trainer_state.global_step)] * len(completions)

    with pytest.raises(strop.StropError, match="ZeroDivisionError"):
        train(llama, tmp_path, reward_funcs=fails_at_the_end, val_dataset=sums(1))
    assert strop.load(tmp_path).model.adapter
