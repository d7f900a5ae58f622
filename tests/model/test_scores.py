"""Score and value heads."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification

import strop
from model.checks import PROMPTS, load
from strop.data.renderer import Renderer
from strop.data.sample import make_sample
from strop.model import Scoring, load_model
from strop.options import EngineOptions
from strop.runs.source import locate

# A sample is scored at the token before its loss token.
SCORED = [make_sample(0, [*ids, 0], [(len(ids), len(ids) + 1)]) for ids in PROMPTS]


def scores(model, samples=SCORED):
    return np.concatenate(model.read(samples, 1000, "scores")[0])


def trained(folder, scoring, **settings):
    model = load(folder, scoring, **settings)
    optimizer = torch.optim.Adam(model.weights.masters.values(), 1e-2)
    for _ in range(2):
        for _, readout in model.micro_batches(SCORED, 1000):
            (readout.scores - torch.randn_like(readout.scores)).square().mean().backward()
        optimizer.step()
        model.weights.publish()
    assert scores(model).std() > 0.01
    return model


def frozen(folder, scoring):
    options = EngineOptions(model=str(folder), dtype="float32", device="cpu")
    source = locate(options)
    return load_model(source, Renderer(source, options), options, scoring=scoring)


@pytest.mark.parametrize("labels", [None, ["bad", "fair", "good"]])
@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "bloom"])
def test_saved_scores_are_the_same_everywhere(tiny, tmp_path, family, tuner, labels):
    model = trained(tiny(family), Scoring("score", labels), tuner_type=tuner)
    expected = scores(model)
    model.save(tmp_path)
    if tuner == "lora":
        loader, size = AutoPeftModelForSequenceClassification, {"num_labels": len(labels or [""])}
    else:
        loader, size = AutoModelForSequenceClassification, {}
    plain = loader.from_pretrained(tmp_path, **size).eval()
    for actual in (
        np.concatenate([scores(model, [sample]) for sample in SCORED]),
        scores(frozen(tmp_path, Scoring("score", labels, is_trained=False))),
        scores(load(tmp_path, Scoring("score", labels), tuner_type=tuner)),
        torch.cat([plain(torch.tensor([ids])).logits.detach() for ids in PROMPTS]),
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("tuner", ["lora", "full", "prefix"])
def test_a_value_head_round_trips(llama, tmp_path, tuner):
    model = trained(llama, Scoring("value"), tuner_type=tuner)
    model.save(tmp_path)
    again = load(tmp_path, Scoring("value"), tuner_type=tuner)
    np.testing.assert_allclose(scores(again), scores(model), rtol=0, atol=1e-4)
    assert strop.load(tmp_path).generate(["Hi"], max_new_tokens=1)[0][0].token_ids


def test_a_head_that_is_missing_or_of_another_size(llama, tmp_path):
    load(llama).save(tmp_path / "plain")
    for folder in llama, tmp_path / "plain":
        with pytest.raises(strop.StropError, match="has no score head"):
            frozen(folder, Scoring("score", is_trained=False))
    load(llama, Scoring("score", ["a", "b", "c"])).save(tmp_path / "three")
    with pytest.raises(strop.StropError, match="gives 3 scores, and 1 are needed"):
        frozen(tmp_path / "three", Scoring("score", is_trained=False))
