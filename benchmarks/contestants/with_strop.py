import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import strop
from job import Job
from strop.training import Estimate
from workloads import LEARNING_RATE, LORA_ALPHA, LORA_RANK, PREFIX_TOKENS, reward_by_position


def generate(job: Job) -> tuple[int, float]:
    int8 = job.contestant == "strop-int8"
    engine = strop.load(job.model, dtype=job.dtype, device="cpu", int8_weights=int8)
    engine.generate(["Hello"], max_new_tokens=1)
    job.note_first_result()
    engine.generate(["Warm up."], n=job.workload.samples, max_new_tokens=8)
    engine.update_weights()  # empties the prefix cache
    start = time.perf_counter()
    groups = engine.generate(
        job.prompts,
        n=job.workload.samples,
        max_new_tokens=job.workload.max_new_tokens,
        ignore_eos=job.workload.ignores_eos,
        seed=0,
    )
    seconds = time.perf_counter() - start
    return sum(len(sample.token_ids) for group in groups for sample in group), seconds


def compile(job: Job) -> tuple[int, float]:
    for dtype in "float32", job.dtype:
        grpo(replace(job, dtype=dtype))
        generate(replace(job, dtype=dtype))
    return generate(replace(job, contestant="strop-int8"))


def export(job: Job) -> tuple[int, float]:
    strop.export(model=job.model, output_dir=f"{job.scratch}/merged")
    return 1, time.time() - job.started


def prepare(job: Job) -> tuple[int, float]:
    from strop.data.preparation import Preparation
    from strop.data.renderer import Renderer
    from strop.options import DataOptions
    from strop.runs.source import locate

    options = DataOptions(model=job.model, dataset=job.chat_file())
    renderer = Renderer(locate(options), options)
    start = time.perf_counter()
    data = Preparation(options).run(renderer).train
    return int(data.facts["tokens"].sum()), time.perf_counter() - start


def sft(job: Job) -> tuple[int, float]:
    return job.timed_sft_tokens(), _train(job, stage="sft", dataset=job.prompt_completion_rows)[1]


def dpo(job: Job) -> tuple[int, float]:
    return job.timed_pair_tokens(), _train(job, stage="dpo", dataset=job.pair_rows)[1]


def rm(job: Job) -> tuple[int, float]:
    return job.timed_pair_tokens(), _train(job, stage="rm", dataset=job.pair_rows)[1]


def kto(job: Job) -> tuple[int, float]:
    return job.timed_sft_tokens(), _train(job, stage="kto", dataset=job.labelled_rows)[1]


def ppo(job: Job) -> tuple[int, float]:
    return grpo(job, stage="ppo")


def grpo(job: Job, stage: str = "grpo") -> tuple[int, float]:
    return _train(
        job,
        stage=stage,
        num_iterations=1,
        dataset=[{"prompt": prompt} for prompt in job.prompts],
        reward_funcs=reward_by_position,
        num_generations=job.workload.samples,
        max_completion_length=job.workload.max_new_tokens,
    )


def _train(job: Job, **options: Any) -> tuple[int, float]:
    from strop.training.display import Display

    Display.show_step = lambda *_: job.note_first_result()
    tuning = {
        "lora": {"lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA},
        "prefix": {"num_virtual_tokens": PREFIX_TOKENS},
    }
    run = strop.train(
        model=job.model,
        dtype=job.dtype,
        device="cpu",
        output_dir=f"{job.scratch}/run",
        batch_size=job.workload.rows,
        max_steps=job.workload.steps,
        shuffle=False,
        overwrite_output_dir=True,
        max_length=None if job.workload.answers_joined == 1 else 8192,
        tuner_type=job.workload.tuner,
        **tuning.get(job.workload.tuner, {}),
        learning_rate=LEARNING_RATE,
        dry_run=job.dry_run,
        **options,
    )
    if isinstance(run, Estimate):
        Path(job.scratch, "estimate.json").write_text(json.dumps(asdict(run)))
        return run.tokens, run.seconds
    timed = run.metrics[job.workload.warmup_steps :]
    return sum(step["tokens"] for step in timed), sum(step["seconds"] for step in timed)
