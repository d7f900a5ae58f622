"""Whole models on the GPU's kernels, against plain Transformers."""

import numpy as np
import pytest
import torch

from devices import INTERPRETS
from model import checks
from strop.data.sample import make_sample
from strop.engine import engine_for
from strop.kernels.cuda.graphs import Graphs
from support import (
    FAMILIES,
    plain_logprobs,
    plain_twin,
    take_gradients,
    train_options,
    trainable_model,
    write_tiny_model,
)

PROMPT = list(range(10, 44))


@pytest.mark.parametrize(
    ("family", "tuner"), [("qwen2", "lora"), ("qwen3", "full"), ("gemma2", "lora")]
)
def test_gradients(tiny, family, tuner):
    model = trainable_model(tiny(family), tuner_type=tuner)
    assert (model.kernels.name, model.decoder.name) == ("cuda", FAMILIES[family][0])
    plain = plain_twin(model)
    (-checks.all_plain_logprobs(plain).mean()).backward()
    expected = take_gradients(dict(plain.named_parameters()))
    checks.assert_close_gradients(checks.gradients(model, budget=50), expected)


@pytest.fixture(scope="module")
def thin(tmp_path_factory):
    """The interpreter's time goes by layers and heads."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_tiny_model(tmp_path_factory.mktemp("thin"), "llama", **sizes if INTERPRETS else {})


def assert_samples_rightly(engine, tolerance=1e-4):
    """Three sequences share a page, and are padded to four."""
    engine.overlaps, plain = True, plain_twin(engine.model)
    for one in engine.generate([PROMPT], n=3, max_new_tokens=6, ignore_eos=True, seed=0)[0]:
        drawn = make_sample(0, PROMPT + one.token_ids, [(len(PROMPT), len(PROMPT) + 6)])
        expected = plain_logprobs(plain, drawn).detach()
        np.testing.assert_allclose(one.logprobs, expected, rtol=0, atol=tolerance)
    return [replay for _, replay in engine.runner.replays.recorded.values()]


def change(model, how):
    for master in model.weights.masters.values():
        master.data.copy_(how(master.data))
    model.weights.publish()


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_graphs_outlive_updates_and_the_cache(thin, tuner):
    model = trainable_model(thin, tuner_type=tuner)
    engine = engine_for(model, train_options("-", kv_cache_tokens=512))
    graphs = assert_samples_rightly(engine)
    assert [graph.__name__ for graph in graphs] == ["replay"]
    old_pages = [cache.keys for cache in engine.runner.caches.values()]  # so the new are elsewhere
    engine.sleep()
    change(model, lambda weight: weight * 1.5)
    engine.wake()
    for pages in old_pages:
        pages.fill_(torch.nan)
    assert assert_samples_rightly(engine) == graphs
    assert all(pages.isnan().all() for pages in old_pages)


def test_a_graph_without_the_adapter_ends_with_the_first_update(thin):
    model = checks.load(thin)
    engine = engine_for(model, train_options("-", kv_cache_tokens=512))
    graphs = assert_samples_rightly(engine)
    change(model, lambda weight: weight + 0.05 * torch.randn_like(weight))
    assert assert_samples_rightly(engine) != graphs


def test_graphs_follow_int8_weights_that_are_rounded_anew(thin):
    model = trainable_model(thin, tuner_type="full")
    engine = engine_for(model, train_options("-", kv_cache_tokens=512, int8_weights=True))
    assert_samples_rightly(engine, tolerance=0.1)
    change(model, lambda weight: -weight.roll(1, 0))
    assert_samples_rightly(engine, tolerance=0.1)


def test_decoding_goes_on_if_no_graph_can_be_captured(thin, monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Graphs, "_capture", refuse)
    assert_samples_rightly(engine_for(trainable_model(thin), train_options("-")))
    assert capsys.readouterr().err.count("without CUDA graphs: operation not permitted") == 1
