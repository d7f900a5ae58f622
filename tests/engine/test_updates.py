"""Engines with weights of their own: updates and sleep."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import strop
from strop.data.dataset import AddedTokens
from strop.data.renderer import Renderer
from strop.engine import engine_for, load_engines
from strop.engine.local import LocalEngine
from strop.errors import StropError
from strop.model import Scoring, load_model
from strop.options import EngineOptions
from strop.runs.source import locate
from support import FAMILIES, ROTARY, train_options, trainable_model, write_tiny_model

PROMPT = list(range(10, 80))  # with whole pages, which the prefix cache would keep
slow = pytest.mark.slow


def answer(engine):
    ((one,),) = engine.generate([PROMPT], seed=0, max_new_tokens=8, ignore_eos=True)
    return one.token_ids, one.logprobs


def step(model):
    for master in model.weights.masters.values():
        master.data += 0.02 * torch.randn_like(master)
    model.weights.publish()
    return model


def follows(engine, model, folder, **settings):
    """The engine takes an update, and is then the one that the saved model gives."""
    before, update = answer(engine), step(model).weight_update()
    engine.load_weights(update)
    folder.mkdir()
    model.save(folder)
    assert answer(engine) == answer(strop.load(folder, **settings)) != before
    assert engine.generate([PROMPT], max_new_tokens=1)[0][0].weight_version == update.version


def with_tokens(name, **options):
    parsed = train_options(name, add_tokens=["<new>"], **options)
    renderer = Renderer(locate(parsed), parsed)
    added = AddedTokens(set(renderer.new_ids), set(renderer.new_ids))
    return load_model(locate(parsed), renderer, parsed, added)


def with_value_head(name, **options):
    parsed = train_options(name, **options)
    source = locate(parsed)
    return load_model(source, Renderer(source, parsed), parsed, scoring=Scoring("value"))


def kind(family, training, engine=None, make=trainable_model, marks=slow):
    name = f"{family}-{make.__name__}-{training}-{engine}"
    return pytest.param(family, training, engine or {}, make, marks=marks, id=name)


FULL, PREFIX = {"tuner_type": "full"}, {"tuner_type": "prefix"}
KINDS = [
    kind("llama", {}, marks=()),
    kind("llama", FULL, marks=()),
    kind("llama", PREFIX, marks=()),
    kind("llama", FULL | {"dtype": "bfloat16"}, {"dtype": "bfloat16"}),
    kind("llama", FULL, {"int8_weights": True}),
    kind("llama", {}, {"int8_weights": True}),
    kind("llama", {"use_rslora": True}),
    kind("llama", {"use_dora": True}),
    kind("llama", {"additional_target": "lm_head"}),
    kind("mistral", {"lora_target": "lm_head,q_proj"}),
    kind("llama", {"quantization_bit": 4}, {"quantization_bit": 4}),
    kind("llama", {}, make=with_tokens),
    kind("mistral", {}, make=with_tokens),
    kind("llama", FULL, make=with_tokens),
    kind("mistral", FULL, make=with_tokens),
    kind("llama", {}, make=with_value_head),
    kind("llama", FULL, make=with_value_head),
    kind("gpt2", PREFIX),
    kind("gemma2", FULL),
    kind("lfm2", {}),
    kind("bloom", FULL),
    kind("llama", {}, {"infer_backend": "transformers"}),
]


@pytest.mark.parametrize(("family", "training", "settings", "make"), KINDS)
def test_an_updated_engine_equals_a_fresh_one(tiny, tmp_path, family, training, settings, make):
    base, settings = tiny(family), {"dtype": "float32"} | settings
    files = Path(base, "model.safetensors").read_bytes()
    engine, model = strop.load(base, **settings), make(base, **training)
    follows(engine, model, tmp_path / "first", **settings)
    built = engine.model
    follows(engine, model, tmp_path / "second", **settings)
    assert engine.model is built
    assert Path(base, "model.safetensors").read_bytes() == files


@slow
@pytest.mark.parametrize("training", [{}, FULL], ids=str)
def test_experts_are_updated(tmp_path, monkeypatch, training):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    monkeypatch.setitem(FAMILIES, "qwen3_moe", ("attention", ROTARY | sizes))
    base = write_tiny_model(tmp_path / "base", "qwen3_moe")
    engine, model = strop.load(base, dtype="float32"), trainable_model(base, **training)
    for name in "first", "second":
        follows(engine, model, tmp_path / name, dtype="float32")


@slow
def test_nothing_is_left_of_an_earlier_kind(tiny, tmp_path):
    base = tiny("gpt2")  # whose context a prefix shortens
    engine = strop.load(base, dtype="float32")
    kinds = [{}, {"lora_alpha": 3}, PREFIX, FULL, {"lora_rank": 2}, PREFIX, {}]
    for number, options in enumerate(kinds):
        model = trainable_model(base, **options)
        follows(engine, model, tmp_path / str(number), dtype="float32")
        assert engine.renderer.context_length == model.renderer.context_length
    stacked = trainable_model(str(tmp_path / "0"), create_new_adapter=True, lora_rank=4)
    for name in "first", "second":
        follows(engine, stacked, tmp_path / name, dtype="float32")


def breaking(tensors):
    yield from tensors[:3]
    raise ConnectionError


@pytest.mark.parametrize("tuner", ["full", pytest.param("lora", marks=slow)])
def test_half_an_update_is_never_sampled_from(llama, tuner):
    engine, model = strop.load(llama, dtype="float32"), trainable_model(llama, tuner_type=tuner)
    tensors = list((update := step(model).weight_update()).tensors)
    engine.load_weights(whole := replace(update, tensors=tensors))
    expected, (name, last) = answer(engine), tensors[-1]
    for broken in (
        breaking(tensors),
        tensors[:-1],
        [*tensors[:-1], (name, last[:1])],
        [*tensors, ("other", last)],
    ):
        with pytest.raises((StropError, ConnectionError)):
            engine.load_weights(replace(update, tensors=broken))
        with pytest.raises(StropError, match="not completed"):
            answer(engine)
        engine.load_weights(whole)
        assert answer(engine) == expected


def test_shared_weights_are_neither_updated_nor_dropped(llama, tmp_path):
    model = trainable_model(llama)
    model.save(tmp_path)
    lender, others = load_engines(EngineOptions(model=llama), {"tuned": str(tmp_path)})
    for engine in engine_for(model, train_options(llama)), lender, others["tuned"]:
        expected = answer(engine)
        with pytest.raises(StropError, match="shares its weights"):
            engine.load_weights(model.weight_update())
        engine.sleep(2)
        assert engine.cache_use() == (0, 0)
        engine.wake()
        assert answer(engine) == expected


def weight_bytes(engine):
    """In bf16 they are the engine's own, and not those of a mapped file."""
    return engine.model.decoder.layers[0].qkv.weights[0].untyped_storage().nbytes()


