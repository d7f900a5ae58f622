"""The real vLLM for slow tests: its CPU build, in the environment that the benchmarks use."""

from contextlib import contextmanager

import pytest

import environments
from support import write_tiny_model

VLLM = {
    "infer_backend": "vllm",
    "vllm_enforce_eager": True,
    "vllm_engine_kwargs": {"kv_cache_memory_bytes": 2**26},
}


@contextmanager
def real_vllm():
    """Installs it if it is not there, and fails if it can't be."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_ENGINE_PYTHON", str(environments.python_for("vllm")))
        patch.setenv("TORCHDYNAMO_DISABLE", "1")  # its sampler would need a C++ compiler
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


def write_wide_model(folder, family="llama", **settings):
    """vLLM's CPU attention takes no heads below a size of 32."""
    return write_tiny_model(folder, family, hidden_size=128, **settings)
