import json
import os
import subprocess

from job import Job

PROMPT_TOKENS = 90


def generate(job: Job) -> tuple[int, float]:
    """`job.model` is a q8_0 file. Neither sampling nor reading the prompt is timed."""
    count, threads = job.workload.max_new_tokens, len(os.sched_getaffinity(0))
    flags = f"-p 0 -n {count} -d {PROMPT_TOKENS} -r 1 -t {threads} -o json".split()
    (result,) = json.loads(subprocess.check_output(["llama-bench", "-m", job.model, *flags]))
    return count, count / result["avg_ts"]
