"""Losses and gradients against those of TRL's own trainers, on the same token ids, in fp32."""

import os
from types import SimpleNamespace

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", TRL_EXPERIMENTAL_SILENCE="1")

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from huggingface_hub import constants
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.experimental import cpo, orpo

from strop.data.conversation import Conversation
from strop.data.dataset import Example
from strop.data.renderer import Renderer
from strop.data.sample import IGNORED_LABEL, Sampled, make_sample
from strop.model import Scoring, load_model
from strop.options import SamplingOptions
from strop.rl.advantages import group_advantages
from strop.runs.source import locate
from strop.training.passes import run_batch
from strop.training.stages import STAGES, Batch
from support import BOS, VOCABULARY, byte_tokenizer, plain_logprobs, train_options

TOLERANCE = 2e-5  # of the loss, and of each parameter's gradient relative to its norm
BUDGET = 48  # tokens, so that Strop splits the batch that TRL takes whole
PAIRS = [
    {"prompt": "Name a colour: ", "chosen": "blue", "rejected": "a long walk"},
    {"prompt": "2 + 2 = ", "chosen": "it is four, surely", "rejected": "it is 5"},
    {"prompt": "Hi! ", "chosen": "Hello there", "rejected": "?"},
    {"prompt": "What comes after Monday? ", "chosen": "Tuesday", "rejected": "Sunday, I think"},
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index != 2}
    for index, pair in enumerate(PAIRS)
] + [{"prompt": "Bye. ", "completion": "No, stay a while", "label": False}]


@pytest.fixture
def make_trainer(llama, tmp_path, monkeypatch):
    # The hub reads the environment once, and may have been imported before this file.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    def make(name, rows, module=trl, arguments=None, **settings):
        scorer = AutoModelForSequenceClassification if name == "Reward" else AutoModelForCausalLM
        network = scorer.from_pretrained(llama, dtype=torch.float32, num_labels=1)
        config = getattr(module, f"{name}Config")(
            output_dir=str(tmp_path),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to="none",
            **{"per_device_train_batch_size": len(rows)} | settings,
        )
        return getattr(module, f"{name}Trainer")(
            network,
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=byte_tokenizer(),
            **arguments or {},
        )

    return make


def stage_of(name, stage, **settings):
    options = train_options(
        name, stage=stage, tuner_type="full", micro_batch_tokens=BUDGET, **settings
    )
    source, scoring = locate(options), Scoring("score") if stage == "rm" else None
    model = load_model(source, Renderer(source, options), options, scoring=scoring)
    return STAGES[stage](model, options, SimpleNamespace(data=SimpleNamespace(limit=512)), None)


@torch.no_grad()
def move_policies(model, trainer, seed):
    """Both take the same random step, away from their references."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in trainer.model.named_parameters():
        parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
        model.weights.masters[name].copy_(parameter)
    model.weights.publish()


def answer(prompt_ids, answer_ids, preferred=None):
    ids = prompt_ids + answer_ids
    return make_sample(0, ids, [(len(prompt_ids), len(ids))], preferred)


def labelled(ids, labels, preferred=None):
    start = labels.count(IGNORED_LABEL)
    return answer(ids[:start], ids[start:], preferred)


def sides(row, sample_of):
    return [sample_of(row, "chosen", True), sample_of(row, "rejected", False)]


def compare_stage(stage, trainer, samples_of, seed=0):
    """On the rows as TRL has tokenized them. Returns Strop's metrics."""
    move_policies(stage.model, trainer, seed)
    rows = list(trainer.train_dataset)
    examples = [
        Example(index, "", samples_of(row), Conversation([]), row.get("margin"), index)
        for index, row in enumerate(rows)
    ]
    batch = stage.batch_of(examples)
    return batch.metrics | compare(stage.model, batch, trainer, trainer.data_collator(rows))


