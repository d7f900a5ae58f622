import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from job import Job


def generate(job: Job) -> tuple[int, float]:
    """Transformers is not asked for log-probs, which spares it some work."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
    model.generate(**tokenizer(["Hello"], return_tensors="pt"), max_new_tokens=1)
    job.note_first_result()
    model.generate(**tokenizer(["Warm up."], return_tensors="pt"), max_new_tokens=8)
    start = time.perf_counter()
    inputs = tokenizer.apply_chat_template(
        job.prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        num_return_sequences=job.workload.samples,
        max_new_tokens=job.workload.max_new_tokens,
        min_new_tokens=job.workload.max_new_tokens * job.workload.ignores_eos,
    )
    seconds = time.perf_counter() - start
    ended = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
    before_end = ended.cumsum(1) == 0
    return int(before_end.sum() + ended.any(1).sum()), seconds


def export(job: Job) -> tuple[int, float]:
    from peft import AutoPeftModelForCausalLM

    merged = AutoPeftModelForCausalLM.from_pretrained(job.model).merge_and_unload()
    merged.save_pretrained(f"{job.scratch}/merged")
    AutoTokenizer.from_pretrained(job.model).save_pretrained(f"{job.scratch}/merged")
    return 1, time.time() - job.started
