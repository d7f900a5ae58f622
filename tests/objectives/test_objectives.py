"""Worked examples."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from strop.data.sample import Sampled, make_sample
from strop.objectives.grpo import GrpoObjective
from strop.objectives.ppo import PpoObjective
from strop.objectives.protocol import Totals
from strop.options import SamplingOptions
from strop.training.passes import run_batch
from strop.training.stages.ppo import add_token_advantages
from support import train_options, trainable_model


def sample(advantage, sampler, old=None, reference=None):
    """Arguments are probabilities, one per completion token."""
    made = make_sample(0, list(range(5, 7 + len(sampler))), [(2, 2 + len(sampler))])
    made.advantage = advantage
    made.sampled = Sampled(SamplingOptions(), np.log(sampler), np.full(len(sampler), 10**6))
    made.old_logprobs, made.reference_logprobs = (
        old and np.log(old),
        reference and np.log(reference),
    )
    return made


def loss_and_gradient(objective, probabilities, samples, values=()):
    """Summed over the tokens, not averaged."""
    logprobs = torch.tensor(probabilities).log().requires_grad_()
    readout = SimpleNamespace(logprobs=logprobs, scores=torch.tensor(values)[:, None])
    share, metrics = objective(readout, samples, Totals.of(samples))
    (loss := share * len(logprobs)).backward()
    return loss.item(), logprobs.grad.tolist(), metrics


def test_the_ratio_is_clipped_only_where_it_would_gain():
    samples = [sample(advantage, [0.2] * 3, old=[0.2] * 3) for advantage in (2, -1)]
    objective = GrpoObjective(epsilon=0.2, beta=0, importance_cap=2)
    loss, gradient, metrics = loss_and_gradient(objective, [0.1, 0.22, 0.4] * 2, samples)
    assert loss == pytest.approx(-2 * (0.5 + 1.1 + 1.2) + (0.8 + 1.1 + 2))
    assert gradient == pytest.approx([-1, -2.2, 0, 0, 1.1, 2])
    assert metrics["clip_fraction"].tolist() == [0, 0, 1, 1, 0, 0]


def test_importance_weights_are_truncated_and_have_no_gradient():
    objective = GrpoObjective(epsilon=0.2, beta=0, importance_cap=2)
    _, gradient, metrics = loss_and_gradient(objective, [0.3] * 3, [sample(1, [0.6, 0.2, 0.01])])
    assert gradient == pytest.approx([-0.5, -1.5, -2])
    assert metrics["logprob_gap"].tolist() == pytest.approx(np.log([2, 1.5, 30]))


def test_kl():
    objective = GrpoObjective(epsilon=0.2, beta=0.1, importance_cap=2)
    loss, gradient, _ = loss_and_gradient(objective, [0.2], [sample(0, [0.2], reference=[0.4])])
    assert loss == pytest.approx(0.1 * (2 - math.log(2) - 1))
    assert gradient == pytest.approx([0.1 * math.log(0.2 / 0.4)])


def test_samples_that_are_not_run_still_count_in_the_denominator(llama):
    model, objective = trainable_model(llama), GrpoObjective(importance_cap=1)
    active, idle = sample(1, [1e-9] * 2), sample(0, [1e-9] * 6)
    assert run_batch(model, objective, [active], 100).values()["loss"] == pytest.approx(-1)
    assert run_batch(model, objective, [active, idle], 100).values()["loss"] == pytest.approx(
        -2 / 8
    )


def ppo_sample(spans):
    made = make_sample(0, list(range(spans[-1][1] + 2)), spans)
    made.old_logprobs, made.reference_logprobs = np.array([-1.0, -2, -1]), np.array([-2.0, -2, -3])
    made.old_values = np.array([0.5, 0.2, 0.4])
    made.sampled = Sampled(SamplingOptions(), made.old_logprobs, np.full(3, 10**6))
    return made


@pytest.mark.parametrize(
    "spans", [[(2, 5)], [(2, 3), (9, 11)]], ids=["whole", "around tool output"]
)
def test_ppo_advantages(spans):
    made = ppo_sample(spans)
    options = train_options("-", gamma=0.9, lam=0.5, whiten_advantages=False)
    assert add_token_advantages([made], [1.0], 0.1, options) == pytest.approx(3)
    # Rewards are -0.1, 0 and 0.8, so the surprises are -0.42, 0.16 and 0.4.
    assert made.advantage == pytest.approx([-0.42 + 0.45 * 0.34, 0.16 + 0.45 * 0.4, 0.4])
    assert made.returns == pytest.approx([0.233, 0.54, 0.8])
    add_token_advantages([made], [1.0], 0.1, train_options("-"))
    assert (made.advantage.mean(), made.advantage.std(ddof=1)) == pytest.approx((0, 1), abs=1e-6)


def test_ppo_loss():
    made = ppo_sample([(2, 5)])
    made.advantage, made.returns = np.array([1.0, -1, 2]), np.array([1.0, 0, 0.4])
    probabilities = (np.exp(made.old_logprobs) * [1.5, 1.1, 1]).tolist()
    objective = PpoObjective(GrpoObjective(), value_weight=0.5, value_clip=0.2)
    loss, gradient, metrics = loss_and_gradient(objective, probabilities, [made], [0.9, 0.3, 0.4])
    # The first value may move only to 0.7, so its error is 0.3.
    assert metrics["value_loss"].tolist() == pytest.approx([0.045, 0.045, 0])
    assert loss == pytest.approx(-1.2 + 1.1 - 2 + 0.5 * 0.09)
    assert gradient == pytest.approx([0, 1.1, -2])
