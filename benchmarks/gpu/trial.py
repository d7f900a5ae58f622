"""One tool on one kind of work. It patches that tool, so it needs a process of its own."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from itertools import cycle
from typing import Any, NamedTuple

import strop  # isort: skip  (before torch, as in the command)
import torch
from shapes import EOS, conversations

LORA_RANK, GROUP, LEARNING_RATE = 16, 8, 1e-5
WARM_UP_STEPS = 2  # decoding has no adapter to add before the first update


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int
    setbacks: list[str]  # what Strop said of slower kernels, or of running out of memory


@dataclass
class Trial:
    tool: str
    work: str
    model: str
    device: str
    prompt_length: int
    lengths: list[int]  # of one step's answers
    timed_steps: int = 3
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

    def lengths_at(self, step: int) -> list[int]:
        """For TRL, which takes long to sample, and warms up as well on short answers."""
        return self.lengths if step >= WARM_UP_STEPS else [n // 32 + 2 for n in self.lengths]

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
    tokens = sum(trial.prompt_length + n for i in range(trial.steps) for n in trial.lengths_at(i))
    assert trial.work == "sft" or trainer.state.num_input_tokens_seen == tokens
    return [end - start for start, end in zip(starts, ends, strict=True)]


def _set_lengths(trainer: Any, trial: Trial) -> None:
    """Random weights would never stop by themselves."""
    from transformers.generation import ContinuousBatchingManager

    base = trainer.model.get_base_model()
    generate, add_request = base.generate, ContinuousBatchingManager.add_request

    def generate_in_time(*arguments: Any, **named: Any) -> Any:
        lengths = torch.tensor(trial.lengths_at(trainer.state.global_step), device=base.device)

        def stop(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            is_due = lengths <= token_ids.shape[1] + 1 - trial.prompt_length
            scores[:, EOS] = torch.where(is_due, 1e4, -torch.inf)
            return scores

        return generate(*arguments, **named, logits_processor=[stop])

    def add_with_set_length(manager: Any, **named: Any) -> Any:
        length = trial.lengths_at(trainer.state.global_step)[next(places)]
        return add_request(manager, **named | {"max_new_tokens": length, "eos_token_id": -1})

    places = cycle(range(len(trial.lengths)))
    base.generate, ContinuousBatchingManager.add_request = generate_in_time, add_with_set_length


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


def measure(trial: Trial) -> Figures:
    on_gpu = trial.device == "cuda"
    if on_gpu and trial.cap_bytes:
        torch.cuda.set_per_process_memory_fraction(trial.cap_bytes / torch.cuda.mem_get_info()[1])
    run: Callable[[Trial, str], list[float]] = train_with_trl
    if trial.tool == "strop":
        run = decode_with_strop if trial.work == "decode" else train_with_strop
    said = StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(said), redirect_stderr(said):
        seconds = run(trial, f"{folder}/run")[WARM_UP_STEPS:]
    peak = torch.cuda.max_memory_allocated() if on_gpu else 0
    setbacks = re.findall(r".*(?:slower|out of memory).*", said.getvalue())
    return Figures(statistics.median(seconds), peak, setbacks if trial.tool == "strop" else [])
