import json
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from swift import ExportArguments, SftArguments, export_main, sft_main
from swift.callbacks import callbacks_map

from contestants.step_timer import StepTimer
from job import Job
from workloads import LEARNING_RATE, LORA_ALPHA, LORA_RANK, PEER_MICRO_BATCH


def sft(job: Job) -> tuple[int, float]:
    timer = StepTimer(job)
    callbacks_map["step_timer"] = lambda *_, **__: timer
    data = Path(job.scratch, "rows.jsonl")
    data.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in job.conversations))
    arguments = SftArguments(
        **_model(job.model),
        dataset=[str(data)],
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        dataloader_num_workers=0,
        torch_dtype=job.dtype,
        use_cpu=True,
        bf16=job.dtype == "bfloat16",
        fp16=False,
        gradient_checkpointing=False,
        lora_rank=LORA_RANK,
        lora_alpha=LORA_ALPHA,
        lora_dropout=0.0,
        learning_rate=LEARNING_RATE,
        per_device_train_batch_size=PEER_MICRO_BATCH,
        gradient_accumulation_steps=job.workload.rows // PEER_MICRO_BATCH,
        max_steps=job.workload.steps,
        save_strategy="no",
        report_to=["none"],
        output_dir=job.scratch,
        callbacks=["step_timer"],
    )
    sft_main(arguments)
    return job.timed_sft_tokens(), sum(timer.seconds[job.workload.warmup_steps :])


def export(job: Job) -> tuple[int, float]:
    adapter = json.loads(Path(job.model, "adapter_config.json").read_text())
    arguments = ExportArguments(
        **_model(adapter["base_model_name_or_path"]),
        adapters=[job.model],
        merge_lora=True,
        torch_dtype=job.dtype,
        output_dir=f"{job.scratch}/merged",
    )
    export_main(arguments)
    return 1, time.time() - job.started


def _model(name: str) -> dict[str, object]:
    if not Path(name).is_dir():
        name = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    return {"model": name, "use_hf": True, "model_type": "llama", "template": "chatml"}
