"""The settings of the stages that learn from preferences and rewards."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from strop.options.base import OneOrMany, OnlyFor, Options, PathText
from strop.options.sampling import RL, DistributionOptions

DPO, KTO, RM, PPO, GRPO = (OnlyFor("stage", name) for name in ("dpo", "kto", "rm", "ppo", "grpo"))
Unit = Annotated[float, Field(ge=0, le=1)]
DpoLoss = Literal["sigmoid", "ipo", "hinge", "orpo", "simpo"]
GrpoLoss = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"]


class PreferenceOptions(Options):
    """Preferences"""

    beta: Annotated[NonNegativeFloat | None, OnlyFor("stage", "dpo", "kto", "ppo", "grpo")] = None
    """How tightly the model is held to the one that the run started with. By default 0.1 for DPO
    and KTO (2 for SimPO), 0.05 for PPO and 0 for GRPO."""
    loss_type: Annotated[Literal[DpoLoss, GrpoLoss] | None, OnlyFor("stage", "dpo", "grpo")] = None
    """For DPO: sigmoid (the default), ipo, hinge, orpo or simpo. For GRPO: dapo (the default),
    grpo, dr_grpo, gspo or cispo."""
    sft_weight: Annotated[NonNegativeFloat, DPO] = 0.0
    """Adds this much of the SFT loss on the chosen answers."""
    simpo_gamma: Annotated[NonNegativeFloat, DPO] = 0.5
    """The margin that SimPO asks for."""
    desirable_weight: Annotated[NonNegativeFloat, KTO] = 1.0
    """The weight of rows labelled true."""
    undesirable_weight: Annotated[NonNegativeFloat, KTO] = 1.0
    """The weight of rows labelled false."""
    center_rewards_coefficient: Annotated[NonNegativeFloat, RM] = 0.0
    """Pulls the mean of a pair's scores towards 0."""


class RolloutOptions(DistributionOptions):
    """Rollouts"""

    num_generations: Annotated[PositiveInt | None, RL] = None
    """Completions per prompt. By default 8 for GRPO and 1 for PPO."""
    max_completion_length: PositiveInt = 256
    """The longest completion, in tokens. In an episode, the longest turn."""
    reward_model: Annotated[PathText | None, RL] = None
    """A reward model, such as a run of stage rm. Its score is added to the other rewards."""
    tools: Annotated[list[str | Callable[..., Any]], OneOrMany, RL] = []
    """Functions that the model may call, as `file.py:function`; in Python, also functions."""
    environment: Annotated[str | Callable[..., Any] | None, RL] = None
    """What answers the model's turns, as `file.py:Class`; in Python, also a class."""
    max_turns: Annotated[PositiveInt, RL] = 8
    """The most turns that the model gets in an episode."""
    tool_timeout: Annotated[PositiveFloat, RL] = 60.0
    """The seconds that a tool or an environment may take for one turn."""


class PolicyOptions(Options):
    """GRPO and PPO"""

    steps_per_generation: Annotated[PositiveInt, RL] = 1
    """Sample for this many steps' prompts at once."""
    num_iterations: Annotated[PositiveInt, RL] = 1
    """Passes over each generation's completions."""
    epsilon: Annotated[PositiveFloat, RL] = 0.2
    """Clips the ratio to the policy that sampled to 1 ± epsilon."""
    epsilon_high: Annotated[PositiveFloat | None, RL] = None
    """Another bound for the upper side. For cispo, the largest weight of a token, by default 5."""
    importance_sampling_cap: Annotated[float, Field(ge=1), RL] = 2.0
    """The largest weight that corrects a token for the gap between sampler and trainer."""
    mask_truncated_completions: Annotated[bool, RL] = False
    """Put no loss on completions that reach the length limit."""
    advantage_estimator: Annotated[Literal["grpo", "rloo", "reinforce_plus_plus"], GRPO] = "grpo"
    """What a reward is compared with."""
    scale_rewards: Annotated[Literal["group", "batch", "none"] | None, GRPO] = None
    """Whose standard deviation divides advantages. By default the group's; none for dr_grpo and
    rloo, and the batch's for reinforce_plus_plus."""
    dynamic_sample: Annotated[bool, GRPO] = False
    """Replace groups whose rewards are all equal with those of further prompts."""
    max_resample_times: Annotated[NonNegativeInt, GRPO] = 3
    """The most further batches that one generation samples."""
    gamma: Annotated[Unit, PPO] = 1.0
    """The discount for each token."""
    lam: Annotated[Unit, PPO] = 0.95
    """GAE's lambda."""
    vf_coef: Annotated[NonNegativeFloat, PPO] = 0.1
    """The weight of the value loss."""
    cliprange_value: Annotated[PositiveFloat, PPO] = 0.2
    """Clips a value's change within one generation."""
    target_kl: Annotated[PositiveFloat | None, PPO] = None
    """Adapt `beta` so that a completion's KL divergence nears this."""
    whiten_advantages: Annotated[bool, PPO] = True
    """Give a generation's advantages mean 0 and variance 1."""
    whiten_rewards: Annotated[bool, PPO] = False
    """Do the same to its rewards first."""
