"""What Strop does for outside engines before any of them runs."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import strop
from rollout_servers import is_gone, until
from strop.engine import load_engines, staging
from strop.inference.job import job_id
from strop.inference.predictors import predictor_for
from strop.inference.rows import Rows
from strop.model.updates import WeightUpdate
from strop.options import EngineOptions, TrainOptions, parse_options
from strop.options.inference import InferOptions
from strop.training.record import recorded_config
from support import ROTARY, SIZES, sums, trainable_model

GRPO = {"model": "m", "dataset": "d", "stage": "grpo", "reward_funcs": "accuracy"}


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_neox"])
def test_an_update_is_written_as_transformers_would_save_it(tmp_path, monkeypatch, family):
    """Mixtral's experts are joined, and renamed, once they are loaded."""
    monkeypatch.setattr(staging, "SHARD_BYTES", 1)
    config = AutoConfig.for_model(family, **SIZES | ROTARY, tie_word_embeddings=family == "llama")
    network = AutoModelForCausalLM.from_config(config)
    base = AutoConfig.from_pretrained(staging.write_network(network, tmp_path / "base"))
    network.resize_token_embeddings(263, mean_resizing=False)
    network.save_pretrained(tmp_path / "saved")
    update = WeightUpdate(1, None, network.named_parameters())
    written = Path(staging.write_weights(update, base, False, tmp_path / "update"))
    shards = [load_file(path) for path in written.glob("*.safetensors")]
    assert len(shards) > 2
    found = {name: tensor for shard in shards for name, tensor in shard.items()}
    torch.testing.assert_close(found, load_file(tmp_path / "saved/model.safetensors"))
    assert AutoConfig.from_pretrained(written).vocab_size == 263
    short = replace(update, tensors=list(network.named_parameters())[1:])
    with pytest.raises(strop.StropError, match="does not fit"):
        staging.write_weights(short, base, False, tmp_path / "short")


def test_an_update_of_a_model_with_a_vision_tower_is_written(tmp_path):
    vision = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "hidden_size": 16}
    config = AutoConfig.for_model("gemma3", text_config=SIZES | ROTARY, vision_config=vision)
    network = AutoModelForCausalLM.from_config(config)
    update = WeightUpdate(1, None, network.named_parameters())
    written = AutoModelForCausalLM.from_pretrained(
        staging.write_weights(update, config, False, tmp_path)
    )
    torch.testing.assert_close(written.state_dict(), network.state_dict())


def test_the_keeper_ends_even_a_process_that_left_its_group(tmp_path):
    """Its parent gets SIGKILL."""
    (folder := tmp_path / "files").mkdir()
    engine = "import subprocess as s; s.run(['sleep', '600'], start_new_session=True)"
    keeper = ["-m", "strop.drivers.keeper", str(folder), sys.executable, "-c", engine]
    start = f"import os, subprocess as s, sys; a = {keeper}; a.insert(2, str(os.getpid())); "
    parent = psutil.Popen(
        [sys.executable, "-c", f"{start}s.run([sys.executable, *a])"], stdin=subprocess.DEVNULL
    )
    until(lambda: len(parent.children(recursive=True)) == 3)
    family = parent.children(recursive=True)
    parent.kill()
    parent.wait()
    until(lambda: not folder.exists() and all(map(is_gone, family)))


def test_a_missing_engine_says_how_to_get_it(llama, monkeypatch):
    monkeypatch.delenv("STROP_ENGINE_PYTHON", raising=False)
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(strop.StropError, match=r"pip install '\.\[vllm\]'"):
        strop.load(llama, use_vllm=True)
    monkeypatch.setenv("STROP_ENGINE_PYTHON", os.devnull)
    with pytest.raises(strop.StropError, match="STROP_ENGINE_PYTHON"):
        strop.load(llama, use_vllm=True)


