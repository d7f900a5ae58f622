import os
import time

from datasets import Dataset, load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from contestants.step_timer import StepTimer
from job import Job
from workloads import LEARNING_RATE, LORA_ALPHA, LORA_RANK, PEER_MICRO_BATCH, reward_by_position

LORA = LoraConfig(
    r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"
)


def common_settings(job: Job, samples_per_step: int) -> dict[str, object]:
    return {
        "output_dir": job.scratch,
        "use_cpu": True,
        "bf16": job.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": job.dtype},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": PEER_MICRO_BATCH,
        "gradient_accumulation_steps": samples_per_step // PEER_MICRO_BATCH,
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
    timer = StepTimer()
    settings = common_settings(job, job.workload.rows)
    SFTTrainer(
        job.model,
        args=SFTConfig(**settings, train_sampling_strategy="sequential"),
        train_dataset=Dataset.from_list(job.prompt_completion_rows),
        peft_config=LORA,
        callbacks=[timer],
    ).train()
    return job.timed_sft_tokens(), sum(timer.seconds[job.workload.warmup_steps :])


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
