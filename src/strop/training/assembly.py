"""Puts a run's parts together: first those that can show a mistake without the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from strop.console import say
from strop.data.dataset import Batches
from strop.data.preparation import Preparation
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.model import Model, Scoring, load_model
from strop.options import TrainOptions
from strop.options.reporting import ReportOptions
from strop.ranks import Ranks
from strop.rl.environments import World
from strop.rl.reward_functions import RewardFunction
from strop.rl.reward_model import RewardModel
from strop.rl.rollouts import Collector
from strop.rl.scoring import Scorer
from strop.runs.curves import draw_curves
from strop.runs.folder import CURVES, PROBLEMS, Run
from strop.runs.source import Source, locate
from strop.runs.trackers import Trackers
from strop.runs.writer import RunWriter
from strop.training import sizing
from strop.training.claiming import check_shared, claim_folder
from strop.training.failures import explained
from strop.training.loop import Loop
from strop.training.optimizer import learning_rates
from strop.training.record import portable_inputs, recorded_config, save_given_rows
from strop.training.sampling import check_room, sampling
from strop.training.stages import STAGES
from strop.training.validation import Validation

Rewards = dict[str, RewardFunction]


class Assembly:
    def __init__(
        self,
        options: TrainOptions,
        source: Source,
        preparation: Preparation,
        world: World,
        rewards: Rewards,
        metrics: Rewards,
        date: datetime,
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self.source, self.preparation, self.world = source, preparation, world
        self.sources = [source]
        if options.reward_model:
            self.sources.append(
                locate(options.model_copy(update={"model": options.reward_model, "adapter": None}))
            )
        self.renderer, self.date = Renderer(source, options, date), date
        self.data = data = preparation.run(self.renderer, world.schemas(), bool(metrics))
        if options.classifies:
            self._name_classes()
        self.batches = Batches(data.train, options)
        # Step counts that follow from the data stay out of the config, or they would outlive it.
        self.as_given = {"max_steps": options.max_steps, "eval_steps": options.eval_steps}
        self.options = options = sizing.fit_to_data(options, self.batches)
        self.rates = learning_rates(options)
        self.scorer = (
            Scorer(rewards, data.columns, options, options.reward_weights).checked(data)
            if options.samples_answers
            else None
        )
        held_out = replace(data, train=replace(data.train, facts=data.train.facts[:0]))
        self.eval_scorer = (
            Scorer(metrics, data.columns, options).checked(held_out) if metrics else None
        )

    def run(self, folder: Path, resumes: bool) -> None:
        claim = claim_folder(folder, resumes, self.options.overwrite_output_dir, self.ranks)
        with claim as writer, explained(self.ranks), ExitStack() as closing:
            check_shared(writer, self.data.train.fingerprint, self.ranks)
            writer.update_status(date=self.date.isoformat())
            inputs = (
                portable_inputs(self.options, self.source, self.preparation, writer) | self.as_given
            )
            if not resumes:
                save_given_rows(self.preparation, writer)
                # Defaults wait for the model: an adapter may settle them otherwise.
                given = self.options.model_fields_set | inputs.keys()
                writer.write_config({n: v for n, v in self._config(inputs).items() if n in given})
            self.options = sizing.fit_to_ranks(self.options, self.source, self.ranks)
            loop = closing.enter_context(self.loaded(writer))
            if resumes:
                loop.resume()
                save_given_rows(self.preparation, writer)
            if not loop.step:
                writer.append(
                    PROBLEMS, (problem._asdict() for problem in self.preparation.problems)
                )
            writer.write_config(config := self._config(inputs))
            writer.update_status(path=loop.model.decoder.name, data=self.data.train.fingerprint)
            self._announce(loop.model, writer)
            reporting = self.options if self.ranks.is_first else ReportOptions()
            with Trackers(reporting, writer.path, config, loop.step + 1) as trackers:
                loop.run(trackers)
            if self.ranks.is_first:
                with writer.publishing(CURVES) as draft:
                    draw_curves(Run(writer.path), draft)
        self.ranks.gather(None)  # no rank returns before the run is whole

    @contextmanager
    def loaded(self, writer: RunWriter) -> Iterator[Loop]:
        """The model and any engine, in a loop that is ready to start."""
        parts = self.source, self.renderer, self.options, self.data.added_tokens
        model = load_model(*parts, self._scoring(), ranks=self.ranks)
        self.options = sizing.fit_to_model(self.options, model, self.data.train)
        if self.options.gradient_checkpointing:
            model.thrift.checkpoint_activations()
        with ExitStack() as self._closing:
            yield self._loop(model, writer)

    def _config(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Without `dry_run`, which is no property of a run: a resume may ask for one."""
        return {n: v for n, v in recorded_config(self.options, inputs).items() if n != "dry_run"}

    def _announce(self, model: Model, writer: RunWriter) -> None:
        trainable = sum(p.numel() for p in model.network.parameters() if p.requires_grad)
        place = str(model.device)
        if self.ranks.size > 1:
            kind = "FSDP2" if model.shards else "DDP"
            place = f"{self.ranks.size} {model.device.type} ranks under {kind}"
        say(
            f"Training {trainable:,} weights for {len(self.rates):,} steps, in {self.options.dtype}"
            f" on {place}, on the {model.decoder.name} path. Run folder: {writer.path}"
        )

    def _loop(self, model: Model, writer: RunWriter) -> Loop:
        options, collect, extra = self.options, None, None
        if self.scorer and options.reward_model:  # before the engine sizes its cache
            self.scorer.add("model", RewardModel(options.reward_model, options))
        if self.scorer or self.eval_scorer:
            sampler = self._closing.enter_context(sampling(model, options, self.world, self.source))
            longest = max(d.longest for d in (self.data.train, self.data.validation) if len(d))
            self.ranks.each(lambda: check_room(sampler, longest))
            self.options = options = sizing.fit_to_engine(options, sampler)
            collect = Collector(sampler, self.scorer) if self.scorer else None
            extra = Collector(sampler, self.eval_scorer) if self.eval_scorer else None
        if self.scorer and self.world.factory:
            self.scorer.add("environment", lambda _, episodes: [e.reward or 0.0 for e in episodes])
        stage = STAGES[options.task](model, options, self.batches, collect)
        origins = self.preparation.held_out_origins or self.preparation.origins
        names = [Path(origin.name).name for origin in origins]
        names = (
            names if len(set(names)) == len(names) else [f"{i}:{n}" for i, n in enumerate(names)]
        )
        held_out = self.data.validation
        validation = Validation(stage, held_out, names, extra) if len(held_out) else None
        models = [source.fingerprint() for source in self.sources]
        loop = Loop(
            stage,
            validation,
            self.rates,
            writer,
            {"rows": self.data.train.fingerprint, "models": models},
        )
        if collect := collect or extra:
            collect.sampler.optimizer_state = loop.optimizer.moments
        return loop

    def _scoring(self) -> Scoring | None:
        if self.options.gives_scores:
            return Scoring("score", self.renderer.labels if self.options.classifies else None)
        return Scoring("value") if self.options.stage == "ppo" else None

    def _name_classes(self) -> None:
        """A classifier that is trained further keeps its own."""
        known, found = self.renderer.labels, self.data.labels
        if known and (new := [label for label in found if label not in known]):
            raise StropError(f"The model has the labels {', '.join(known)}, and not '{new[0]}'.")
        if len(known or found) < 2:
            raise StropError(
                f"A classifier needs two labels or more, but all rows have '{found[0]}'."
            )
        self.renderer.labels = known or found
