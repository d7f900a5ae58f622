import subprocess
import sys
from pathlib import Path

import pytest

from devices import INTERPRETS


@pytest.mark.skipif(not INTERPRETS, reason="on a GPU, the benchmark itself follows")
def test_the_gpu_benchmark_runs_on_a_cpu():
    """Its trials check that both tools sample the set lengths."""
    script = Path(__file__).parents[2] / "benchmarks/gpu/run.py"
    flags = "--device cpu --limits 1e9 1e9 --shapes tiny --shrink 32 --only grpo decode"
    output = subprocess.check_output([sys.executable, script, *flags.split()], text=True)
    assert "failed" not in output
    assert "TRL's fastest setting" in output
    assert "Share of the memory bandwidth" in output