def test_level_1_keeps_the_weights(llama, monkeypatch):
    engine = strop.load(llama, dtype="bfloat16")
    engine.load_weights(step(trainable_model(llama, tuner_type="full")).weight_update())
    expected = answer(engine)
    # The CPU stands in for a device.
    monkeypatch.setattr(LocalEngine, "_weights_on_device", lambda e: e.model.network.parameters())
    engine.sleep(1)
    assert (engine.cache_use(), weight_bytes(engine)) == ((0, 0), 0)
    assert not engine.model.decoder.layers[0].qkv._bases
    with pytest.raises(StropError, match="asleep"):
        answer(engine)
    engine.wake()
    assert answer(engine) == expected


@pytest.mark.parametrize("tuner", ["full", pytest.param("lora", marks=slow)])
def test_level_2_drops_the_weights(llama, tuner):
    engine, model = strop.load(llama, dtype="bfloat16"), trainable_model(llama, tuner_type=tuner)
    base = answer(engine)
    engine.sleep(2)
    assert weight_bytes(engine) == 0
    engine.wake()
    assert answer(engine) == base

    engine.load_weights(step(model).weight_update())
    updated = answer(engine)
    engine.sleep(2)
    with pytest.raises(StropError, match="asleep"):
        engine.load_weights(model.weight_update())
    engine.wake()
    with pytest.raises(StropError, match="dropped"):
        answer(engine)
    engine.load_weights(model.weight_update())
    assert answer(engine) == updated != base
