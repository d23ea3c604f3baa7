"""The optimizer and the scheduler of a DeepSpeed config: making them, or checking the module's against them."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stoke_lightning.engines.deepspeed.library import choose_accelerator, starting
from stoke_lightning.engines.deepspeed.sections import ADAM_SWITCHES, TORCH_OPTIMIZERS, TORCH_SCHEDULERS, Section

_ADAM = ("Adam", "AdamW")
# Values that say nothing about a schedule, and that files have beside "auto".
_NEUTRAL = {"warmup_min_lr": 0, "warmup_min_ratio": 0, "last_batch_iteration": -1}
# An "auto" here means DeepSpeed's default. Any other is a rate, a length, or an error.
_HAVE_DEFAULTS = (*_NEUTRAL, "warmup_type", "cos_min_ratio")


def _decouples_decay(section: Section) -> bool:
    """To DeepSpeed, "Adam" is AdamW unless it is told otherwise."""
    return section.type == "AdamW" or section.params.get("adam_w_mode", True)


def make_optimizer(section: Section, params: list[Tensor]) -> Optimizer:
    """torch's, with the defaults that DeepSpeed would use."""
    if section.type not in TORCH_OPTIMIZERS or not section.params.get("bias_correction", True):
        what = section.type if section.type not in TORCH_OPTIMIZERS else "Adam without bias_correction"
        raise ValueError(
            f"The DeepSpeed config asks for {what}, which torch does not have as DeepSpeed does. Return the optimizer "
            "from `configure_optimizers`."
        )
    if "lr" in section.deferred:
        raise ValueError(
            'The DeepSpeed config has optimizer.params.lr="auto", and the module gives no optimizer to take it from. '
            "Write a number, or return the optimizer from `configure_optimizers`."
        )
    arguments = {key: value for key, value in section.params.items() if key not in ADAM_SWITCHES}
    if section.type not in _ADAM:
        return TORCH_OPTIMIZERS[section.type](params, **arguments)
    if not section.params.get("torch_adam"):
        arguments.setdefault("weight_decay", 0.0)
    return TORCH_OPTIMIZERS["AdamW" if _decouples_decay(section) else "Adam"](params, **arguments)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_same, first, second))
    if all(isinstance(value, (int, float, Tensor)) for value in (first, second)):
        return math.isclose(float(first), float(second), rel_tol=1e-6)
    return first == second


def _conflict(stated: str, found: str, section: str) -> ValueError:
    return ValueError(
        f"The DeepSpeed config has {stated}, which conflicts with {found} from `configure_optimizers`. Make them "
        f'agree, write "auto" for the parameters in the config, or remove its {section} section.'
    )


def check_optimizer(section: Section, optimizer: Optimizer, is_scheduled: bool) -> None:
    """A stated value must be that of some group, since a config cannot say which weights have no decay."""
    name, groups = type(optimizer).__name__, optimizer.param_groups
    # Such as FusedAdam, DeepSpeedCPULion and AdamW8bit.
    kinds = {
        cls.__name__.removeprefix("Fused").removeprefix("DeepSpeedCPU").removeprefix("Paged").removesuffix("8bit")
        for cls in type(optimizer).__mro__
    }
    if kinds.isdisjoint(_ADAM if section.type in _ADAM else [section.type]):
        raise _conflict(f"optimizer.type={section.type!r}", f"the {name}", "optimizer")
    if section.type in _ADAM and "adam_w_mode" not in section.deferred:
        by_class = "AdamW" in kinds or bool(getattr(optimizer, "adam_w_mode", False))
        for group in (group for group in groups if group.get("weight_decay")):
            if (decouples := by_class or group.get("decoupled_weight_decay", False)) != _decouples_decay(section):
                fix = '"AdamW"' if decouples else '"Adam" with "adam_w_mode": false'
                stated = f"optimizer.type={section.type!r} with {'L2' if decouples else 'decoupled'} weight decay"
                raise _conflict(stated, f"the {name} (in a config, {fix})", "optimizer")
    for key, value in section.params.items():
        if key in ("adam_w_mode", "torch_adam"):
            continue
        found = [group.get(f"initial_{key}", group.get(key, key == "bias_correction" or None)) for group in groups]
        # A scheduler has changed the groups already.
        if not any(_same(value, its) for its in (*found, *([optimizer.defaults.get(key)] if is_scheduled else ()))):
            raise _conflict(f"optimizer.params.{key}={value!r}", f"the {name}'s {key}={found[0]!r}", "optimizer")


def _stated(section: Section) -> dict[str, Any]:
    return {key: value for key, value in section.params.items() if key not in _NEUTRAL or value != _NEUTRAL[key]}


def leaves_all_open(section: Section) -> bool:
    return bool(section.deferred) and not _stated(section)


def check_schedulers(section: Section, schedulers: Sequence[Any]) -> None:
    for scheduler in () if leaves_all_open(section) else schedulers:
        stated, name = _stated(section), type(scheduler).__name__
        if name != section.type or not all(
            _same(value, getattr(scheduler, key, None)) for key, value in stated.items()
        ):
            raise _conflict(f"the scheduler {section.type} with {stated}", f"the {name}", "scheduler")


class DeepSpeedScheduler(LRScheduler):
    """One of DeepSpeed's, which Lightning would refuse for not deriving from torch's. The state is DeepSpeed's own."""

    def __init__(self, scheduler: Any) -> None:
        # Not the base's constructor, which takes a step.
        self.scheduler, self.optimizer = scheduler, scheduler.optimizer

    def step(self, epoch: int | None = None) -> None:
        self.scheduler.step(epoch)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)


def _deepspeeds_scheduler(name: str, device: torch.device) -> Any:
    choose_accelerator(device)  # before the rest of DeepSpeed is imported
    from deepspeed.runtime import lr_schedules

    return getattr(lr_schedules, name)


def make_scheduler(
    section: Section, optimizer: Optimizer, count_steps: Callable[[], float], device: torch.device
) -> LRScheduler:
    """It steps after each optimizer step."""
    cls = TORCH_SCHEDULERS.get(section.type) or _deepspeeds_scheduler(section.type, device)
    arguments, parameters = dict(section.params), inspect.signature(cls).parameters
    for key in sorted(section.deferred.difference(_HAVE_DEFAULTS)):
        if key == "warmup_max_lr":
            arguments[key] = [float(group["lr"]) for group in optimizer.param_groups]
        elif key in ("total_num_steps", "total_steps") and 0 < (steps := count_steps()) < math.inf:
            arguments[key] = int(steps)
        elif parameters[key].default is not None:  # None is how a scheduler itself leaves a value open
            raise ValueError(
                f'The DeepSpeed config has scheduler.params.{key}="auto", and neither the module nor the Trainer gives '
                "that. Write a number, or return a scheduler from `configure_optimizers`."
            )
    try:
        if section.type in TORCH_SCHEDULERS:
            return cls(optimizer, **arguments)
        with starting(device):
            return DeepSpeedScheduler(cls(optimizer, **arguments))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The DeepSpeed config's scheduler.params are not valid for {section.type}: {error}"
        ) from error
