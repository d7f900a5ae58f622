"""What differs between stages: where a step's samples come from, and which objective they get."""

from strop.training.stages.base import BaseStage, Batch, OfflineStage, State
from strop.training.stages.grpo import GrpoStage
from strop.training.stages.policy import PolicyStage
from strop.training.stages.ppo import PpoStage
from strop.training.stages.preference import DpoStage, KtoStage
from strop.training.stages.supervised import ClassStage, RewardStage, SftStage

__all__ = ["STAGES", "BaseStage", "Batch", "OfflineStage", "PolicyStage", "State"]

STAGES: dict[str, type[BaseStage]] = {
    "pt": SftStage,
    "sft": SftStage,
    "classes": ClassStage,
    "rm": RewardStage,
    "dpo": DpoStage,
    "kto": KtoStage,
    "ppo": PpoStage,
    "grpo": GrpoStage,
}
