"""A run that compiles its kernels equals one that finds them in the cache."""

import os
import subprocess
import sys

import pytest

from support import sums

PROGRAM = """
import hashlib, sys, strop
for dtype in "float32", "bfloat16":
    run = strop.train(
        stage="grpo", model={model!r}, dataset={rows!r}, output_dir=f"{{sys.argv[1]}}/{{dtype}}",
        reward_funcs=lambda completions, **_: [sum(map(ord, text)) % 3 for text in completions],
        dtype=dtype, max_steps=3, batch_size=4, max_completion_length=40, top_p=0.9, beta=0.1,
    )
    print(hashlib.sha256((run.path / "final/adapter_model.safetensors").read_bytes()).hexdigest())
"""


@pytest.mark.slow
def test_fresh_and_cached_kernels_round_alike(llama, tmp_path):
    command = [sys.executable, "-c", PROGRAM.format(model=llama, rows=sums(8))]
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    fresh, cached = (
        subprocess.check_output([*command, tmp_path / name], env=variables).split()
        for name in ("fresh", "cached")
    )
    assert fresh == cached
    assert len(set(fresh)) == 2
