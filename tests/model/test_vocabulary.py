"""Tokens that a model never learnt, or does not have."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import strop
from strop.data.dataset import AddedTokens
from strop.data.renderer import Renderer
from strop.model import load_model
from strop.runs.source import locate
from support import (
    END,
    EOS,
    SMOLLM,
    START,
    TEMPLATE,
    VOCABULARY,
    byte_tokenizer,
    chat,
    plain_logprobs,
    plain_twin,
    samples_of,
    sums,
    take_gradients,
    train_options,
    write_tiny_model,
)

ROWS = [{"prompt": "Ping", "completion": "Pong"}]


def trained_rows(run):
    return json.loads((run.path / "final/adapter_config.json").read_text())[
        "trainable_token_indices"
    ]


def train(model, folder, rows=ROWS, **options):
    settings = {"dtype": "float32", "max_steps": 2, "learning_rate": 1e-2} | options
    return strop.train(model=model, dataset=rows, output_dir=folder, **settings)


def with_void_end(folder, family):
    """Like Llama 3's base model, whose end-of-turn token has an embedding of zeros."""
    network = AutoModelForCausalLM.from_pretrained(write_tiny_model(folder, family))
    for layer in network.get_input_embeddings(), network.get_output_embeddings():
        layer.weight.data[END] = 0
    network.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", ["llama", "mistral"])  # tied, and not
def test_a_base_model_learns_to_stop(tmp_path, family):
    model = with_void_end(tmp_path / "base", family)
    run = train(model, tmp_path / "run", max_steps=40, lr_scheduler_type="constant")
    ((answer,),) = strop.load(run, dtype="float32").generate([chat("Ping")], temperature=0)
    assert (answer.text, answer.token_ids[-1]) == ("Pong", END)
    indices = trained_rows(run)
    assert (indices if family == "llama" else indices["lm_head"]) == [START, END]


def test_a_real_model_learns_a_new_end_of_turn_with_default_settings(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE.removeprefix("<s>"))
    settings = {"chat_template": tmp_path / "chat.jinja", "batch_size": 2}
    run = strop.train(model=SMOLLM, dataset=sums(30), output_dir=tmp_path / "run", **settings)
    engine = strop.load(run)
    ((answer,),) = engine.generate([chat("What is 40 + 2?")], temperature=0, max_new_tokens=8)
    assert engine.renderer.decode(answer.token_ids[-1:], special=True) == "<|end|>"


def test_models_that_know_their_tokens_get_a_plain_adapter(llama, tmp_path):
    assert trained_rows(train(llama, tmp_path / "tiny")) is None
    assert trained_rows(train(SMOLLM, tmp_path / "real", max_steps=1)) is None


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "bloom"])
def test_rows_have_the_gradient_that_peft_gives_them(tmp_path, family):
    name = write_tiny_model(tmp_path, family, eos=[EOS])
    options = train_options(name, add_tokens=["Ping"])
    added = AddedTokens({START, END}, {END})
    model = load_model(locate(options), Renderer(locate(options), options), options, added)
    twin = plain_twin(model)
    (sample,) = samples_of(
        name, [{"messages": chat("Ping", "Ping?", "a", "b")}], add_tokens=["Ping"]
    )
    ((_, readout),) = model.micro_batches([sample], 512)
    logprobs = readout.logprobs
    expected = plain_logprobs(twin, sample)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    (logprobs.sum() + expected.sum()).backward()
    ours, theirs = (
        take_gradients(model.weights.masters),
        take_gradients(dict(twin.named_parameters())),
    )
    assert any("trainable_tokens" in name for name in ours)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_added_tokens_are_learnt_and_load_elsewhere(tiny, tmp_path, family, tuner):
    rows = [{"prompt": "Ping", "completion": "<pong>"}]
    settings = {"add_tokens": ["<pong>"], "max_steps": 30, "tuner_type": tuner}
    run = train(tiny(family), tmp_path / "run", rows, **settings)
    engine = strop.load(run, dtype="float32")
    ((answer,),) = engine.generate([chat("Ping")], temperature=0)
    assert answer.token_ids == [VOCABULARY, END]
    loader = AutoPeftModelForCausalLM if tuner == "lora" else AutoModelForCausalLM
    (sample,) = samples_of(run.path, rows)
    elsewhere = plain_logprobs(loader.from_pretrained(run.path / "final"), sample)
    torch.testing.assert_close(
        elsewhere,
        engine.model.micro_batches([sample], 99).__next__()[1].logprobs,
        atol=1e-4,
        rtol=0,
    )


def test_tokens_that_someone_added_to_the_tokenizer_alone(tmp_path):
    model, tokenizer = write_tiny_model(tmp_path / "base", "llama"), byte_tokenizer()
    tokenizer.add_tokens(["Pong"])
    tokenizer.save_pretrained(model)
    assert trained_rows(train(model, tmp_path / "run")) == [VOCABULARY]
    with pytest.raises(strop.StropError, match="no embeddings for Pong"):
        rows = [{"prompt": "Pong", "answer": "1"}]
        train(model, tmp_path / "rl", rows, stage="grpo", reward_funcs="accuracy")


def test_an_adapter_that_is_trained_further_gains_rows(llama, tmp_path):
    first = train(llama, tmp_path / "first", max_steps=20)
    second = train(first, tmp_path / "second", add_tokens=["<new>"], learning_rate=0)
    assert trained_rows(second) == [VOCABULARY]
    assert second.metrics[0]["loss"] == pytest.approx(first.metrics[-1]["loss"], abs=0.1)


def test_an_adapter_with_whole_grown_embeddings(tiny, tmp_path):
    """As LLaMA-Factory saves it after `resize_vocab`, naming a base model that is not here."""
    network = AutoModelForCausalLM.from_pretrained(tiny("mistral"))
    network.resize_token_embeddings(320)
    config = LoraConfig(
        target_modules=["q_proj"],
        modules_to_save=["embed_tokens", "lm_head"],
        init_lora_weights=False,
    )
    adapter = get_peft_model(network, config)
    adapter.active_peft_config.base_model_name_or_path = "/elsewhere/model"
    adapter.save_pretrained(tmp_path)
    model = strop.load(tiny("mistral"), adapter=tmp_path, dtype="float32").model
    (sample,) = samples_of(tiny("mistral"), sums(1))
    expected = plain_logprobs(adapter, sample).detach().numpy()
    assert model.logprobs([sample], 99)[0] == pytest.approx(expected, abs=1e-4)
