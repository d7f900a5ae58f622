import time

from transformers import TrainerCallback


class StepTimer(TrainerCallback):
    """Times a Transformers trainer's optimizer steps, rollouts included."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.start)
