import time

from vllm import LLM, SamplingParams

from job import Job


def generate(job: Job) -> tuple[int, float]:
    llm = LLM(
        job.model,
        dtype=job.dtype,
        max_model_len=1024 if "gpt2" in job.model else 2048,
        enable_prefix_caching=True,
        seed=0,
    )
    llm.generate(["Hello"], SamplingParams(max_tokens=1))
    job.note_first_result()
    llm.generate(["Warm up."], SamplingParams(n=job.workload.samples, max_tokens=8, logprobs=0))
    llm.reset_prefix_cache()
    sampling = SamplingParams(
        n=job.workload.samples,
        max_tokens=job.workload.max_new_tokens,
        temperature=1.0,
        logprobs=0,
        ignore_eos=job.workload.ignores_eos,
    )
    start = time.perf_counter()
    groups = llm.chat(job.prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(sample.token_ids) for group in groups for sample in group.outputs), seconds
