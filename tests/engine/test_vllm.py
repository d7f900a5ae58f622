"""Training, serving and reading on the real vLLM. What all engines share is in test_contract.py."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
)

import strop
from outside import VLLM, real_vllm, write_wide_model
from rollout_servers import is_gone, until
from support import chat, sums

pytestmark = pytest.mark.slow

TEXTS = ["a b c d e f g h", "b", "c d a e f g h", "a " * 20]
LEARNING = {
    "stage": "grpo",
    "dataset": sums(7),
    "dtype": "float32",
    "batch_size": 3,
    "num_generations": 16,
    "max_completion_length": 8,
    "max_steps": 20,
    "learning_rate": 3e-3,
    "temperature": 1.2,
    "top_k": 100,
}


@pytest.fixture(scope="module", autouse=True)
def installed():
    with real_vllm():
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_wide_model(tmp_path_factory.mktemp("wide"))


def letters(completions, **_):
    return [sum(c.isascii() and c.isalpha() for c in text) / 8 for text in completions]


def tune(model, folder, **options):
    defaults = {"dataset": sums(8), "max_steps": 3, "learning_rate": 1e-2, "dtype": "float32"}
    return str(strop.train(model=model, output_dir=folder, **defaults | options).path)


@contextmanager
def running(command, folder, **options):
    """A server's process and address. Afterwards it gets SIGKILL, and must leave nothing behind."""
    (config := folder / "server.json").write_text(json.dumps(VLLM | {"port": 0} | options))
    with (log := folder / "log").open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "strop", command, config], stderr=output)

    def is_ready():
        assert process.poll() is None, log.read_text()
        url = re.search(r"http://127.0.0.1:\d+(?=\D)", log.read_text())
        return url and httpx.get(f"{url[0]}/health", timeout=400).is_success and url[0]

    try:
        yield process, until(is_ready)
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [one for member in family for one in member.net_connections()]
        assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
        (files,) = {Path(w) for member in family for w in member.cmdline() if "strop-vllm-" in w}
        assert files.is_dir()
    finally:
        process.kill()
        process.wait()
    until(lambda: not files.exists() and all(map(is_gone, family)))


def assert_learns(run):
    """A sampler on older weights would be far off, since these move the reward so much."""
    rewards = [metrics["reward"] for metrics in run.metrics]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2
    assert min(metrics["grad_norm"] for metrics in run.metrics[:10]) > 0
    assert max(metrics["logprob_gap"] for metrics in run.metrics) < 1e-3
    assert max(metrics["logprob_gap"] for metrics in run.metrics) > 0


@pytest.mark.parametrize(("tuner", "level"), [("lora", 2), ("full", 1)])
def test_colocated_grpo(model, tmp_path, tuner, level):
    before = psutil.Process().children()
    options = VLLM | LEARNING | {"tuner_type": tuner, "sleep_level": level}
    assert_learns(strop.train(model=model, output_dir=tmp_path, reward_funcs=letters, **options))
    new = [child for child in psutil.Process().children() if child not in before]
    assert not [child for child in new if "strop.drivers.keeper" in child.cmdline()]


def test_grpo_against_a_server_that_is_not_told_the_kind_of_update(model, tmp_path):
    with running("rollout", tmp_path, model=model, dtype="float32") as (_, url):
        server = {"vllm_mode": "server", "vllm_server_port": int(url.rpartition(":")[2])}
        for tuner in "full", "lora":
            options = LEARNING | server | {"tuner_type": tuner, "output_dir": tmp_path / tuner}
            assert_learns(strop.train(model=model, reward_funcs=letters, use_vllm=True, **options))


