import pytest
import torch
from safetensors.torch import load_file

import strop
from strop.rl.rollouts import Collector
from support import plain_logprobs, samples_of, sums, write_rows

PING = [{"prompt": "Ping", "completion": "Pong"}]


def train(model, folder, **options):
    defaults = {"dataset": PING, "dtype": "float32", "learning_rate": 1e-2, "max_steps": 30}
    return strop.train(model=model, output_dir=folder, **defaults | options)


def test_loss_for_each_dataset_and_for_all(llama, tmp_path):
    files = [write_rows(tmp_path / "a.jsonl", sums(3)), write_rows(tmp_path / "b.jsonl", PING)]
    scores = train(llama, tmp_path / "run", val_dataset=files, max_steps=1).validation[0]
    network = strop.load(llama, dtype="float32", infer_backend="transformers").model.network
    a, b = (torch.cat([plain_logprobs(network, s) for s in samples_of(llama, f)]) for f in files)
    expected = [-logprobs.mean().item() for logprobs in (a, b, torch.cat([a, b]))]
    assert [scores[name] for name in ("loss/a.jsonl", "loss/b.jsonl", "loss")] == pytest.approx(
        expected, abs=1e-4
    )


def test_metrics_on_generated_answers(llama, tmp_path):
    run = train(
        llama, tmp_path, val_dataset=PING, eval_metrics="exact_match", max_completion_length=6
    )
    first, *_, last = run.validation
    assert (first["metric/exact_match"], first["token_accuracy"]) == (0, 0)
    assert (last["metric/exact_match"], last["token_accuracy"]) == (1, 1)
    assert run.read_log("validation_completions.jsonl")[-1]["completion"] == "Pong"
    assert (run.path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_rewards_and_metrics_score_the_same_answers(llama, tmp_path, monkeypatch):
    def length(completions, log_metric):
        log_metric("reward_scale", 1)
        return [len(text) for text in completions]

    sizes, generate = [], Collector.start

    def counting(collect, examples, options):
        sizes.append(options.n)
        return generate(collect, examples, options)

    monkeypatch.setattr(Collector, "start", counting)
    settings = {"stage": "grpo", "num_generations": 2, "max_completion_length": 4, "max_steps": 1}
    run = train(
        llama, tmp_path, val_dataset=sums(2), reward_funcs=length, eval_metrics=length, **settings
    )
    assert sizes == [1, 2, 1]
    assert all(scores["metric/length"] == scores["reward/length"] for scores in run.validation)
    assert [name for name in run.validation[0] if "scale" in name] == ["logged/reward_scale"]


def test_early_stopping_ends_with_the_best_model(llama, tmp_path):
    other = [{"prompt": "Ping", "completion": "Pang"}]  # it gains at first, and then loses
    settings = {"val_dataset": other, "eval_steps": 2, "early_stopping_patience": 2}
    settings |= {"load_best_model_at_end": True, "save_steps": 1, "save_total_limit": 1}
    run = train(llama, tmp_path, max_steps=200, **settings)
    best = min(run.validation, key=lambda scores: scores["loss"])["step"]
    assert (run.status["best_step"], run.status["step"]) == (best, best + 4)
    assert {path.name for path in (run.path / "checkpoints").iterdir()} == {
        f"step-{best}",
        f"step-{best + 4}",
    }
    folders = run.path / "final", run.path / f"checkpoints/step-{best}"
    torch.testing.assert_close(
        *(load_file(f / "adapter_model.safetensors") for f in folders), atol=0, rtol=0
    )


def test_a_wrong_metric_is_named_before_the_first_step(llama, tmp_path):
    with pytest.raises(strop.StropError, match="Did you mean 'token_accuracy'"):
        train(llama, tmp_path, val_dataset=PING, metric_for_best_model="token_acc")
    assert not (tmp_path / "metrics.jsonl").exists()
