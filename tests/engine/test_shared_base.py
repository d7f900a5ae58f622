import strop
from strop.engine import load_engines
from strop.options import EngineOptions
from support import chat, sums


def answer(engine):
    return tuple(engine.generate([chat("1 + 1")], temperature=0, max_new_tokens=8)[0][0].logprobs)


def test_adapters_share_a_base_and_each_gives_its_own_answers(llama, tmp_path):
    settings = {"model": llama, "dataset": sums(4), "max_steps": 2, "learning_rate": 0.02}
    kinds = {
        "plain": {"system": "Be brief."},
        "tokens": {"add_tokens": ["<new>"], "lora_target": "q_proj"},
        "head": {"additional_target": "lm_head"},
        "prefix": {"tuner_type": "prefix"},
    }
    runs = {
        name: str(strop.train(**settings, **own, output_dir=tmp_path / name).path)
        for name, own in kinds.items()
    }

    base, engines = load_engines(EngineOptions(model=llama), runs)
    answers = [answer(engine) for engine in (base, *engines.values())]
    assert answers == [answer(strop.load(model)) for model in (llama, *runs.values())]
    assert len(set(answers)) == len(answers)
    for engine in engines.values():
        mine, theirs = (one.model.decoder.layers[0].qkv for one in (engine, base))
        assert mine.identity == theirs.identity
        assert mine._base(backward=False) is theirs._base(backward=False)


def test_an_adapter_stays_on_its_own_base(llama, tiny, tmp_path):
    run = strop.train(model=llama, dataset=sums(4), max_steps=1, output_dir=tmp_path)
    _, engines = load_engines(EngineOptions(model=tiny("mistral")), {"own": str(run.path)})
    assert answer(engines["own"]) == answer(strop.load(run.path))
