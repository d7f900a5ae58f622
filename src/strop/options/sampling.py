from typing import Annotated, Self

from pydantic import Field, model_validator

from strop.options.base import FromJson, JsonObject, OneOrMany, OnlyFor, Options

RL = OnlyFor("stage", "ppo", "grpo")
BEAM_KEYWORDS = "num_beams", "n", "max_new_tokens", "min_new_tokens", "repetition_penalty", "seed"


class DistributionOptions(Options):
    """Sampling

    What turns a model's logits into the distribution that is sampled from.
    """

    temperature: Annotated[float, Field(ge=0), RL] = 1.0
    """Divides the logits. 0 is greedy."""
    top_k: Annotated[int, Field(ge=-1), RL] = 0
    """Keep this many of the likeliest tokens. 0 or -1 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1), RL] = 1.0
    """Keep the fewest tokens whose probabilities add up to this."""
    min_p: Annotated[float, Field(ge=0, le=1), RL] = 0.0
    """Keep tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: Annotated[float, Field(gt=0), RL] = 1.0
    """Above 1, discourages tokens that are in the prompt or the completion."""
    presence_penalty: Annotated[float, RL] = 0.0
    """Subtracted from the logit of each token that is in the completion."""
    frequency_penalty: Annotated[float, RL] = 0.0
    """Subtracted from a token's logit for each time that it is in the completion."""
    min_new_tokens: Annotated[int, Field(ge=0), RL] = 0
    """A completion can't stop before it has this many tokens."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany, RL] = []
    """Strings that end a completion. They are left out of its text."""

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    @property
    def depends_on_history(self) -> bool:
        penalties = self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty
        return any(penalties) or self.min_new_tokens > 0


class SamplingOptions(DistributionOptions):
    """Completions

    The keywords of `Engine.generate`.
    """

    n: Annotated[int, Field(ge=1)] = 1
    """Completions per prompt."""
    max_new_tokens: Annotated[int, Field(ge=1)] = 512
    """The longest completion, in tokens."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Makes sampling repeatable. By default every call differs."""
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    """Also give this many of the likeliest tokens at each place, with their log-probs."""
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]], FromJson
    ] = {}
    """Numbers from -100 to 100 to add to the logits of token ids."""
    ignore_eos: bool = False
    """Go on after an EOS token."""
    json_schema: JsonObject | None = None
    """Write only JSON that fits this schema."""
    regex: str | None = None
    """Write only text that this regular expression matches as a whole."""
    grammar: str | None = None
    """Write only text in this grammar, which is in llguidance's form of Lark."""
    num_beams: Annotated[int, Field(ge=1, le=256)] = 1
    """Above 1, search with this many beams instead of sampling, and give the best `n`."""

    @property
    def constraints(self) -> list[str]:
        """The names of those that are set."""
        names = "json_schema", "regex", "grammar"
        return [name for name in names if getattr(self, name) is not None]

    @model_validator(mode="after")
    def _keywords_agree(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens")
        if len(clash := self.constraints + ["ignore_eos"] * self.ignore_eos) > 1:
            raise ValueError(f"{clash[0]} and {clash[1]} can't be used together")
        if self.num_beams > 1:
            self._check_beams()
        return self

    def _check_beams(self) -> None:
        if self.n > self.num_beams:
            raise ValueError("n is above num_beams")
        changed = self.model_dump(exclude_defaults=True)
        if self.temperature == 0:
            del changed["temperature"]
        if others := [name for name in changed if name not in BEAM_KEYWORDS]:
            raise ValueError(f"{others[0]} can't be used with num_beams above 1")
