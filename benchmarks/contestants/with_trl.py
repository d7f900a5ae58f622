import os
import time
from dataclasses import replace
from typing import Any

import trl
from datasets import Dataset, load_dataset
from peft import LoraConfig, PrefixTuningConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from contestants.step_timer import StepTimer
from job import Job
from workloads import (
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    PEER_MICRO_BATCH,
    PREFIX_TOKENS,
    reward_by_position,
)

LORA = LoraConfig(
    r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
)
PREFIX = PrefixTuningConfig(num_virtual_tokens=PREFIX_TOKENS, task_type="CAUSAL_LM")
PAIRS_PER_PASS = max(1, PEER_MICRO_BATCH // 2)


def common_settings(
    job: Job, samples_per_step: int, micro_batch: int = PEER_MICRO_BATCH
) -> dict[str, object]:
    return {
        "output_dir": job.scratch,
        "use_cpu": True,
        "bf16": job.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": job.dtype},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": samples_per_step // micro_batch,
        "learning_rate": LEARNING_RATE,
        "max_steps": job.workload.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def prepare(job: Job) -> tuple[int, float]:
    """Its fastest way: on all cores, and without masking the prompts."""
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
    tokenizer, path = AutoTokenizer.from_pretrained(job.model), job.chat_file()
    cores = len(os.sched_getaffinity(0))
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": None}
    config = trl.SFTConfig(job.scratch, dataset_num_proc=cores, **settings)
    start = time.perf_counter()
    rows = load_dataset("json", data_files=path, split="train", cache_dir=job.scratch)
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    seconds = time.perf_counter() - start
    chunks = trainer.train_dataset.data["input_ids"].chunks
    return sum(len(chunk.flatten()) for chunk in chunks), seconds


def sft(job: Job) -> tuple[int, float]:
    settings = common_settings(job, job.workload.rows, min(PEER_MICRO_BATCH, job.workload.rows))
    if job.workload.tuner == "full":  # in bf16 alone, small updates would round away
        settings["model_init_kwargs"] = {"dtype": "float32"}
    config = trl.SFTConfig(**settings, train_sampling_strategy="sequential", max_length=None)
    tuning = {"lora": LORA, "prefix": PREFIX, "full": None}[job.workload.tuner]
    return job.timed_sft_tokens(), _seconds(
        job, trl.SFTTrainer, config, job.prompt_completion_rows, tuning
    )


def dpo(job: Job) -> tuple[int, float]:
    settings = common_settings(job, job.workload.rows, PAIRS_PER_PASS)
    config = trl.DPOConfig(**settings, train_sampling_strategy="sequential")
    return job.timed_pair_tokens(), _seconds(job, trl.DPOTrainer, config, job.pair_rows)


def rm(job: Job) -> tuple[int, float]:
    settings = common_settings(job, job.workload.rows, PAIRS_PER_PASS)
    config = trl.RewardConfig(**settings, train_sampling_strategy="sequential")
    lora = replace(LORA, task_type="SEQ_CLS")
    return job.timed_pair_tokens(), _seconds(job, trl.RewardTrainer, config, job.pair_rows, lora)


def kto(job: Job) -> tuple[int, float]:
    # Its baseline swaps answers within a micro-batch, so that needs two rows.
    settings = common_settings(job, job.workload.rows, max(2, PEER_MICRO_BATCH))
    config = trl.KTOConfig(**settings, train_sampling_strategy="sequential")
    # It always shuffles. Undo that beforehand, so that the timed steps get the counted rows.
    rows = job.labelled_rows
    order = Dataset.from_dict({"place": range(len(rows))}).shuffle(seed=config.seed)["place"]
    placed = [row for _, row in sorted(zip(order, rows, strict=True))]
    return job.timed_sft_tokens(), _seconds(job, trl.KTOTrainer, config, placed)


def grpo(job: Job) -> tuple[int, float]:
    timer = StepTimer(job)
    workload = job.workload
    settings = common_settings(job, workload.rows * workload.samples)
    if job.contestant == "trl-vllm":
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048}
    trainer = trl.GRPOTrainer(
        job.model,
        reward_funcs=reward_by_position,
        args=trl.GRPOConfig(
            **settings,
            num_generations=workload.samples,
            max_completion_length=workload.max_new_tokens,
            temperature=1.0,
            beta=0.0,
        ),
        train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in job.prompts]),
        peft_config=LORA,
        callbacks=[timer],
    )
    trainer.train()
    return trainer.state.num_input_tokens_seen, sum(timer.seconds)


def ppo(job: Job) -> tuple[int, float]:
    """Its rewards must come from a model, so that is a tiny one. Completions count as full."""
    from peft import get_peft_model
    from transformers import AutoConfig, AutoModelForSequenceClassification
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    work, tokenizer = job.workload, AutoTokenizer.from_pretrained(job.model, padding_side="left")
    settings = common_settings(job, work.rows)
    loading = settings.pop("model_init_kwargs")
    tiny = AutoConfig.from_pretrained(job.model, num_hidden_layers=1, num_labels=1)
    critic = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1, **loading)
    get_peft_model(critic, replace(LORA, task_type=None))
    critic.score.requires_grad_()
    prompts = tokenizer.apply_chat_template(job.prompts, add_generation_prompt=True)["input_ids"]
    sizes = {"total_episodes": work.rows, "local_rollout_forward_batch_size": work.rows}
    sizes |= {"response_length": work.max_new_tokens, "num_sample_generations": 0}
    trainer = PPOTrainer(
        PPOConfig(**settings, **sizes, num_ppo_epochs=1, temperature=1.0, stop_token="eos"),
        tokenizer,
        AutoModelForCausalLM.from_pretrained(job.model, **loading),
        ref_model=None,
        reward_model=AutoModelForSequenceClassification.from_config(tiny, **loading),
        train_dataset=Dataset.from_dict({"input_ids": prompts}),
        value_model=critic,
        peft_config=LORA,
    )
    start = time.perf_counter()
    trainer.train()
    job.note_first_result()
    return sum(map(len, prompts)) + work.rows * work.max_new_tokens, time.perf_counter() - start


def _seconds(job: Job, trainer: type, config: Any, rows: list[Any], tuning: Any = LORA) -> float:
    """Of the timed steps. Nothing is precomputed, so they include any reference pass."""
    timer, dataset = StepTimer(job), Dataset.from_list(rows)
    trainer(
        job.model, args=config, train_dataset=dataset, peft_config=tuning, callbacks=[timer]
    ).train()
    return sum(timer.seconds[job.workload.warmup_steps :])
