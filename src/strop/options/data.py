"""The options that decide which tokens a model sees."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, PositiveFloat, PositiveInt, model_validator

from strop.options.base import JsonObject, OneOrMany, OnlyFor, Options, PathText, Rows

Sources = Annotated[list[PathText | InstanceOf[dict[str, Any]]], Rows]
Tokens = Annotated[list[Annotated[str, Field(min_length=1)]], OneOrMany]
Stage = Literal["pt", "sft", "rm", "dpo", "kto", "ppo", "grpo"]
IMITATION = OnlyFor("stage", "pt", "sft")


class TokenizerOptions(Options):
    """Model and prompts"""

    model: Annotated[PathText, Field(min_length=1)]
    """A hub name, a model folder, an adapter folder or a run folder."""
    adapter: Annotated[PathText, Field(min_length=1)] | None = None
    """An adapter or run folder to load onto `model`, in place of the base model that it names."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    system: str | None = None
    """The system prompt for conversations that have none. By default, the one that the model was
    tuned with in Strop, if any."""
    chat_template: Annotated[PathText, Field(min_length=1)] | None = None
    """A Jinja file, a model folder to take the template from, or `none` to join messages as they
    are. By default, the model's own."""
    chat_template_kwargs: JsonObject | None = None
    """Variables for the chat template, as a JSON object. By default, those that the model was tuned
    with in Strop."""


class ReadingOptions(Options):
    """Reading datasets"""

    dataset_dir: PathText | None = None
    """A folder whose `dataset_info.json` gives datasets names, as in LLaMA-Factory."""
    columns: JsonObject = {}
    """Renames columns, as a JSON object from the file's name to one that Strop knows."""
    max_samples: PositiveInt | None = None
    """Read only the first rows of each dataset."""


class DataOptions(ReadingOptions, TokenizerOptions):
    """Data"""

    stage: Stage = "sft"
    """What to do: pre-train on text (pt), fine-tune on answers (sft), learn from preferences (rm,
    dpo, kto) or from rewards (ppo, grpo)."""
    task_type: Literal["causal_lm", "seq_cls"] = "causal_lm"
    """`seq_cls` makes stage sft train a classifier, on each row's `label`."""
    dataset: Annotated[Sources, Field(min_length=1)]
    """Files, folders, globs or hub datasets (`owner/name:subset@split`). `#N` after one takes N of
    its rows at random. In Python, also a list of rows."""
    dataset_weights: Annotated[list[PositiveFloat], OneOrMany] = []
    """Each dataset's share of an epoch. By default, every row is seen once."""
    stopping_strategy: Literal["all_exhausted", "first_exhausted"] = "all_exhausted"
    """Reach `dataset_weights` by repeating rows, or by leaving rows out."""
    val_dataset: Sources = []
    """Held-out rows, scored before, during and after training."""
    val_size: Annotated[float, Field(ge=0)] = 0
    """Hold out this share of `dataset`, or this many rows if it is 1 or more."""
    skip_bad_rows: bool = False
    """Leave out and report malformed rows, instead of stopping."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a row (in RL, a prompt). By default, the model's limit."""
    truncation_strategy: Literal["drop", "right", "left", "balanced"] = "drop"
    """What happens to longer rows: they are dropped, lose their end or their start, or prompt and
    answer each lose their end. Plain text is split instead."""
    train_on_prompt: Annotated[bool, IMITATION] = False
    """Put loss on prompts too."""
    mask_history: Annotated[bool, IMITATION] = False
    """Put loss on a conversation's last answer only."""
    add_tokens: Tokens = []
    """Tokens to add to the vocabulary. Their embeddings are trained."""
    add_special_tokens: Tokens = []
    """The same, for tokens that are left out of generated text."""
    batch_size: PositiveInt = 16
    """Rows (in RL, prompts) per optimizer step, over all devices."""
    packing: Annotated[bool, IMITATION] = False
    """Let `batch_size` count packs of up to `max_length` tokens instead of rows. It changes the
    size of a step, not speed."""
    shuffle: bool = True
    """Visit the rows in a new random order in each epoch."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Fixes the choice and order of rows, the adapter's initial weights and the sampling."""

    @model_validator(mode="after")
    def _data_options_agree(self) -> Self:
        if self.val_size and self.val_dataset:
            raise ValueError("Give val_size or val_dataset, not both")
        if self.val_size > 1 and self.val_size % 1:
            raise ValueError("val_size should be a share below 1, or a whole number of rows")
        if self.task_type == "seq_cls" and self.stage not in ("sft", "rm"):
            raise ValueError(f"task_type seq_cls is for stage sft, not {self.stage}")
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt and mask_history contradict each other")
        for name in ("train_on_prompt", "mask_history", "packing"):
            if getattr(self, name) and self.stage not in ("pt", "sft"):
                raise ValueError(f"{name} is for the stages pt and sft, not {self.stage}")
        if self.samples_answers and self.truncation_strategy in ("right", "balanced"):
            raise ValueError("A prompt needs its end: use truncation_strategy left or drop")
        return self

    @property
    def samples_answers(self) -> bool:
        """Whether rows give prompts only, and the model writes the answers."""
        return self.stage in ("ppo", "grpo")

    @property
    def classifies(self) -> bool:
        return self.task_type == "seq_cls" and self.stage == "sft"

    @property
    def gives_scores(self) -> bool:
        """Whether the model judges whole texts, instead of writing them."""
        return self.classifies or self.stage == "rm"

    @property
    def task(self) -> str:
        """The stage, with classification as one of its own."""
        return "classes" if self.classifies else self.stage