def test_what_an_engine_cannot_do_is_refused_before_it_starts(llama, tmp_path):
    trainable_model(llama, use_dora=True).save(tmp_path)
    for backend, cause in ("vllm", "use_dora"), ("sglang", "Named adapters"):
        with pytest.raises(strop.StropError, match=cause):
            load_engines(EngineOptions(model=llama, infer_backend=backend), {"a": str(tmp_path)})
    with pytest.raises(strop.StropError, match="int8_weights"):
        strop.load(llama, infer_backend="vllm", int8_weights=True)
    with pytest.raises(strop.StropError, match="task_type embedding"):
        strop.load_task(llama, infer_backend="lmdeploy", task_type="embedding")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"infer_backend": "sglang"}, "inference only"),
        ({"infer_backend": "lmdeploy"}, "inference only"),
        ({"use_vllm": True, "tuner_type": "prefix"}, "prefix"),
        ({"use_vllm": True, "vllm_data_parallel_size": 2}, "strop rollout"),
        ({"use_vllm": True, "infer_backend": "builtin"}, "contradict"),
        ({"vllm_server_host": ["a", "b"]}, "2 servers"),
        ({"vllm_server_base_url": "https://a/v1"}, "http://host:port"),
        ({"vllm_structured_outputs_regex": "a"}, "vllm_structured_outputs_regex"),
        ({"vllm_max_modl_len": 9}, "Did you mean 'vllm_max_model_len'"),
    ],
)
def test_refused_options(options, cause):
    with pytest.raises(strop.StropError, match=cause):
        parse_options(TrainOptions, GRPO | options)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (
            {
                "use_vllm": "true",
                "vllm_maxlen": 99,
                "vllm_gpu_util": 0.5,
                "vllm_config": '{"a": 1}',
            },
            {"infer_backend": "vllm", "vllm_max_model_len": 99, "vllm_engine_kwargs": {"a": 1}}
            | {"vllm_gpu_memory_utilization": 0.5},
        ),
        (
            {"sglang_maxlen": 99, "sglang_mem_fraction": 0.5, "sglang_tp_size": -1},
            {"sglang_context_length": 99, "sglang_mem_fraction_static": 0.5, "sglang_tp_size": 1},
        ),
        (
            {"vllm_server_host": ["a"], "vllm_server_base_url": "http://b:7/"},
            {"vllm_server_host": "b", "vllm_server_port": 7},
        ),
        ({"use_vllm": True, "vllm_mode": "server"}, {"vllm_mode": "server"}),
    ],
)
def test_other_tools_keys(written, expected):
    assert expected.items() <= dict(parse_options(TrainOptions, GRPO | written)).items()


def test_keys_without_effect_are_listed(tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text("use_vllm: true\nvllm_mode: server")
    options = parse_options(TrainOptions, GRPO | {"use_vllm": "false"}, config)
    assert (options.infer_backend, options.vllm_mode) == ("auto", "colocate")
    assert "no effect here: vllm_mode." in capsys.readouterr().err
    keys = {"infer_backend": "sglang", "sglang_tp_size": 2, "vllm_maxlen": 9}
    parse_options(EngineOptions, {"model": "m", "vllm_reasoning_parser": "qwen3", **keys})
    assert "no effect here: vllm_reasoning_parser, vllm_maxlen." in capsys.readouterr().err


def test_only_the_engine_in_use_is_recorded():
    def recorded(**options):
        config = recorded_config(parse_options(TrainOptions, GRPO | options), {})
        return {"vllm_enforce_eager", "sglang_tp_size", "lmdeploy_tp"} & config.keys()

    assert recorded() == recorded(use_vllm=True, vllm_mode="server") == set()
    assert recorded(use_vllm=True) == {"vllm_enforce_eager"}


def test_a_job_is_told_apart_by_what_changes_its_results(llama, tmp_path):
    def identity(**given):
        options = InferOptions(model=llama, dataset=sums(2), **{"infer_backend": "vllm"} | given)
        return job_id(predictor_for(options), Rows(options, tmp_path / "out"))

    assert identity() == identity(vllm_tensor_parallel_size=2, sglang_quantization="fp8")
    others = {"vllm_quantization": "fp8"}, {"vllm_max_model_len": 9}, {"infer_backend": "auto"}
    assert all(identity(**other) != identity() for other in others)