def compare(model, batch, trainer, inputs):
    expected = trainer.compute_loss(trainer.model.train(), inputs)
    expected.backward()
    metrics = run_batch(model, batch.objective, batch.samples, BUDGET).values()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=TOLERANCE)
    for name, parameter in trainer.model.named_parameters():
        error = model.weights.masters[name].grad - parameter.grad
        assert error.norm() < TOLERANCE * parameter.grad.norm(), name
    return metrics


def test_sft(llama, make_trainer):
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    compare_stage(
        stage_of(llama, "sft"),
        make_trainer("SFT", rows),
        lambda row: [labelled(row["input_ids"], row["labels"])],
    )


def test_reward_model_with_margins_and_centring(llama, make_trainer):
    rows = [pair | {"margin": 0.4 * index} for index, pair in enumerate(PAIRS)]
    trainer = make_trainer("Reward", rows, center_rewards_coefficient=0.3)
    # TRL scores the last token that isn't padding, and this tokenizer pads with EOS.
    trainer.model.config.pad_token_id = trainer.data_collator.pad_token_id = VOCABULARY - 1
    compare_stage(
        stage_of(llama, "rm", center_rewards_coefficient=0.3),
        trainer,
        lambda row: sides(row, lambda row, side, good: answer([BOS], row[f"{side}_ids"][1:], good)),
    )


@pytest.mark.parametrize(
    ("loss_type", "sft_weight"), [("sigmoid", 0), ("ipo", 0), ("hinge", 0), ("sigmoid", 0.7)]
)
def test_dpo(llama, make_trainer, loss_type, sft_weight):
    terms = {"loss_type": [loss_type, "sft"], "loss_weights": [1, sft_weight]}
    metrics = compare_stage(
        stage_of(llama, "dpo", beta=2.0, loss_type=loss_type, sft_weight=sft_weight),
        make_trainer("DPO", PAIRS, beta=2.0, **terms),
        lambda row: sides(
            row, lambda row, side, good: answer(row["prompt_ids"], row[f"{side}_ids"], good)
        ),
    )
    if loss_type == "hinge":  # some pair is on the flat part
        assert metrics["loss"] > 1.01 - metrics["margin"]


def labelled_pair(row):
    return [
        labelled(row[f"{side}_input_ids"], row[f"{side}_labels"], side == "chosen")
        for side in ("chosen", "rejected")
    ]


def test_orpo(llama, make_trainer):
    """TRL's likelihood term covers the prompt too, so here the prompt is BOS alone."""
    rows = [pair | {"prompt": ""} for pair in PAIRS]
    stage = stage_of(llama, "dpo", beta=0.8, loss_type="orpo")
    compare_stage(stage, make_trainer("ORPO", rows, orpo, beta=0.8), labelled_pair)


@pytest.mark.parametrize("sft_weight", [0, 0.7])
def test_simpo(llama, make_trainer, sft_weight):
    settings = {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.3}
    stage = stage_of(llama, "dpo", sft_weight=sft_weight, **settings)
    trainer = make_trainer("CPO", PAIRS, cpo, cpo_alpha=sft_weight, **settings)
    compare_stage(stage, trainer, labelled_pair)


@pytest.mark.parametrize(("seed", "has_baseline"), [(0, False), (2, True)])
def test_kto(llama, make_trainer, seed, has_baseline):
    settings = {"beta": 0.5, "desirable_weight": 0.8, "undesirable_weight": 1.5}
    metrics = compare_stage(
        stage_of(llama, "kto", **settings),
        make_trainer("KTO", LABELLED, **settings),
        lambda row: [answer(row["prompt_ids"], row["completion_ids"], row["label"])],
        seed,
    )
    assert metrics["kl"] > 0.1 if has_baseline else metrics["kl"] == 0


def given_rewards(reward, **_):
    return reward


