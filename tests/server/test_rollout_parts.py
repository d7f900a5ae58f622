"""What can be checked of `strop rollout` without a server."""

import inspect
import json
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from pydantic import ValidationError

import strop
from strop.cli import main
from strop.data.renderer import Renderer
from strop.engine.remote import buckets, connect, transports
from strop.engine.remote.identity import describe
from strop.engine.remote.sending import choose_transport
from strop.errors import StropError
from strop.options import SamplingOptions, parse_options
from strop.options.rollout import RolloutServerOptions
from strop.runs.source import locate
from strop.server.rollout.app import _Api
from strop.server.rollout.fields import Handle, Prompt
from strop.server.rollout.loading import checked_config
from support import train_options, trainable_model

SIZES = {
    "tensor_parallel_size": 2,
    "data_parallel_size": 3,
    "max_model_len": 99,
    "gpu_memory_utilization": 0.5,
}


@pytest.mark.parametrize("prefix", ["", "vllm_"])
def test_sizes_have_two_spellings(prefix):
    given = {prefix + name: str(value) for name, value in SIZES.items()}
    options = parse_options(RolloutServerOptions, {"model": "m", "infer_backend": "vllm"} | given)
    assert {name: getattr(options, f"vllm_{name}") for name in SIZES} == SIZES
    assert options.engine_processes == 1
    del given[f"{prefix}tensor_parallel_size"]
    options = parse_options(RolloutServerOptions, {"model": "m"} | given)
    assert (options.engine_processes, options.max_model_len) == (3, 99)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor_parallel_size 2", "can't split a model"),
        ("--max_model_len 9 --vllm_max_model_len 8", "Give it once"),
        ("--infer_backend sglang", "takes no updates"),
        ("--host 0.0.0.0", "Give it an API key"),
    ],
)
def test_bad_flags_are_refused(flags, message, monkeypatch, capsys):
    monkeypatch.delenv("STROP_API_KEY", raising=False)
    monkeypatch.setattr("strop.server.rollout.listen", lambda *_: pytest.fail("It listens."))
    assert main(["rollout", "--model", "m", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_that_does_not_load_ends_the_server(tmp_path):
    code = "import sys, strop.cli; print(strop.cli.main(), 'torch' in sys.modules)"
    flags = ["rollout", "--model", tmp_path / "absent", "--port", "0"]
    ended = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert ended.stdout == "2 False\n"
    assert "no model folder" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_no_server_is_an_error_within_the_timeout(llama):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        options = train_options(llama, vllm_server_port=port, vllm_server_timeout=0.5)
        renderer, started = Renderer(locate(options), options), time.monotonic()
        with pytest.raises(StropError, match=f"{port} was out of reach for 0.5 seconds"):
            connect(locate(options), renderer, options)
    assert time.monotonic() - started < 20


def test_a_model_is_known_by_its_weights(llama, tmp_path):
    def fingerprint(name, change):
        model = trainable_model(llama, tuner_type="full")
        model.network.model.norm.weight.data[3] += change
        model.network.save_pretrained(tmp_path / name, max_shard_size=f"{len(name)}00KB")
        options = train_options(str(tmp_path / name))
        return describe(locate(options), options)["fingerprint"]

    assert fingerprint("a", 0) == fingerprint("in_one_file", 0) != fingerprint("b", 1e-3)


@pytest.mark.parametrize("size", [1, 7, 64, 10_000])
def test_buckets_keep_every_bit(size, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", size)
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "turned": torch.randn(4, 5).T,
        "empty": torch.empty(0, 2),
        "scalar": torch.tensor(2.0),
    }
    entries, packed = buckets.pack(tensors.items())
    assert max(map(len, packed)) <= size
    received = (buckets.decode(buckets.encode(bucket)) for bucket in packed)
    found = dict(buckets.unpack(entries, received.__next__))
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_the_transport_suits_the_devices(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    for mine, theirs, backend in (
        ("a", ["b", "c"], "nccl"),
        ("a", ["b", "a"], "gloo"),
        ("a", [None], "gloo"),
        (None, ["b"], "gloo"),
    ):
        assert choose_transport("broadcast", mine, theirs, True) == backend
    assert choose_transport("ipc", "a", ["a"], True) == "ipc"
    with pytest.raises(StropError, match="one machine"):
        choose_transport("ipc", "a", ["b"], False)


def test_a_cuda_handle_crosses_as_json(monkeypatch):
    """CUDA is a stand-in here. The arguments are checked against torch's real function."""
    signature, bucket = inspect.signature(transports.rebuild_cuda_tensor), torch.zeros(8).byte()
    made = (torch.Tensor, (8,), (1,), 2, torch.storage.TypedStorage, torch.uint8, 0, b"\0\xff")
    made += (512, 1024, False, b"/torch_12_345_0", 3, b"\x80", True)
    monkeypatch.setattr(transports, "reduce_tensor", lambda _: (None, made))
    monkeypatch.setattr(transports, "gpu_of", lambda _: "uuid")
    handle = Handle(**json.loads(json.dumps(transports.share(bucket)))).model_dump()

    def rebuild(**arguments):
        assert signature.bind(**arguments).args == made
        return bucket

    with pytest.raises(StropError, match="can see the trainer's GPU"):
        transports.open_handle(handle | {"gpu": "other"}, 8)
    monkeypatch.setattr(transports, "rebuild_cuda_tensor", rebuild)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    assert transports.open_handle(handle, 8).data_ptr() != bucket.data_ptr()
    with pytest.raises(StropError, match="does not fit"):
        transports.open_handle(handle, 511)
    with pytest.raises(ValidationError):
        Handle(**handle | {"ref_counter_handle": "/other"})


def test_an_adapter_config_names_nothing_outside(llama):
    config = trainable_model(llama, use_dora=True).weight_update().adapter_config
    checked = checked_config(config | {"revision": "main"}, "own")
    assert checked["base_model_name_or_path"] == "own"
    assert not {"revision", "auto_mapping", "megatron_core"} & checked.keys()
    assert checked["use_dora"]


def test_prompts_are_balanced_and_equal_ones_stay_together():
    sizes = [([1], 4), ([2], 6), ([1], 4), ([3], 1), ([4], 1)]
    prompts = [Prompt(prompt_ids=ids, options=SamplingOptions(n=n)) for ids, n in sizes]
    api = _Api(SimpleNamespace(count=2))
    assert [list(share) for share in api._balanced(prompts).values()] == [[0, 2], [1, 3, 4]]
    assert [list(api._balanced(prompts[:1])) for _ in range(2)] == [[0], [1]]


def test_the_share_of_memory_sizes_the_cache(llama, monkeypatch):
    engine = strop.load(llama, dtype="float32")
    weights = sum(parameter.nbytes for parameter in engine.model.network.parameters())
    memory = SimpleNamespace(total=4 * (weights + 10 * engine.runner.page_bytes), available=2**30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    engine.limit_memory(0.5, sharers=2)
    assert engine.cache_use() == (0, 10)
    with pytest.raises(StropError, match="weights alone"):
        engine.limit_memory(0.01, sharers=1)