def test_named_adapters_are_served_together(model, tmp_path):
    first = tune(model, tmp_path / "first", lora_rank=3)
    stacked = {"create_new_adapter": True, "lora_rank": 20, "lora_target": "q_proj,down_proj"}
    paths = {"base": model, "first": first, "second": tune(first, tmp_path / "second", **stacked)}
    adapters = [f"{name}={paths[name]}" for name in ("first", "second")]
    options = {"served_model_name": "base", "adapters": adapters, "dtype": "float32"}
    long = {"temperature": 0, "ignore_eos": True}  # so that the three share batches
    with running("serve", tmp_path, model=model, **options) as (_, url):

        def ask(name, **fields):
            body = {"model": name, "messages": chat("Hi"), "max_tokens": 100, **long}
            return httpx.post(f"{url}/v1/chat/completions", json=body | fields, timeout=400)

        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda name: ask(name, logprobs=True), paths))
        firsts = set()
        for path, reply in zip(paths.values(), replies, strict=True):
            own = strop.load(path, dtype="float32")
            [[expected]] = own.generate([chat("Hi")], max_new_tokens=100, **long)
            (choice,) = reply.json()["choices"]
            found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            np.testing.assert_allclose(found, expected.logprobs, atol=1e-3)
            firsts.add(round(found[0], 2))
        assert len(firsts) == 3
        lines = re.findall(r"data: (\{.*)", ask("base", stream=True).text)
        parts = [
            one["delta"].get("content") or "" for x in lines for one in json.loads(x)["choices"]
        ]
        assert "".join(parts) == replies[0].json()["choices"][0]["message"]["content"]
        refused = ask("base", temperature=0.001)
        assert (refused.status_code, "temperature" in refused.text) == (400, True)


def test_an_adapter_with_new_tokens_is_merged_and_survives_sleep(model, tmp_path, capsys):
    rows = [{"question": "Hi", "answer": "<new> a"}] * 4
    run = tune(model, tmp_path, dataset=rows, add_tokens=["<new>"])
    sampling = {"temperature": 0, "max_new_tokens": 4, "logit_bias": {260: 9}}
    [[expected]] = strop.load(run, dtype="float32").generate([chat("Hi <new>")], **sampling)
    assert 260 in expected.token_ids
    with closing(strop.load(run, dtype="float32", vllm_max_model_len=64, **VLLM)) as engine:
        assert "because of trainable_token_indices" in capsys.readouterr().err
        engine.sleep(2)
        engine.wake()
        [[found]] = engine.generate([chat("Hi <new>")], **sampling)
        assert found.token_ids == expected.token_ids
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-3)
        [[cut]] = engine.generate([[70] * 60], ignore_eos=True)
        assert (len(cut.token_ids), cut.finish_reason) == (4, "length")
        for name, value in {"num_beams": 2, "temperature": 3, "presence_penalty": 5}.items():
            with pytest.raises(strop.StropError, match=name):
                engine.generate(["a"], **{name: value})
    with pytest.raises(strop.StropError, match="closed"):
        engine.generate(["a"])


def test_an_unknown_argument_is_named(model):
    with pytest.raises(strop.StropError, match=r"'block_sise'\. Did you mean 'block_size'"):
        strop.load(model, use_vllm=True, vllm_engine_kwargs={"block_sise": 32})


def write_encoder(folder, loader, **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": 40, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", vocab_size=len(words), **sizes, **settings)
    loader.from_config(config).save_pretrained(folder)
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


def write_judge(folder):
    write_wide_model(folder, vocab_size=270)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return folder


LABELLED = [{"text": f"Text {i}", "label": "abc"[i % 3]} for i in range(6)]
READERS = {
    "embedding-encoder": lambda _, folder: write_encoder(folder, AutoModel),
    "embedding-causal": lambda model, _: model,
    "seq_cls": lambda model, folder: tune(model, folder, dataset=LABELLED, task_type="seq_cls"),
    "reranker": lambda _, f: write_encoder(f, AutoModelForSequenceClassification, num_labels=1),
    "generative_reranker": lambda _, folder: write_judge(folder),
}


@pytest.mark.parametrize("kind", READERS)
def test_tasks_equal_strops_own(model, tmp_path, kind):
    def read(task):
        items = [("c d", text) for text in TEXTS] if "reranker" in kind else TEXTS
        return task.run([task.encode(item) for item in items])

    path, options = READERS[kind](model, tmp_path), {"task_type": kind.partition("-")[0]}
    expected = read(strop.load_task(path, **options))
    assert expected.std(0).max() > 5e-3
    task = strop.load_task(path, **options, **VLLM)
    with closing(task.reader.host):
        np.testing.assert_allclose(read(task), expected, atol=1e-4)
