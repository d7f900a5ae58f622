"""Compiles every kernel for a GPU that need not be there, just as the ops would launch it.

Run it with a compute capability, such as 90. It prints a JSON line for each build.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from strop.kernels.cuda import cuda_kernels
from strop.kernels.layouts import Attention
from strop.kernels.trials import Sizes, Trials

CPU, ATTENTION = torch.device("cpu"), ["tree_attention", "paged_attention"]
ALL_OPS = [op for op in vars(cuda_kernels(CPU)) if hasattr(Trials, op)]
CASES = {
    "Llama-3-8B": (Sizes(4096, 32, 8, 128, 128256, Attention(0.1)), torch.bfloat16, ALL_OPS),
    "Qwen2.5-0.5B": (Sizes(896, 14, 2, 64, 151936, Attention(0.1)), torch.bfloat16, ALL_OPS),
    "Gemma-2": (Sizes(2304, 8, 4, 256, 8, Attention(0.1, 4096, 50.0)), torch.bfloat16, ATTENTION),
    "tiny": (Sizes(64, 4, 2, 24, 260, Attention(0.1, 9)), torch.float32, ALL_OPS),
}


def describe(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", binary.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": spilled,
        "uses_tensor_cores": "mma" in ptx,
        "prefetches": bool(re.search(r"cp\.async\.cg", ptx)),
    }


def main(capability):
    target, built = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )

    def compile_only(function, grid, *arguments, **named):
        built.setdefault(function.run(*arguments, grid=grid, warmup=True, **named), case)

    triton.JITFunction.__getitem__ = lambda function, grid: partial(compile_only, function, grid)
    for case, (sizes, dtype, ops) in CASES.items():  # noqa: B007
        for op in ops:
            Trials(cuda_kernels(CPU), sizes, CPU, dtype, dtype).run(op)
    for kernel, name in built.items():
        print(json.dumps({"case": name} | describe(kernel)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
