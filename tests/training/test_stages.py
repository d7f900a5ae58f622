"""Reward models, classifiers, DPO, KTO and PPO, and GRPO's variants, on tiny models."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import strop
from strop.model import Model
from support import chat, sums

PAIRS = [
    {
        "prompt": f"Describe thing number {i % 9}",
        "chosen": f"good {i}" + "!" * (i % 4),
        "rejected": f"bad {i}",
    }
    for i in range(24)
]
LABELLED = [
    {"text": f"{i} is {word}", "label": word} for i in range(12) for word in ("up", "down", "flat")
]


def letters(completions, **_):
    return [sum(c.isascii() and c.isalpha() for c in text) / 8 for text in completions]


RL = {"dataset": sums(8), "reward_funcs": letters, "max_completion_length": 8}
SETTINGS = {
    "rm": {"stage": "rm", "dataset": PAIRS},
    "classes": {"task_type": "seq_cls", "dataset": LABELLED},
    "dpo": {"stage": "dpo", "dataset": PAIRS},
    "kto": {"stage": "kto", "dataset": PAIRS},
    "ppo": {"stage": "ppo", "num_generations": 2, **RL},
    "grpo": {"stage": "grpo", "num_generations": 4, **RL},
}
DPO_LOSSES = [("dpo", {"loss_type": name}) for name in ("ipo", "hinge", "orpo", "simpo")]
GRPO_LOSSES = [("grpo", {"loss_type": name}) for name in ("grpo", "dr_grpo", "gspo", "cispo")]


def train(model, folder, task, **options):
    defaults = {"dtype": "float32", "batch_size": 4, "max_steps": 2, "learning_rate": 3e-3}
    return strop.train(model=model, output_dir=folder, **defaults | SETTINGS[task] | options)


def column(run, name):
    return [metrics[name] for metrics in run.metrics]


@pytest.mark.parametrize(
    ("task", "options"), [(t, {}) for t in ("rm", "classes", "dpo", "kto")] + DPO_LOSSES, ids=str
)
def test_held_out_accuracy_rises(llama, tmp_path, task, options):
    run = train(llama, tmp_path, task, max_steps=40, val_size=0.25, **options)
    first, *_, last = run.validation
    assert last["accuracy"] >= 0.9
    assert last["loss"] < first["loss"]


def test_ppo_raises_the_reward_and_learns_values(llama, tmp_path):
    run = train(llama, tmp_path, "ppo", max_steps=40, batch_size=8, num_generations=4, beta=0.01)
    rewards = column(run, "reward")
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.15
    head = load_file(run.path / "final/value_head.safetensors")
    assert head["v_head.summary.weight"].any()
    assert head["v_head.summary.bias"].item() > rewards[0]


@pytest.mark.parametrize(
    ("task", "options"),
    [(task, {}) for task in SETTINGS] + [("dpo", {"sft_weight": 1})] + DPO_LOSSES + GRPO_LOSSES,
    ids=str,
)
def test_the_update_does_not_depend_on_micro_batches(llama, tmp_path, task, options):
    options = options | ({"num_iterations": 2} if task in ("ppo", "grpo") else {})
    whole, split = (
        train(llama, tmp_path / str(n), task, micro_batch_tokens=n, adam_epsilon=1e-3, **options)
        for n in (9999, 20)
    )
    for name in ("loss", "grad_norm"):
        assert column(split, name) == pytest.approx(column(whole, name), rel=1e-3, abs=1e-5)
    weights = [load_file(run.path / "final/adapter_model.safetensors") for run in (whole, split)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_reference_is_the_adapter_that_the_run_started_from(llama, tmp_path, tuner):
    tuned = strop.train(model=llama, dataset=PAIRS, learning_rate=1e-2, output_dir=tmp_path / "sft")
    dpo, kto, ppo = (
        train(tuned, tmp_path / task, task, tuner_type=tuner) for task in ("dpo", "kto", "ppo")
    )
    assert dpo.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert kto.metrics[0]["loss"] == pytest.approx(0.5, abs=1e-5)
    assert (kto.metrics[0]["kl"], ppo.metrics[0]["kl"]) == pytest.approx((0, 0), abs=1e-4)
    assert dpo.metrics[1]["loss"] != pytest.approx(math.log(2), abs=1e-3)


def test_reference_log_probs_are_computed_once(llama, tmp_path, monkeypatch):
    counts, logprobs = [], Model.logprobs
    monkeypatch.setattr(
        Model, "logprobs", lambda m, s, b: counts.append(len(s)) or logprobs(m, s, b)
    )
    train(llama, tmp_path, "dpo", max_steps=18)
    assert sum(counts) == 2 * len(PAIRS)


def test_a_kto_batch_of_one_row_has_no_baseline(llama, tmp_path):
    run = train(llama, tmp_path, "kto", dataset=PAIRS[:1], max_steps=3)
    assert column(run, "kl") == [0, 0, 0]
    assert run.metrics[-1]["loss"] < 0.45


def test_a_margin_enters_the_loss(llama, tmp_path):
    run = train(llama, tmp_path, "rm", dataset=[PAIRS[0] | {"margin": "2"}])
    assert run.metrics[0]["loss"] == pytest.approx(math.log(1 + math.exp(2)))


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_reward_model_scores_rollouts_as_it_scored_its_rows(llama, tmp_path, tuner):
    judge = train(llama, tmp_path / "rm", "rm", max_steps=5, tuner_type=tuner)
    run = train(llama, tmp_path / "ppo", "ppo", reward_model=judge, max_steps=1)
    first, second = [r for r in run.read_log("completions.jsonl") if r["completion"].strip()][:2]
    assert first["prompt"] == second["prompt"]
    assert first["reward"] == pytest.approx(sum(first["rewards"].values()))
    pair = {
        "prompt": first["prompt"],
        "chosen": first["completion"],
        "rejected": second["completion"],
    }
    again = train(judge, tmp_path / "again", "rm", dataset=[pair], tuner_type=tuner)
    difference = first["rewards"]["model"] - second["rewards"]["model"]
    assert again.metrics[0]["margin"] == pytest.approx(difference, abs=1e-4)
    for other in (llama, run):  # PPO's value head is no score head
        with pytest.raises(strop.StropError, match="not a reward model"):
            train(llama, tmp_path / "none", "ppo", reward_model=other)


def test_a_classifier_keeps_its_labels(llama, tmp_path):
    rows = [{"messages": chat("Q", "A"), "label": 10}, {"prompt": "Q", "label": 9.0}]
    run = train(llama, tmp_path / "first", "classes", dataset=rows)
    assert json.loads((run.path / "final/strop.json").read_text())["labels"] == ["9", "10"]
    with pytest.raises(strop.StropError, match="has the labels 9, 10, and not 'down'"):
        train(run, tmp_path / "second", "classes")


def test_ppo_adapts_beta(llama, tmp_path):
    assert column(train(llama, tmp_path, "ppo", target_kl=100), "beta") == pytest.approx(
        [0.05, 0.049]
    )


def test_a_generation_serves_several_steps(llama, tmp_path):
    run = train(llama, tmp_path, "grpo", steps_per_generation=2, num_iterations=2, max_steps=5)
    records = run.read_log("completions.jsonl")
    assert [record["step"] for record in records] == [1] * 32 + [5] * 32
    assert len({record["row"] for record in records[:32]}) == 8
    tokens = column(run, "tokens")
    assert tokens[:2] == tokens[2:4]


def test_groups_of_equal_rewards_are_replaced_within_a_bound(llama, tmp_path):
    def some_rows(answer, completions):
        return [index % 4 * (given == "8") for index, given in enumerate(answer)]

    settings = {
        "dynamic_sample": True,
        "reward_funcs": some_rows,
        "batch_size": 1,
        "shuffle": False,
    }
    first, second = train(llama, tmp_path, "grpo", max_resample_times=2, **settings).metrics
    assert (first["resampled"], first["reward"], first["grad_norm"] > 0) == (1, 0, True)
    assert (second["resampled"], second["grad_norm"]) == (2, 0)


def test_completions_that_are_cut_off_can_be_masked(llama, tmp_path):
    run = train(llama, tmp_path, "grpo", mask_truncated_completions=True, min_new_tokens=8)
    assert column(run, "cut_off_fraction") == [1, 1]
    assert column(run, "tokens") == column(run, "grad_norm") == [0, 0]


def test_lora_plus(llama, tmp_path):
    plain, plus = (
        train(llama, tmp_path / str(n), "dpo", max_steps=1, loraplus_lr_ratio=n) for n in (1, 8)
    )
    plain, plus = (load_file(run.path / "final/adapter_model.safetensors") for run in (plain, plus))
    torch.testing.assert_close(plus, {n: w * (8 if "lora_B" in n else 1) for n, w in plain.items()})


def test_float16_tracks_float32_and_loses_no_batch(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("strop.training.optimizer.FIRST_SCALE", 2.0**30)  # which overflows
    half, full = (
        strop.train(
            model=llama, dataset=sums(8), dtype=name, max_steps=4, output_dir=tmp_path / name
        )
        for name in ("float16", "float32")
    )
    assert column(half, "grad_norm") == pytest.approx(column(full, "grad_norm"), rel=0.02)


METHODS = [
    {"tuner_type": "freeze"},
    {"tuner_type": "prefix"},
    {"use_dora": True},
    {"quantization_bit": 4},
    {"create_new_adapter": True, "lora_rank": 4},
]


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_tuning_method_trains_and_samples(llama, tmp_path, method):
    if "create_new_adapter" in method:
        llama = strop.train(
            model=llama, dataset=PAIRS, learning_rate=1e-2, output_dir=tmp_path / "sft"
        )
    dpo, ppo = (train(llama, tmp_path / task, task, **method) for task in ("dpo", "ppo"))
    assert dpo.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert min(column(dpo, "grad_norm") + column(ppo, "grad_norm")) > 0
    assert max(column(ppo, "logprob_gap")) < 0.02
    engine = strop.load(ppo, quantization_bit=method.get("quantization_bit"))
    assert engine.generate([chat("Q")], max_new_tokens=2)[0][0].token_ids
