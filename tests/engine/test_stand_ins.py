"""SGLang and LMDeploy, against stand-ins that are built from their source."""

import json
import math
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import environments
import stand_ins
import strop
from rollout_servers import until
from strop.engine import Request
from strop.options import SamplingOptions
from strop.options.engines import LmdeployOptions, SglangOptions
from strop.ranks.spawning import Child, surroundings
from support import END, EOS, plain_twin, sums, trainable_model

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("backend", ["sglang", "lmdeploy"])
SAMPLING = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Gives what the stand-ins wrote down of a kind."""
    for name in stand_ins.MODULES:
        stand_ins.install(name, environments.source_of(name), tmp_path / "packages")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    monkeypatch.delenv("STROP_ENGINE_PYTHON", raising=False)
    monkeypatch.setenv("STAND_IN_NOTES", str(path := tmp_path / "notes"))

    def of_kind(kind):
        return [n for n in map(json.loads, path.read_text().splitlines()) if n["kind"] == kind]

    return of_kind


def load(model, backend, **options):
    return closing(strop.load(model, infer_backend=backend, **options))


def test_every_sglang_option_is_one_of_its_arguments(llama, notes):
    same = {"tp_size": 4, "pp_size": 2, "mem_fraction_static": 0.7, "context_length": 100}
    same |= {
        "quantization": "fp8",
        "kv_cache_dtype": "fp8_e4m3",
        "disable_custom_all_reduce": False,
    }
    same |= {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3}
    same |= {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 4}
    others = {"dp_size": 2, "ep_size": 1, "engine_kwargs": {"page_size": 16}}
    others |= dict.fromkeys(("enable_ep_moe", "enable_dp_attention", "disable_cuda_graph"), True)
    options = {f"sglang_{name}": value for name, value in (same | others).items()}
    assert options.keys() == SglangOptions.model_fields.keys()
    with load(llama, "sglang", **options) as engine:
        assert engine.longest == 94
    (start,) = notes("start")
    expected = {"ep_size": 4, "attn_dp_size": 2, "page_size": 16, "model_path": llama}
    expected |= {"disable_prefill_cuda_graph": True, "disable_decode_cuda_graph": True}
    assert (same | expected).items() <= start.items()
    assert "dp_size" not in start
    assert notes("close")


@pytest.mark.parametrize(
    ("passed", "kind"),
    [({"cache_block_seq_len": 32}, "Turbomind"), ({"eager_mode": True}, "Pytorch")],
)
def test_every_lmdeploy_option_is_one_of_its_arguments(llama, notes, passed, kind):
    same = {"tp": 2, "session_len": 100, "cache_max_entry_count": 0.5, "quant_policy": 8}
    others = {"vision_batch_size": 2, "engine_kwargs": passed}
    options = {f"lmdeploy_{name}": value for name, value in (same | others).items()}
    assert options.keys() == LmdeployOptions.model_fields.keys()
    with load(llama, "lmdeploy", **options) as engine:
        assert engine.longest == 100
    (start,) = notes("start")
    assert (same | passed | {"config": f"{kind}EngineConfig"}).items() <= start.items()
    assert notes("close")


@both
def test_tokens_go_in_and_come_out(llama, notes, backend):
    with load(llama, backend) as engine:
        [group] = engine.generate(["hello"], n=2, seed=1, min_new_tokens=2, **SAMPLING)
        assert [(c.text, c.token_ids[3:], c.finish_reason) for c in group] == [
            ("llo", [END], "stop")
        ] * 2
        assert all(math.isnan(value) for value in group[0].logprobs)
        first, second = notes("generate")
        lengths = {"min_new_tokens": 2, "max_new_tokens": engine.longest - 6}
        assert (SAMPLING | lengths).items() <= first.items()
        assert first["stop_token_ids"] == [EOS, END]
        seed = "sampling_seed" if backend == "sglang" else "random_seed"
        assert first[seed] != second[seed]
        deltas = engine.stream(["abc"], ignore_eos=True, max_new_tokens=7, temperature=0)
        assert "".join(delta.text for delta in deltas) == "abcabca"
        assert engine.generate(["abc"], ignore_eos=True, stop="ca")[0][0].text == "ab"
        engine.generate(["abc"], json_schema={"type": "object"})
        assert '"type": "object"' in json.dumps(notes("generate")[-1]).replace("\\", "")
        engine.generate(["abc"], regex="a+bc")
        assert "a+bc" in json.dumps(notes("generate")[-1])


@both
def test_a_cancel_reaches_the_engine(llama, notes, backend):
    with load(llama, backend) as engine:
        with engine.session() as session:
            [[sequence]] = session.submit([Request([99, 70, 71], SamplingOptions())])
            while len(sequence.logprobs) < 2:
                session.step()
        until(lambda: notes("abort"))


def test_sglang_gives_logprobs_only_where_they_are_the_draws(llama, notes):
    with load(llama, "sglang") as engine:
        sampling = {"logit_bias": {5: 2}, "presence_penalty": 1, "frequency_penalty": 0.5}
        [[completion]] = engine.generate([[70]], top_logprobs=2, **sampling)
        assert completion.logprobs == [-0.5, -0.5]
        assert completion.top_logprobs == [[(70, -0.5), (7, -1.5)], [(END, -0.5), (7, -1.5)]]
        expected = sampling | {"logit_bias": {"5": 2}, "top_k": -1}
        assert expected.items() <= notes("generate")[0].items()
        with pytest.raises(strop.StropError, match="top_logprobs under top_k"):
            engine.generate([[70]], top_logprobs=2, top_p=0.5)
        with pytest.raises(strop.StropError, match=r"SGLang: No\."):
            engine.generate([[98]])


def test_lmdeploy_refuses_by_name(llama, notes, tmp_path):
    lacking = {"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {5: 1}, "num_beams": 2}
    with load(llama, "lmdeploy") as engine:
        for name, value in (lacking | {"grammar": 'start: "a"', "top_logprobs": 1}).items():
            with pytest.raises(strop.StropError, match=f"lmdeploy does not support .*{name}"):
                engine.generate(["a"], **{name: value})
        with pytest.raises(strop.StropError, match="inference only"):
            engine.load_weights(trainable_model(llama).weight_update())
    job = {"model": llama, "dataset": sums(2), "infer_backend": "lmdeploy"}
    with pytest.raises(strop.StropError, match="logprobs"):
        strop.infer(**job, result_path=tmp_path / "out.jsonl", logprobs=True)
    assert strop.infer(**job, result_path=tmp_path / "out.jsonl").errors == 0


@both
def test_an_adapter_is_merged_into_a_folder_that_goes_with_the_engine(
    llama, notes, tmp_path, backend
):
    (trainer := trainable_model(llama, use_dora=True)).save(tmp_path / "adapter")
    with load(tmp_path / "adapter", backend, dtype="float32" if backend == "sglang" else "auto"):
        (start,) = notes("start")
        folder, ids = start.get("model_path") or start["model"], torch.tensor([[0, 70, 80]])
        merged = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(merged(ids).logits, plain_twin(trainer)(ids).logits)
    assert not Path(folder).exists()


@both
def test_an_unknown_argument_is_named(llama, notes, backend):
    with pytest.raises(strop.StropError, match=r"could not start: .*'dtipe'.*'dtype'"):
        load(llama, backend, **{f"{backend}_engine_kwargs": {"dtipe": "auto"}})


def test_sglang_embeds(llama, notes):
    task = strop.load_task(llama, task_type="embedding", infer_backend="sglang")
    with closing(task.reader.host):
        vectors = task.embed([[0, 3], [0, 1]])
    assert vectors.ravel() == pytest.approx([3 / 10**0.5, 1 / 10**0.5, 0.5**0.5, 0.5**0.5])
    assert notes("start")[0]["is_embedding"]


def test_an_engine_that_dies_is_an_error_and_no_hang(llama, notes):
    before = psutil.Process().children()
    with load(llama, "sglang") as engine, engine.session() as session:
        (keeper,) = (child for child in psutil.Process().children() if child not in before)
        session.submit([Request([99, 70, 71], SamplingOptions())])
        keeper.children()[0].kill()
        with pytest.raises(strop.StropError, match="SGLang: its process has ended"):
            while True:
                session.step()


def test_a_row_that_the_engine_fails_is_not_written_and_is_tried_again(llama, notes, tmp_path):
    job = {"model": llama, "infer_backend": "sglang", "result_path": tmp_path / "out.jsonl"}
    job |= {"dataset": sums(3), "n": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAND_IN_FAILS", "1")
        with pytest.raises(strop.StropError, match=r"row 0: SGLang: No\."):
            strop.infer(**job)
    assert not job["result_path"].read_bytes()
    results = strop.infer(**job)
    assert (results.rows, results.errors) == (3, 0)


def test_a_limit_from_free_memory_cuts_no_completion(llama, notes, tmp_path):
    small = {"infer_backend": "lmdeploy", "lmdeploy_engine_kwargs": {"session_len": 100}}
    job = {"model": llama, "dataset": sums(2), "result_path": tmp_path / "out.jsonl"}
    with pytest.raises(strop.StropError, match="LMDeploy has room for 100"):
        strop.infer(**job, **small, max_new_tokens=200)
    assert not job["result_path"].read_bytes()


@pytest.mark.parametrize(
    ("backend", "argument"),
    [("sglang", "chunked_prefill_size"), ("lmdeploy", "max_prefill_token_num")],
)
def test_shared_options_reach_the_engine_or_are_refused(llama, notes, backend, argument):
    with load(llama, backend, max_step_tokens=256):
        assert notes("start")[0][argument] == 256
    with pytest.raises(strop.StropError, match="needs a GPU"):
        load(llama, backend, device="cpu")


def test_ending_a_rank_leaves_none_of_its_engines_files(llama, notes, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    program = f"import strop, time; e = strop.load({llama!r}, infer_backend='sglang')"
    program += "; time.sleep(99)"
    with closing(Child("Rank", partial(exec, program), surroundings(), str(tmp_path))):
        until(lambda: (tmp_path / "notes").exists())
        assert list(temporary.glob("strop-sglang-*"))
    until(lambda: not list(temporary.glob("strop-sglang-*")), 30)
