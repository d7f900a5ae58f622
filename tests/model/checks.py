"""Comparisons with plain Transformers and PEFT, and a plain optimizer loop."""

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from strop.data.renderer import Renderer
from strop.data.sample import make_sample
from strop.engine import engine_for
from strop.model import load_model
from strop.runs.source import locate
from support import VOCABULARY, plain_logprobs, take_gradients, train_options


def _branching_samples():
    """Long enough for a trunk, a sliding window and LongRoPE's switch. One starts another."""
    random = np.random.default_rng(0)
    shared = random.integers(4, VOCABULARY, 40).tolist()
    sizes = (40, 9, 35), (26, 0, 20), (22, 15, 21), (0, 6, 1)
    rows = [(shared[:kept] + random.integers(4, 99, own).tolist(), at) for kept, own, at in sizes]
    return [make_sample(row, ids, [(at, len(ids))]) for row, (ids, at) in enumerate(rows)]


SAMPLES = _branching_samples()
PROMPTS = [sample.token_ids.tolist() for sample in SAMPLES]


def load(name, scoring=None, **settings):
    options = train_options(str(name), **settings)
    source = locate(options)
    return load_model(source, Renderer(source, options), options, scoring=scoring)


def backward(model, budget=1000):
    """The mean loss. Its gradient is left on the masters."""
    count, total = sum(len(sample.loss_indices) for sample in SAMPLES), 0.0
    for _, readout in model.micro_batches(SAMPLES, budget):
        loss = -readout.logprobs.sum() / count
        loss.backward()
        total += loss.item()
    return total


def gradients(model, budget=1000):
    backward(model, budget)
    return take_gradients(model.weights.masters)


def fit(model, steps=3, rate=3e-3):
    """Trains, and checks that the loss falls and that frozen weights stay as they were."""
    frozen = [(p, p.data.clone()) for p in model.network.parameters() if not p.requires_grad]
    optimizer, losses = torch.optim.Adam(model.weights.masters.values(), rate), []
    for step in range(steps):
        with model.noise(step):
            losses.append(backward(model))
        optimizer.step()
        optimizer.zero_grad()
        model.weights.publish()
    assert losses[-1] < losses[0]
    assert all(torch.equal(parameter.data, before) for parameter, before in frozen)
    return model


def logprobs(model, budget=1000):
    return np.concatenate(model.logprobs(SAMPLES, budget))


def saved_plain(model, folder):
    """Saves the model, and loads it without Strop."""
    model.save(folder)
    source = locate(train_options(str(folder)))
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    plain = AutoModelForCausalLM.from_pretrained(source.base, **settings)
    return (PeftModel.from_pretrained(plain, folder) if source.adapter else plain).eval()


def all_plain_logprobs(plain):
    return torch.cat([plain_logprobs(plain, sample) for sample in SAMPLES])


def assert_follows(model, plain):
    expected = all_plain_logprobs(plain).detach()
    for budget in 20, 1000:
        np.testing.assert_allclose(logprobs(model, budget), expected, rtol=0, atol=1e-4)


def assert_close_gradients(actual, expected):
    scale = min(1, max(gradient.abs().max().item() for gradient in expected.values()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * scale)


def assert_samples_as(model, plain, **settings):
    """The engine reports the log-probs that the plain model gives to what it drew."""
    engine = engine_for(model, train_options("-", **settings))
    groups = engine.generate(PROMPTS, n=2, max_new_tokens=5, temperature=1.0, seed=0)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            ids = prompt + completion.token_ids
            drawn = make_sample(0, ids, [(len(prompt), len(ids))])
            with torch.no_grad():
                expected = plain_logprobs(plain, drawn)
            np.testing.assert_allclose(completion.logprobs, expected, rtol=0, atol=1e-4)
