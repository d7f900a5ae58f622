"""One tool on one kind of work, in a process of its own. It prints its figures as JSON."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import strop  # isort: skip  (before torch, as in the command)
import torch
from shapes import EOS, conversations

LORA_RANK, GROUP, LEARNING_RATE = 16, 8, 1e-5
WARM_UP_STEPS = 2  # decoding has no adapter to add before the first update


@dataclass
class Trial:
    tool: str
    work: str
    model: str
    device: str
    prompt_length: int
    lengths: list[int]  # of one step's answers
    timed_steps: int = 2
    cap_bytes: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the tool's own

    @property
    def steps(self) -> int:
        return WARM_UP_STEPS + self.timed_steps

    @property
    def tokens(self) -> int:
        return sum(self.lengths) + self.prompt_length * len(self.lengths)

    def rows(self) -> list[dict[str, Any]]:
        lengths = self.lengths[:: GROUP if self.work == "grpo" else 1] * self.steps
        turns = conversations(self.prompt_length, lengths)
        if self.work == "grpo":
            return [{"prompt": [prompt]} for prompt, _ in turns]
        return [{"prompt": [prompt], "completion": [answer]} for prompt, answer in turns]

    def now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def reward(completions: list[object], **_: object) -> list[float]:
    """Never its group's mean, so no sample can be skipped."""
    return [float(index % GROUP) for index in range(len(completions))]


def train_with_strop(trial: Trial, folder: str) -> list[float]:
    from strop.engine import BuiltinEngine

    start, lengths = BuiltinEngine._start, cycle(trial.lengths)

    def start_with_set_lengths(engine: BuiltinEngine, groups: list[list[Any]]) -> None:
        for sequence in (sequence for group in groups for sequence in group):
            sequence.max_length, sequence.stop_ids = sequence.prompt_length + next(lengths), []
        start(engine, groups)

    BuiltinEngine._start = start_with_set_lengths
    own = {"batch_size": len(trial.lengths)}
    if trial.work == "grpo":
        own = {"batch_size": len(trial.lengths) // GROUP, "num_generations": GROUP}
        own |= {"reward_funcs": reward, "max_completion_length": max(trial.lengths)}
    run = strop.train(
        stage=trial.work,
        model=trial.model,
        dataset=trial.rows(),
        output_dir=folder,
        device=trial.device,
        max_steps=trial.steps,
        max_length=8192,
        learning_rate=LEARNING_RATE,
        shuffle=False,
        **own | trial.settings,
    )
    assert {step["tokens"] for step in run.metrics} == {trial.tokens}, run.metrics
    return [step["seconds"] for step in run.metrics]


def train_with_trl(trial: Trial, folder: str) -> list[float]:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    starts, ends, settings = [], [], dict(trial.settings)

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            starts.append(trial.now())

        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(trial.now())

    micro_batch = min(settings.pop("rows"), len(trial.lengths))
    settings |= {
        "use_cpu": trial.device == "cpu",
        "bf16": True,
        "model_init_kwargs": {"dtype": "bfloat16"},
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": len(trial.lengths) // micro_batch,
        "learning_rate": LEARNING_RATE,
        "max_steps": trial.steps,
        "save_strategy": "no",
        "report_to": "none",
    }
    parts = {
        "train_dataset": Dataset.from_list(trial.rows()),
        "peft_config": LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        "callbacks": [Timer()],
    }
    if trial.work == "sft":
        config = trl.SFTConfig(folder, max_length=None, **settings)
        trainer = trl.SFTTrainer(trial.model, config, **parts)
    else:
        sampling = {"num_generations": GROUP, "max_completion_length": max(trial.lengths)}
        config = trl.GRPOConfig(folder, beta=0.0, **sampling, **settings)
        trainer = trl.GRPOTrainer(trial.model, reward, config, **parts)
        _set_lengths(trainer, trial)
    trainer.train()
    assert trial.work == "sft" or trainer.state.num_input_tokens_seen == trial.tokens * trial.steps
    return [end - start for start, end in zip(starts, ends, strict=True)]


def _set_lengths(trainer: Any, trial: Trial) -> None:
    """Random weights would never stop by themselves."""
    base = trainer.model.get_base_model()
    generate, ends = (
        base.generate,
        trial.prompt_length + torch.tensor(trial.lengths).to(base.device),
    )

    def stop_in_time(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, EOS] = torch.where(token_ids.shape[1] + 1 >= ends, 1e4, -torch.inf)
        return scores

    base.generate = lambda *a, **named: generate(*a, **named, logits_processor=[stop_in_time])


def decode_with_strop(trial: Trial, _: str) -> list[float]:
    """Each step's time, once all prompts are read and the graph is captured."""
    from strop.engine import Request
    from strop.options import SamplingOptions

    engine = strop.load(trial.model, device=trial.device)
    options = SamplingOptions(max_new_tokens=max(trial.lengths), ignore_eos=True)
    turns = conversations(trial.prompt_length, trial.lengths)
    with engine.session() as session:
        groups = session.submit(
            [Request(engine.renderer.prompt_ids(t[:1]), options) for t in turns]
        )
        while len(groups[-1][0].logprobs) < options.max_new_tokens // 4:
            session.step()
        count, start = options.max_new_tokens // 2, trial.now()
        for _step in range(count):
            session.step()
        return [(trial.now() - start) / count] * trial.steps


def main(trial: Trial) -> None:
    on_gpu = trial.device == "cuda"
    if on_gpu and trial.cap_bytes:
        torch.cuda.set_per_process_memory_fraction(trial.cap_bytes / torch.cuda.mem_get_info()[1])
    run: Callable[[Trial, str], list[float]] = train_with_trl
    if trial.tool == "strop":
        run = decode_with_strop if trial.work == "decode" else train_with_strop
    with tempfile.TemporaryDirectory() as folder:
        seconds = list(islice(run(trial, f"{folder}/run"), WARM_UP_STEPS, None))
    peak = torch.cuda.max_memory_allocated() if on_gpu else 0
    print("\n" + json.dumps({"seconds": sum(seconds) / len(seconds), "peak_bytes": peak}))


if __name__ == "__main__":
    main(Trial(**json.loads(sys.argv[1])))
