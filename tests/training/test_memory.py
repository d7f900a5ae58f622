"""Sizes that follow from free memory, and what happens when it runs out all the same."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from devices import DEVICE
from model.checks import SAMPLES, assert_close_gradients
from strop.data.sample import make_sample
from strop.objectives.sft import SftObjective
from strop.training import sizing
from strop.training.passes import run_batch
from support import take_gradients, train_options, trainable_model


def starve(model, monkeypatch, fits):
    """Passes fail while `fits(tokens)` is false: late, when some gradients have been added."""
    forward = model.hidden_states

    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def hidden_states(token_ids, *others):
        hidden = forward(token_ids, *others)
        if not fits(len(token_ids)) and not hidden.requires_grad:
            refuse()
        if not fits(len(token_ids)):
            first = next(iter(model.weights.parameters.values()))
            hook = first.register_hook(lambda _: hook.remove() or refuse())
        return hidden

    monkeypatch.setattr(model, "hidden_states", hidden_states)


def result_of(model, samples, budget=1000):
    loss = run_batch(model, SftObjective(), samples, budget).values()["loss"]
    return loss, take_gradients(model.weights.masters)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_step_that_runs_out_of_memory_gives_the_same_result(llama, monkeypatch, capsys, tuner):
    model = trainable_model(llama, tuner_type=tuner)
    loss, gradients = result_of(model, SAMPLES)
    starve(model, monkeypatch, lambda tokens: tokens <= 50)
    for halvings in 1, 0:  # the second step starts with what the first has learnt
        again, gradients_again = result_of(model, SAMPLES)
        assert again == pytest.approx(loss, abs=1e-5)
        assert_close_gradients(gradients_again, gradients)
        assert capsys.readouterr().err.count("ran out of memory") == halvings


def test_so_does_a_pass_without_gradients(llama, monkeypatch):
    model = trainable_model(llama)
    expected = np.concatenate(model.logprobs(SAMPLES, 1000))
    starve(model, monkeypatch, lambda tokens: tokens <= 50)
    np.testing.assert_allclose(np.concatenate(model.logprobs(SAMPLES, 1000)), expected, atol=1e-5)


def test_a_sample_that_is_too_long_gets_checkpointing_and_then_an_error(llama, monkeypatch):
    model, sample = trainable_model(llama), [make_sample(0, list(range(4, 99)), [(1, 95)])]
    _, gradients = result_of(model, sample)
    starve(model, monkeypatch, lambda _: "forward" in vars(model.decoder.layers[0]))
    assert_close_gradients(result_of(model, sample)[1], gradients)
    starve(model, monkeypatch, lambda _: False)
    with pytest.raises(torch.OutOfMemoryError):
        result_of(model, sample)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="it needs a GPU's allocator")
def test_under_a_real_cap(llama):
    model, random = trainable_model(llama), np.random.default_rng(0)
    samples = [make_sample(0, random.integers(260, size=500), [(1, 500)]) for _ in range(400)]
    _, gradients = result_of(model, samples, 10**6)
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        assert_close_gradients(result_of(model, samples, 10**6)[1], gradients)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.thrift.limit(10**6) < 10**5


@pytest.mark.parametrize(
    ("free_gib", "longest", "expected"),
    [
        (63, 500, (8192, False)),
        (63, 4096, (4096, False)),
        (6.5, 4096, (1024, True)),
        (24, 500, (2048, False)),
        (24, 4096, (8192, True)),
    ],
)
def test_sizes_for_lora_on_8b(monkeypatch, free_gib, longest, expected):
    config = SimpleNamespace(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    model = SimpleNamespace(
        device=torch.device("cuda"),
        dtype=torch.bfloat16,
        network=SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: config)),
        decoder=SimpleNamespace(name="fused"),
        weights=SimpleNamespace(masters={"all": torch.empty(42_000_000, device="meta")}),
        ranks=SimpleNamespace(gather=lambda own: [own]),
        adapter_options={},
    )
    monkeypatch.setattr(sizing, "free_memory", lambda _: free_gib * 2**30)
    fitted = sizing.fit_to_model(train_options("-"), model, SimpleNamespace(longest=longest))
    assert (fitted.micro_batch_tokens, fitted.gradient_checkpointing) == expected
