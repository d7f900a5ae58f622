"""Worked examples."""

import math

import numpy as np
import pytest
import torch

from strop.data.sample import Sampled, make_sample
from strop.objectives.grpo import GrpoObjective
from strop.options import SamplingOptions
from strop.training.passes import run_batch
from support import trainable_model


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


def loss_and_gradient(objective, probabilities, samples):
    logprobs = torch.tensor(probabilities).log().requires_grad_()
    loss, metrics = objective(logprobs, samples)
    loss.backward()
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
    assert gradient == pytest.approx([-0.1])


def test_samples_that_are_not_run_still_count_in_the_denominator(llama):
    model, objective = trainable_model(llama), GrpoObjective(0.2, 0, importance_cap=1)
    active, idle = sample(1, [1e-9] * 2), sample(0, [1e-9] * 6)
    assert run_batch(model, objective, [active], 100)["loss"] == pytest.approx(-1)
    assert run_batch(model, objective, [active, idle], 100)["loss"] == pytest.approx(-2 / 8)
