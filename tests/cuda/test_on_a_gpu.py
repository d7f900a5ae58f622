"""What the interpreter can't show: bfloat16, real graphs, and whole runs."""

import numpy as np
import pytest
import torch

import strop
from devices import DEVICE, INTERPRETS
from model import checks
from strop.kernels.cuda.graphs import Graphs
from support import sums, trainable_model

pytestmark = pytest.mark.skipif(INTERPRETS, reason="it needs a GPU")
PAIRS = [{"prompt": row["question"], "chosen": row["answer"], "rejected": "no"} for row in sums(4)]


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_gradients_in_bfloat16_follow_float32(tiny, family, tuner):
    models = (
        trainable_model(tiny(family), dtype=d, tuner_type=tuner) for d in ("float32", "bfloat16")
    )
    exact, rounded = (
        torch.cat([g.flatten() for g in checks.gradients(m).values()]) for m in models
    )
    assert (exact - rounded).norm() < 0.1 * exact.norm()


def by_length(completions, **_):
    return [len(str(completion)) for completion in completions]


@pytest.mark.parametrize("stage", ["sft", "rm", "dpo", "kto", "grpo", "ppo"])
def test_each_stage_runs_with_the_defaults(llama, tmp_path, capsys, stage):
    options = {"dataset": PAIRS if stage in ("rm", "dpo", "kto") else sums(4)}
    if stage in ("grpo", "ppo"):
        options |= {"reward_funcs": by_length, "max_completion_length": 12}
    options |= {"stage": stage, "model": llama, "max_steps": 3, "device": DEVICE.type}
    assert strop.train(**options, dry_run=True).peak_bytes > 0
    metrics = strop.train(**options, output_dir=tmp_path / "run").metrics
    assert np.isfinite([step["grad_norm"] for step in metrics]).all()
    assert max(step.get("logprob_gap", 0) for step in metrics) < 0.1
    assert "slower" not in capsys.readouterr().err


def test_the_device_works_on_after_a_failed_capture(capsys):
    x, stream = torch.ones(3, device=DEVICE), torch.cuda.current_stream()
    _, again = Graphs(DEVICE).record(lambda: x * x.sum().item(), 3)
    assert "without CUDA graphs" in capsys.readouterr().err
    assert torch.cuda.current_stream() == stream
    assert again(3).tolist() == [3, 3, 3]
    assert torch.rand(3, device=DEVICE).isfinite().all()
