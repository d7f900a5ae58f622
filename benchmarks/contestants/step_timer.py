import time

from transformers import TrainerCallback

from job import Job


class StepTimer(TrainerCallback):
    """Times a Transformers trainer's optimizer steps, rollouts included."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        self.job.note_first_result()