def stale_rollouts(network):
    """Two groups, whose old, reference and sampler log-probs all differ from the policy's."""
    random, samples = np.random.default_rng(0), []
    prompts = [random.integers(4, VOCABULARY, length).tolist() for length in (5, 12)]
    shapes = [  # length, advantage, and how far the old log-probs have drifted
        (9, 1.2, -0.5),
        (2, -0.7, 0.5),
        (14, -0.5, 0),
        (6, 0, 0),
        (11, 0.9, 0.1),
        (4, -1, -0.4),
    ]
    for index, (length, advantage, drift) in enumerate(shapes):
        sample = answer(prompts[index // 3], random.integers(4, VOCABULARY, length).tolist())
        now = plain_logprobs(network, sample).detach().numpy()
        old, reference, gap = random.normal(0, 0.5, (3, length)).astype(np.float32)
        sample.advantage, sample.reference_logprobs = advantage, now + reference
        sample.old_logprobs = now + old + drift
        kept = np.full(length, VOCABULARY)
        sample.sampled = Sampled(SamplingOptions(temperature=0.8), sample.old_logprobs + gap, kept)
        samples.append(sample)
    return samples


def padded(arrays, side="right"):
    return pad_sequence(list(map(torch.as_tensor, arrays)), batch_first=True, padding_side=side)


def grpo_inputs(samples):
    prompts = [s.token_ids[: s.loss_indices[0]].astype(np.int64) for s in samples]
    completions = [s.token_ids[s.loss_indices].astype(np.int64) for s in samples]
    return {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded(map(np.ones_like, prompts), "left"),
        "completion_ids": padded(completions),
        "completion_mask": padded(map(np.ones_like, completions)),
        "num_items_in_batch": torch.tensor(sum(map(len, completions))),
        "advantages": torch.tensor([s.advantage for s in samples]),
        "old_per_token_logps": padded(s.old_logprobs for s in samples),
        "ref_per_token_logps": padded(s.reference_logprobs for s in samples),
        "sampling_per_token_logps": padded(s.sampled.logprobs for s in samples),
    }


@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "cispo", "gspo"])
def test_grpo(llama, make_trainer, loss_type, beta):
    high = 1.4 if loss_type == "cispo" else 0.3  # CISPO's is a cap on the ratio itself
    shared = {"epsilon": 0.15, "epsilon_high": high, "beta": beta, "max_completion_length": 20}
    trainer = make_trainer(
        "GRPO",
        [{"prompt": "unused"}] * 6,
        arguments={"reward_funcs": given_rewards},
        num_generations=3,
        temperature=0.8,
        loss_type="grpo" if loss_type == "gspo" else loss_type,
        importance_sampling_level="sequence" if loss_type == "gspo" else "token",
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=1.5,
        **shared,
    )
    trainer.use_vllm = True  # only then does its loss correct for the sampler's log-probs
    trainer.current_gradient_accumulation_steps = 1
    stage = stage_of(
        llama,
        "grpo",
        reward_funcs=given_rewards,
        loss_type=loss_type,
        importance_sampling_cap=1.5,
        **shared,
    )
    samples = stale_rollouts(AutoModelForCausalLM.from_pretrained(llama))
    metrics = compare(stage.model, Batch(samples, stage.objective()), trainer, grpo_inputs(samples))
    assert 0.1 < metrics["clip_fraction"] < 0.9


@pytest.mark.parametrize(
    ("name", "settings", "scale"),
    [
        ("GRPO", {"scale_rewards": "group"}, "group"),
        ("GRPO", {"scale_rewards": "batch"}, "batch"),
        ("GRPO", {"scale_rewards": "none"}, "none"),
        ("RLOO", {}, "none"),
    ],
)
def test_advantages(make_trainer, name, settings, scale):
    groups = [[0.0, 1.0, 3.5], [0.1, 0.1, 0.1], [-2.0, None, 0.5], [None, 4.0, None]]
    rows = [{"prompt": "Hi", "reward": reward} for group in groups for reward in group]
    trainer = make_trainer(
        name,
        rows,
        arguments={"reward_funcs": given_rewards},
        num_generations=3,
        max_completion_length=1,
        beta=0,
        **settings,
    )
    trainer.model.train()
    expected = trainer._generate_and_score_completions(rows)["advantages"]
    found = [
        value or 0 for group in group_advantages(groups, name.lower(), scale) for value in group
    ]
    assert found == pytest.approx(expected.tolist(), abs=1e-6)
