"""A loss that really stops being finite."""

from safetensors.torch import load_file

from faults import jobs
from faults.victims import refusal
from strop.training.optimizer import Optimizer


def test_diverged_weights_do_not_replace_the_last_good_checkpoint(
    llama, rows, tmp_path, monkeypatch
):
    update, rates = Optimizer.step, iter([1e-3, 1e-3, 1e30])
    monkeypatch.setattr(
        Optimizer, "step", lambda self, rate, loss: update(self, next(rates, rate), loss)
    )
    said = refusal(*jobs.train(llama, rows, tmp_path), "--max_steps", 9)
    assert "not finite for 3 steps" in said and "Start a new run with a lower" in said
    assert f"before that is {tmp_path}/checkpoints/step-2" in said and "--resume" not in said
    weights = load_file(tmp_path / "checkpoints/step-2/model.safetensors")
    assert max(weight.abs().max() for weight in weights.values()) < 10
