"""Scores episodes with a reward model, in that model's own template and tokens."""

from dataclasses import replace

from strop.data.conversation import Conversation
from strop.data.encoder import Encoder
from strop.data.renderer import Renderer
from strop.data.sample import scored_sample
from strop.errors import located
from strop.model import Scoring, load_model
from strop.options import DataOptions, EngineOptions, TrainOptions
from strop.rl.episode import Episode
from strop.runs.source import locate


class RewardModel:
    def __init__(self, name: str, options: TrainOptions) -> None:
        shared = options.model_dump(include={"trust_remote_code", "device", "dtype"})
        own = EngineOptions(model=name, **shared)
        source = locate(own)
        renderer = Renderer(source, own)
        self.model = load_model(source, renderer, own, scoring=Scoring("score", is_trained=False))
        self.encoder = Encoder(renderer, DataOptions(model=name, dataset=[{}], stage="rm"))
        self.budget = options.micro_batch_tokens or 1

    def __call__(self, rows: list[Conversation], episodes: list[Episode]) -> list[float | None]:
        samples = []
        for row, episode in zip(rows, episodes, strict=True):
            turns = episode.messages or [{"role": "assistant", "content": episode.text}]
            with located(f"The reward model, on {row.place}"):
                ids = self.encoder.whole_ids(replace(row, messages=row.prompt + turns))
            samples.append(scored_sample(row.row, ids[-self.model.renderer.context_length :]))
        return [scores.item() for scores in self.model.read(samples, self.budget, "scores")[0]]
