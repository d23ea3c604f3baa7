"""Reading the `optimizer` and `scheduler` sections of a DeepSpeed config. Nothing here imports DeepSpeed."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from stoke_lightning.utils.settings import choice, flag, integer, number, suggest

Parser = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Section:
    type: str
    params: dict[str, Any]
    # The parameters that are "auto" or null.
    deferred: frozenset[str]


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    classes = {name: cls for name, cls in vars(module).items() if isinstance(cls, type) and not name.startswith("_")}
    return {name: cls for name, cls in classes.items() if issubclass(cls, base) and cls is not base}


# DeepSpeed has kernels of its own for these, or takes them from `mup`. Its Muon is not torch's.
MODULES_ONLY = ("Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD")
TORCH_OPTIMIZERS = {name: cls for name, cls in _subclasses(torch.optim, Optimizer).items() if name not in MODULES_ONLY}
TORCH_SCHEDULERS = _subclasses(lr_scheduler, lr_scheduler.LRScheduler)
del TORCH_SCHEDULERS["ReduceLROnPlateau"]  # DeepSpeed gives it no metric
_REMOVED = {"onebitadam": "Adam", "zerooneadam": "Adam", "onebitlamb": "Lamb"}
# What DeepSpeed's Adam takes besides torch's arguments.
ADAM_SWITCHES = ("adam_w_mode", "torch_adam", "bias_correction")


def _any_value(name: str, value: Any) -> Any:
    """As a config may have written it, with quotes around numbers and flags."""
    if isinstance(value, (list, tuple)):
        return tuple(_any_value(name, item) for item in value)
    if not isinstance(value, str):
        return value
    for parse in (int, float, partial(flag, name)):
        try:
            return parse(value)
        except ValueError:
            continue
    return value


_amount = partial(number, wanted="a finite number from 0 up", valid=lambda x: 0 <= x < math.inf)
_count, _size = partial(integer, least=0), partial(integer, least=1)


def _per_group(name: str, value: Any) -> float | list[float]:
    return [_amount(name, item) for item in value] if isinstance(value, (list, tuple)) else _amount(name, value)


_START: dict[str, Parser] = {"last_batch_iteration": partial(integer, least=-1)}
_WARM_UP: dict[str, Parser] = {
    **_START,
    # DeepSpeed warms up for at least 2 steps, and only its later versions refuse 0.
    "warmup_num_steps": lambda name, value: max(_count(name, value), 1),
    "warmup_type": partial(choice, options=("log", "linear")),
}
_WARM_UP_RATES = dict.fromkeys(("warmup_min_lr", "warmup_max_lr"), _per_group)
DEEPSPEED_SCHEDULERS: dict[str, dict[str, Parser]] = {
    "WarmupLR": {**_WARM_UP, **_WARM_UP_RATES},
    "WarmupDecayLR": {**_WARM_UP, **_WARM_UP_RATES, "total_num_steps": _size},
    "WarmupCosineLR": {**_WARM_UP, "warmup_min_ratio": _amount, "cos_min_ratio": _amount, "total_num_steps": _size},
    "OneCycle": {
        **_START,
        **dict.fromkeys(("cycle_min_lr", "cycle_max_lr", "cycle_min_mom", "cycle_max_mom"), _per_group),
        **dict.fromkeys(("cycle_second_step_size", "decay_step_size"), _count),
        **dict.fromkeys(("cycle_first_stair_count", "cycle_second_stair_count"), _count),
        **dict.fromkeys(("decay_lr_rate", "decay_mom_rate"), _amount),
        "cycle_first_step_size": _size,
        "cycle_momentum": flag,
    },
    "LRRangeTest": {
        **_START,
        "lr_range_test_min_lr": _per_group,
        "lr_range_test_step_size": _size,
        "lr_range_test_step_rate": _amount,
        "lr_range_test_staircase": flag,
    },
}


def _arguments_of(cls: type) -> dict[str, Parser]:
    return dict.fromkeys(list(inspect.signature(cls).parameters)[1:], _any_value)


def _lower(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {value!r}.")
    return {str(key).strip().lower(): item for key, item in value.items()}


def _split(name: str, value: Any, types: Iterable[str]) -> tuple[str, dict[str, Any]]:
    """The type, and the parameters as they are given."""
    section = _lower(name, value)
    section = {key: item for key, item in section.items() if item is not None}
    if others := sorted(section.keys() - {"type", "params"}):
        raise ValueError(f"{name} cannot hold {others[0]!r}, only 'type' and 'params'. Move it into 'params'.")
    if nearest := _REMOVED.get(str(section.get("type")).strip().lower()):
        raise ValueError(
            f"{name}.type={section['type']!r} is not available: DeepSpeed removed it. Write {nearest!r}, and leave out "
            "the parameters of the compression, such as cuda_aware and freeze_step."
        )
    return choice(f"{name}.type", section.get("type"), types), _lower(f"{name}.params", section.get("params", {}))


def _parsed(name: str, kind: str, given: dict[str, Any], parsers: dict[str, Parser]) -> Section:
    spellings = {key.lower(): key for key in parsers}
    params, deferred = {}, set()
    for key, value in given.items():
        if key not in spellings:
            if value is None:
                continue
            hint = " Use gradient_clipping." if key == "max_grad_norm" else suggest(key, spellings)
            raise ValueError(f"{name}.params cannot hold {key!r}.{hint} {kind} takes: {', '.join(parsers)}.")
        if value is None or str(value).strip().lower() == "auto":
            deferred.add(spellings[key])
        else:
            params[spellings[key]] = parsers[spellings[key]](f"{name}.params.{key}", value)
    return Section(kind, params, frozenset(deferred))


def read_optimizer(name: str, value: Any) -> Section:
    kind, given = _split(name, value, [*TORCH_OPTIMIZERS, *MODULES_ONLY])
    if kind in MODULES_ONLY:
        return _parsed(name, kind, given, dict.fromkeys(given, _any_value))
    parsers = _arguments_of(TORCH_OPTIMIZERS[kind]) | {"lr": _amount}
    if kind in ("Adam", "AdamW"):
        parsers |= dict.fromkeys(ADAM_SWITCHES, flag)
    section = _parsed(name, kind, given, parsers)
    try:  # torch checks the values
        arguments = {key: value for key, value in section.params.items() if key not in ADAM_SWITCHES}
        TORCH_OPTIMIZERS[kind]([torch.empty(0)], **arguments)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise ValueError(f"{name}.params={section.params} is not valid for {kind}: {error}") from None
    return section


def read_scheduler(name: str, value: Any) -> Section:
    kind, given = _split(name, value, [*DEEPSPEED_SCHEDULERS, *TORCH_SCHEDULERS])
    return _parsed(name, kind, given, DEEPSPEED_SCHEDULERS.get(kind) or _arguments_of(TORCH_SCHEDULERS[kind]))
