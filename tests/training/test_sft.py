import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

import strop
from strop.objectives.sft import SftObjective
from support import END, SMOLLM, chat, plain_logprobs, samples_of, sums, write_rows

ROWS = [*sums(9), {"messages": chat("Hi", "Hello there, how are you today?", "Fine", "Good.")}]


def train(model, folder, **options):
    defaults = {"dataset": ROWS, "dtype": "float32", "batch_size": 5, "learning_rate": 1e-3}
    return strop.train(model=model, output_dir=folder, **defaults | options)


def final_weights(run):
    return load_file(next((run.path / "final").glob("*.safetensors")))


def test_the_loss_equals_a_worked_example(llama, tmp_path):
    run = train(llama, tmp_path, dataset=[{"messages": chat("Hi", "Yes")}], max_steps=1)
    text = "<s><|start|>user\nHi<|end|>\n<|start|>assistant\nYes<|end|>"
    ids = AutoTokenizer.from_pretrained(llama).encode(text, add_special_tokens=False)
    labels = [-100] * (len(ids) - 4) + ids[-4:]  # Y, e, s and <|end|>
    plain = AutoModelForCausalLM.from_pretrained(llama)
    expected = plain(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    assert run.metrics[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_full_tuning_equals_a_plain_torch_loop(llama, tmp_path):
    settings = {"weight_decay": 0.1, "max_grad_norm": 0.5, "warmup_steps": 2, "adam_epsilon": 1e-6}
    run = train(
        llama, tmp_path, tuner_type="full", batch_size=4, shuffle=False, num_train_epochs=2,
        lr_scheduler_type="cosine", **settings,
    )  # fmt: skip
    samples = samples_of(llama, ROWS)
    plain = AutoModelForCausalLM.from_pretrained(llama)
    groups = [
        {"params": [p for p in plain.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in plain.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-6)
    scheduler = get_scheduler("cosine", optimizer, 2, 6)
    for metrics, start in zip(run.metrics, [0, 4, 8] * 2, strict=True):
        batch = samples[start : start + 4]
        loss = -torch.cat([plain_logprobs(plain, sample) for sample in batch]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        assert metrics["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0])
        assert metrics["tokens"] == sum(len(sample.token_ids) for sample in batch)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    tuned = AutoModelForCausalLM.from_pretrained(run.path / "final")
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_same_batch_split_three_ways_gives_the_same_update(llama, tmp_path, tuner):
    settings = {"tuner_type": tuner, "system": "A long, shared prompt.", "adam_epsilon": 1e-5}
    splits = [
        {"micro_batch_tokens": 10_000},
        {"micro_batch_tokens": 70},
        {"micro_batch_tokens": 1, "gradient_checkpointing": True},
    ]
    whole, *others = (
        train(llama, tmp_path / str(i), **settings, **s) for i, s in enumerate(splits)
    )
    for run in others:
        torch.testing.assert_close(final_weights(run), final_weights(whole), rtol=0, atol=1e-5)
        for name in "loss", "grad_norm":
            assert [m[name] for m in run.metrics] == pytest.approx(
                [m[name] for m in whole.metrics], rel=1e-5
            )


def test_bfloat16_tracks_float32_at_a_tiny_learning_rate(llama, tmp_path):
    start, moves = load_file(f"{llama}/model.safetensors"), []
    for dtype in "float32", "bfloat16":
        run = train(
            llama, tmp_path / dtype, tuner_type="full", dtype=dtype, learning_rate=1e-6, max_steps=8
        )
        end = final_weights(run)
        moves.append(torch.cat([(end[name] - start[name]).flatten() for name in start]))
    assert moves[0].abs().mean() > 1e-6
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[0].norm()


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "bloom"])
def test_final_loads_in_plain_peft_or_transformers(tiny, tmp_path, family, tuner):
    run = train(tiny(family), tmp_path, tuner_type=tuner, val_dataset=ROWS)
    assert_final_gives_strops_logprobs(
        run, AutoPeftModelForCausalLM if tuner == "lora" else AutoModelForCausalLM
    )


def assert_final_gives_strops_logprobs(run, loader):
    plain = loader.from_pretrained(run.path / "final", dtype=torch.float32)
    model = strop.load(run.path, dtype="float32").model
    samples = samples_of(run.path, ROWS)
    expected = [plain_logprobs(plain, sample).detach().numpy() for sample in samples]
    np.testing.assert_allclose(
        np.concatenate(model.logprobs(samples, 100)), np.concatenate(expected), atol=1e-4
    )
    # The last validation ran on the weights in memory, so nothing was lost in saving.
    before, *_, after = (score["loss"] for score in run.validation)
    assert -np.concatenate(expected).mean() == pytest.approx(after, abs=1e-4)
    assert after < before
    assert AutoTokenizer.from_pretrained(run.path / "final").chat_template


def test_smollm(tmp_path):
    run = train(SMOLLM, tmp_path, val_dataset=ROWS, eval_steps=2)
    assert_final_gives_strops_logprobs(run, AutoPeftModelForCausalLM)


def test_a_tuned_model_answers_and_stops_under_its_training_prompt(llama, tmp_path):
    rows = [{"question": "Ping", "answer": "Pong é"}]
    run = train(
        llama,
        tmp_path,
        dataset=rows,
        tuner_type="full",
        system="Be brief.",
        max_steps=30,
        learning_rate=5e-3,
        dtype="auto",
    )
    engine = strop.load(run.path)
    assert engine.renderer.template.system == "Be brief."
    answer = engine.generate([chat("Ping")], temperature=0)[0][0]
    assert (answer.text, answer.token_ids[-1]) == ("Pong é", END)
    assert (
        END
        in AutoModelForCausalLM.from_pretrained(run.path / "final").generation_config.eos_token_id
    )


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_training_goes_on_from_an_earlier_run(llama, tmp_path, tuner):
    first = train(llama, tmp_path / "first", val_dataset=ROWS, lora_rank=4)
    second = train(first.path, tmp_path / "second", val_dataset=ROWS, tuner_type=tuner)
    assert second.validation[0]["loss"] == pytest.approx(first.validation[-1]["loss"], abs=1e-4)
    assert_final_gives_strops_logprobs(
        second, AutoPeftModelForCausalLM if tuner == "lora" else AutoModelForCausalLM
    )
    with pytest.raises(strop.StropError, match="has lora_rank 4"):
        train(first.path, tmp_path / "third", lora_rank=8)


def test_the_run_folder_repeats_the_run_from_anywhere(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "held out.jsonl", sums(3))
    run = train(llama, "first", val_dataset="held out.jsonl", max_steps=5, eval_steps=2)
    assert (run.status["state"], run.status["step"]) == ("finished", 5)
    assert [score["step"] for score in run.validation] == [0, 2, 4, 5]
    assert list(run.metrics[0]) == [
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "tokens",
        "seconds",
    ]
    assert run.config["micro_batch_tokens"] > 0
    assert run.config["gradient_checkpointing"] is False

    command = [
        sys.executable,
        "-m",
        "strop",
        "train",
        run.path / "config.yaml",
        "--output-dir",
        tmp_path / "again",
    ]
    shown = subprocess.run(command, cwd=run.path, check=True, capture_output=True, text=True).stderr
    assert all(part in shown for part in ("step 5/5", "loss", "tokens/s", "left", "before"))
    again = load_file(tmp_path / "again/final/adapter_model.safetensors")
    torch.testing.assert_close(again, final_weights(run), rtol=0, atol=0)


def test_each_epoch_visits_each_row_once(llama, tmp_path):
    rows = [{"question": "q" * 2**i, "answer": "a"} for i in range(7)]
    run = train(llama, tmp_path, dataset=rows, batch_size=1, num_train_epochs=2)
    first, second = ([m["tokens"] for m in part] for part in (run.metrics[:7], run.metrics[7:]))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(set(first))


def test_checkpointing_turns_on_when_memory_is_short(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("strop.training.sizing.free_memory", lambda device: 5_000_000)
    assert train(llama, tmp_path).config["gradient_checkpointing"] is True


def test_a_run_never_overwrites_anything(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run = train(llama, tmp_path)
    before = run.metrics
    with pytest.raises(strop.StropError, match="already holds"):
        train(llama, tmp_path)
    assert (run.metrics, (tmp_path / "notes.txt").read_text()) == (before, "mine")


def test_a_run_that_failed_before_training_leaves_its_folder_free(llama, tmp_path):
    with pytest.raises(strop.StropError, match="not available"):
        train(llama, tmp_path, device="cuda:99")
    assert "cuda:99" in json.loads((tmp_path / "status.json").read_text())["error"]
    assert train(llama, tmp_path).status["state"] == "finished"


def test_a_non_finite_step_is_never_applied(llama, tmp_path, monkeypatch):
    objective, factors = SftObjective.__call__, iter([1, math.nan, 1])

    def spoiled(self, *arguments):
        return objective(self, *arguments)[0] * next(factors, math.inf), {}

    monkeypatch.setattr(SftObjective, "__call__", spoiled)
    run = train(llama, tmp_path / "once", max_steps=3)
    assert [(m["loss"] is None, "skipped" in m) for m in run.metrics] == [
        (False, False),
        (True, True),
        (False, False),
    ]
    assert all(tensor.isfinite().all() for tensor in final_weights(run).values())
    with pytest.raises(strop.StropError, match="not finite for 3 steps"):
        train(llama, tmp_path / "always", max_steps=9)


def test_a_finite_loss_with_a_nan_gradient_is_not_applied(llama, tmp_path, monkeypatch):
    objective, exponents = SftObjective.__call__, iter([1000])

    def overflowing(self, *arguments):
        loss = objective(self, *arguments)[0]
        masked = (loss * next(exponents, 0)).exp()
        return torch.where(torch.tensor(False), masked, loss), {}

    monkeypatch.setattr(SftObjective, "__call__", overflowing)
    run = train(llama, tmp_path, max_steps=2)
    assert run.metrics[0]["loss"] > 0 and run.metrics[0]["grad_norm"] is None
    assert ["skipped" in metrics for metrics in run.metrics] == [True, False]
    assert all(tensor.isfinite().all() for tensor in final_weights(run).values())


def test_a_reused_config_follows_new_data_and_epochs(llama, tmp_path):
    first = train(llama, tmp_path / "first")
    second = strop.train(
        first.path / "config.yaml", output_dir=tmp_path / "second", num_train_epochs=3
    )
    assert len(second.metrics) == 3 * len(first.metrics)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_from_elsewhere_keeps_its_own_head(tiny, tmp_path):
    def tuned_further(name, dtype, **settings):
        base = AutoModelForCausalLM.from_pretrained(tiny("qwen3"))
        base.lm_head.weight.data += 1
        get_peft_model(base, LoraConfig(**settings)).save_pretrained(tmp_path / name)
        run = train(tmp_path / name, tmp_path / f"{name}-run", dtype=dtype, learning_rate=1e-6)
        return base.lm_head.weight.detach(), final_weights(run)

    start, saved = tuned_further("adapted", "float32", target_modules=["lm_head"])
    assert torch.equal(saved["base_model.model.lm_head.base_layer.weight"], start)
    start, saved = tuned_further(
        "whole", "bfloat16", target_modules=["q_proj"], modules_to_save=["lm_head"]
    )
    moved = saved["base_model.model.lm_head.weight"] - start.bfloat16().float()
    assert 1e-7 < moved.abs().mean() < 1e-5
