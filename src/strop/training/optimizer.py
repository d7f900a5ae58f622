"""AdamW on the fp32 masters, with clipping and Transformers' schedules."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from transformers import get_scheduler

from strop.errors import StropError, first_line
from strop.model.weights import TrainableWeights
from strop.options import TrainOptions

# Unlearnt rows have all the way to go. A step moves them by these shares of a learnt row's size:
# at the default learning rate, and at most.
ROW_STEP, LARGEST_ROW_STEP = 0.04, 0.1
# A score head starts from nothing too. Its learning rate is this over its width at the default
# learning rate, and at most three times that. Values need less, as they also have a level to hit.
HEAD_STEP, VALUE_HEAD_STEP = 2.0, 0.2
FIRST_SCALE, STEPS_TO_GROW = 2.0**16, 2000


def learning_rates(options: TrainOptions) -> list[float]:
    """One for each step."""
    steps, name = options.max_steps or 0, options.lr_scheduler_type
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=options.learning_rate or 0)
    rates = []
    # A one-step trial of a recipe would otherwise be all warm-up, at a rate of 0.
    by_ratio = math.ceil(steps * options.warmup_ratio) if steps > 1 else 0
    try:
        scheduler = get_scheduler(
            "constant_with_warmup" if name == "constant" else name,  # `constant` ignores warm-up
            stand_in,
            num_warmup_steps=options.warmup_steps or by_ratio,
            num_training_steps=steps,
            scheduler_specific_kwargs=dict(options.lr_scheduler_kwargs),
        )
        stand_in.step()
        for _ in range(steps):
            rates.append(float(scheduler.get_last_lr()[0]))
            scheduler.step()
    except (ArithmeticError, TypeError, ValueError) as error:
        raise StropError(f"Check lr_scheduler_kwargs for '{name}': {first_line(error)}") from None
    if options.learning_rate and not any(rates):
        raise StropError(
            f"All {steps} steps would have a learning rate of 0. Leave out the warm-up."
        )
    return rates


class Optimizer:
    def __init__(self, weights: TrainableWeights, options: TrainOptions) -> None:
        self.weights, self.max_norm = weights, options.max_grad_norm
        self.masters = list(weights.masters.values())
        peak, default = options.learning_rate or 1, options.default_learning_rate
        self.row_rate = min(ROW_STEP / default, LARGEST_ROW_STEP / peak)
        alike = defaultdict(list)
        for name, master in weights.masters.items():
            factor = options.loraplus_lr_ratio or 1 if "lora_B" in name else 1
            if name.startswith("score."):
                step = VALUE_HEAD_STEP if options.stage == "ppo" else HEAD_STEP
                width = weights.masters["score.weight"].shape[1]
                factor = max(step / width * min(1 / default, 3 / peak), 1)
            alike[options.weight_decay if master.dim() > 1 else 0.0, factor].append(master)
        groups = [
            {"params": masters, "weight_decay": decay, "factor": factor}
            for (decay, factor), masters in alike.items()
        ]
        betas = options.adam_beta1, options.adam_beta2
        self.adam = torch.optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, fused=True)
        self.scales_loss = options.dtype == "float16"  # or small gradients would round to 0
        self.loss_scale, self._steps_at_scale = FIRST_SCALE if self.scales_loss else 1.0, 0

    def backs_off(self, loss: float) -> bool:
        """Whether the gradient overflowed. If so, it is dropped, and the scale is halved."""
        may_help = self.scales_loss and self.loss_scale > 1 and math.isfinite(loss)
        if not may_help or math.isfinite(self.weights.gradient_norm().item()):
            return False
        self.loss_scale, self._steps_at_scale = self.loss_scale / 2, 0
        self.adam.zero_grad()
        return True

    def step(self, learning_rate: float, loss: float) -> tuple[float, bool]:
        """Returns the gradient's norm before clipping, and whether the step was applied."""
        for master in self.masters:
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            elif self.scales_loss:
                master.grad /= self.loss_scale
        norm = self.weights.gradient_norm()
        finite = math.isfinite(norm.item()) and math.isfinite(loss)
        if finite:
            if self.max_norm:
                torch.nn.utils.clip_grads_with_norm_(self.masters, self.max_norm, norm)
            for group in self.adam.param_groups:
                group["lr"] = learning_rate * group["factor"]
            self._update()
            self.weights.publish()
        self.adam.zero_grad()
        self._steps_at_scale += 1
        if self.scales_loss and self._steps_at_scale == STEPS_TO_GROW:
            self.loss_scale, self._steps_at_scale = self.loss_scale * 2, 0
        return norm.item(), finite

    def state(self) -> dict[str, Tensor]:
        moments = {
            f"{name}/{kind}": value
            for name, master in self.weights.masters.items()
            for kind, value in self.adam.state.get(master, {}).items()
        }
        return moments | {"loss_scale": torch.tensor([self.loss_scale, self._steps_at_scale])}

    def moments(self) -> list[Tensor]:
        return [value for state in self.adam.state.values() for value in state.values()]

    def restore(self, state: dict[str, Tensor]) -> None:
        self.loss_scale, steps = state.pop("loss_scale").tolist()
        self._steps_at_scale = int(steps)
        for key, value in state.items():
            name, kind = key.rsplit("/", 1)
            master = self.weights.masters[name]
            self.adam.state[master][kind] = value.to(master.device, copy=True)

    @torch.no_grad()
    def _update(self) -> None:
        before = [master[rows].clone() for master, rows, _ in self.weights.unlearnt]
        self.adam.step()
        for (master, rows, size), old in zip(self.weights.unlearnt, before, strict=True):
            master[rows] = old.lerp(master[rows], max(self.row_rate * size, 1))
