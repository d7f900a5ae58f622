import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from strop.kernels import cuda

SMALLEST_SHARED_MEMORY = 99 * 1024  # that a block may have, on sm_86 and sm_89
WITH_PRODUCTS = {"_multiply", "_forward", "_backward_queries", "_backward_keys", "_attend"}


def launched_kernels():
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    return set(re.findall(r"launch\(\s*(_\w+)", source))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compiling.py"), str(capability)]
    output = subprocess.check_output(command, env=environment, text=True)
    builds = [json.loads(line) for line in output.splitlines()]
    assert {build["kernel"] for build in builds} == launched_kernels() > WITH_PRODUCTS
    for build in builds:
        assert build["target"] == f"sm_{capability}"
        assert build["shared_bytes"] <= SMALLEST_SHARED_MEMORY, build
        if build["case"] in ("Llama-3-8B", "Qwen2.5-0.5B") and build["kernel"] in WITH_PRODUCTS:
            assert build["uses_tensor_cores"] and build["prefetches"], build
