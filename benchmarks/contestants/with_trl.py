import os
import time
from dataclasses import replace
from typing import Any

from datasets import Dataset, load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    SFTConfig,
    SFTTrainer,
)

from contestants.step_timer import StepTimer
from job import Job
from workloads import LEARNING_RATE, LORA_ALPHA, LORA_RANK, PEER_MICRO_BATCH, reward_by_position

LORA = LoraConfig(
    r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
)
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
    config = SFTConfig(job.scratch, dataset_num_proc=cores, **settings)
    start = time.perf_counter()
    rows = load_dataset("json", data_files=path, split="train", cache_dir=job.scratch)
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    seconds = time.perf_counter() - start
    chunks = trainer.train_dataset.data["input_ids"].chunks
    return sum(len(chunk.flatten()) for chunk in chunks), seconds


def sft(job: Job) -> tuple[int, float]:
    settings = common_settings(job, job.workload.rows)
    config = SFTConfig(**settings, train_sampling_strategy="sequential")
    return job.timed_sft_tokens(), _seconds(job, SFTTrainer, config, job.prompt_completion_rows)


def dpo(job: Job) -> tuple[int, float]:
    settings = common_settings(job, job.workload.rows, PAIRS_PER_PASS)
    config = DPOConfig(**settings, train_sampling_strategy="sequential")
    return job.timed_pair_tokens(), _seconds(job, DPOTrainer, config, job.pair_rows)


def rm(job: Job) -> tuple[int, float]:
    settings = common_settings(job, job.workload.rows, PAIRS_PER_PASS)
    config = RewardConfig(**settings, train_sampling_strategy="sequential")
    lora = replace(LORA, task_type="SEQ_CLS")
    return job.timed_pair_tokens(), _seconds(job, RewardTrainer, config, job.pair_rows, lora)


def kto(job: Job) -> tuple[int, float]:
    # Its baseline swaps answers within a micro-batch, so that needs two rows.
    settings = common_settings(job, job.workload.rows, max(2, PEER_MICRO_BATCH))
    config = KTOConfig(**settings, train_sampling_strategy="sequential")
    # It always shuffles. Undo that beforehand, so that the timed steps get the counted rows.
    rows = job.labelled_rows
    order = Dataset.from_dict({"place": range(len(rows))}).shuffle(seed=config.seed)["place"]
    placed = [row for _, row in sorted(zip(order, rows, strict=True))]
    return job.timed_sft_tokens(), _seconds(job, KTOTrainer, config, placed)


def grpo(job: Job) -> tuple[int, float]:
    timer = StepTimer()
    workload = job.workload
    settings = common_settings(job, workload.rows * workload.samples)
    if job.contestant == "trl-vllm":
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048}
    trainer = GRPOTrainer(
        job.model,
        reward_funcs=reward_by_position,
        args=GRPOConfig(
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


def _seconds(
    job: Job, trainer: type, config: Any, rows: list[Any], lora: LoraConfig = LORA
) -> float:
    """Of the timed steps. Nothing is precomputed, so they include any reference pass."""
    timer, dataset = StepTimer(), Dataset.from_list(rows)
    trainer(
        job.model, args=config, train_dataset=dataset, peft_config=lora, callbacks=[timer]
    ).train()
    return sum(timer.seconds[job.workload.warmup_steps :])
