"""Checking settings at construction. Values may be strings, as they come from configs and environment variables."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from stoke_lightning.utils.omega import without_omegaconf

F = TypeVar("F", bound=Callable[..., None])
# What a class does with a keyword that is not one of its settings. It gets the name, the value and the other keywords.
KeywordRule = Callable[[str, Any, dict[str, Any]], None]

# Settings of the original Stoke and of its engines that have no meaning here, and what replaces them.
_RETIRED = {
    "force_broadcast_object": "optimizer state is always sent tensor by tensor, so leave it out",
    "auto_mpi_discovery": "with mpi4py installed Lightning detects mpirun; to insist, pass plugins=[MPIEnvironment()]",
    "convert_to_sync_batch_norm": "use Trainer(sync_batchnorm=True)",
    "sync_batchnorm": "use Trainer(sync_batchnorm=True)",
    "local_rank": "the launcher sets it, through the LOCAL_RANK environment variable",
    "backend": "use process_group_backend",
    "verbosity": "use log_scale=True, or the StatusReport callback",
    "num_losses": "use scaler_per_loss=True",
    "patch_torch_functions": "use opt_level='O1'",
    "cast_model_type": "use opt_level='O2' or 'O3'",
    "mixed_precision": "use precision='stoke_apex_o2', or compute_dtype",
    "fp32_reduce_scatter": "use reduce_dtype='float32'",
    "move_params_to_cpu": "use cpu_offload=True",
    "move_grads_to_cpu": "use cpu_offload=True",
    "disable_reshard_on_root": "weights outside the units stay gathered until backward ends, so leave it out",
    "clear_autocast_cache": "autocast's cache is always off, so leave it out",
    "force_input_to_fp32": "inputs are cast to the type of the weights, so leave it out",
    "no_broadcast_optim_state": "checkpoints always hold the whole optimizer state, so leave it out",
    "process_group_reduce_scatter": "gradients are reduced in the Trainer's group, so leave it out",
    "compute_device": "use the Trainer's accelerator and devices",
    "devices": "use Trainer(devices=...)",
    "state_dict_device": "use stoke_lightning.full_weights(module, device=...)",
    "state_dict_on_rank_0_only": "a save fetches one tensor at a time, so leave it out",
    "allow_reset_parameters": "build the model in `configure_model` or on the meta device",
    "deferred_batch_norm": "BatchNorm takes the statistics of each chunk; pass chunks=1 for those of the batch",
    "verbose": "use the StatusReport callback",
    "progressive_layer_drop": "DeepSpeed removed it; skip layers in the model, alike on every rank",
    "aio": "it tunes NVMe offload, which is not available; use offload_optimizer='cpu'",
}


def suggest(given: str, known: Iterable[str]) -> str:
    """The closest known names, as a sentence to append to an error."""
    close = difflib.get_close_matches(given.lower(), list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def checked(init: F) -> F:
    """Make a constructor take OmegaConf's containers, and answer an unknown keyword with the settings of its class.

    A class lists rules for the keywords of its counterpart in Lightning as `stock_keywords`.
    """

    @wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        args, kwargs = without_omegaconf(args), without_omegaconf(kwargs)
        known, rules = _settings_of(type(self)), getattr(type(self), "stock_keywords", {})
        for name in [name for name in kwargs if name not in known]:
            if name in rules:
                rules[name](name, kwargs.pop(name), kwargs)
            else:
                retired = name in _RETIRED and not hasattr(self, "state_key")  # only callbacks have a `state_key`
                hint = f" It is retired: {_RETIRED[name]}." if retired else suggest(name, known)
                listing = f"Its settings are: {', '.join(known)}." if known else "It has no settings."
                raise TypeError(f"{type(self).__name__} has no setting {name!r}.{hint} {listing}")
        init(self, *args, **kwargs)

    vars(wrapper)["checked"] = True
    return cast(F, wrapper)


def _settings_of(cls: type) -> list[str]:
    names = []
    for base in cls.__mro__:
        init = vars(base).get("__init__")
        if init is not None and hasattr(init, "checked"):
            parameters = list(inspect.signature(init).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name not in names]
            if all(p.kind is not p.VAR_KEYWORD for p in parameters):
                break
    return names


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    raise ValueError(f"{name}={value!r} is not valid: pass True or False.")


def optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else flag(name, value)


def number(name: str, value: Any, wanted: str, valid: Callable[[float], bool]) -> float:
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        parsed = math.nan
    if math.isnan(parsed) or not valid(parsed):
        raise ValueError(f"{name}={value!r} is not valid: pass {wanted}.")
    return parsed


def positive(name: str, value: Any) -> float:
    return number(name, value, "a finite number above 0", lambda x: 0 < x < math.inf)


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    wanted = f"a whole number from {least}" + (" up" if most == math.inf else f" to {most}")
    return int(number(name, value, wanted, lambda x: least <= x <= most and x.is_integer()))


def norm_order(name: str, value: Any) -> float:
    return number(name, value, "a number above 0, or inf", lambda x: x > 0)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name}={value!r} is not valid: pass a string.")
    return value


def optional_instance(name: str, value: Any, kind: type) -> Any:
    if not (value is None or isinstance(value, kind)):
        raise ValueError(f"{name}={value!r} is not valid: pass an instance of {kind.__name__}.")
    return value


def strings(name: str, value: Any) -> list[str]:
    values = list(value) if isinstance(value, (list, tuple, set)) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError(f"{name}={value!r} is not valid: pass a string or a list of strings.")
    return values


def passed_on(name: str, value: Any, target: Callable[..., Any], reserved: Mapping[str, str]) -> dict[str, Any]:
    """Check a dict of keyword arguments for `target`. `reserved` maps each refused key to the reason."""
    if not isinstance(value, (Mapping, type(None))):
        raise ValueError(f"{name}={value!r} is not valid: pass a dict.")
    free = [key for key in inspect.signature(target).parameters if key not in reserved]
    for key in value or {}:
        if key not in free:
            hint = f": {reserved[key]}." if key in reserved else f".{suggest(str(key), free)}"
            raise ValueError(f"{name} cannot hold {key!r}{hint} It takes: {', '.join(free)}.")
    return dict(value or {})


def optional_dtype(name: str, value: Any, options: Iterable[str]) -> torch.dtype | None:
    if value is None:
        return None
    spelling = str(value).strip().lower().removeprefix("torch.")
    short = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
    return getattr(torch, choice(name, short.get(spelling, spelling), options))


def choice(name: str, value: Any, options: Iterable[str]) -> str:
    """The option that `value` spells, in any letter case."""
    by_spelling = {option.lower(): option for option in options}
    if isinstance(value, str) and value.strip().lower() in by_spelling:
        return by_spelling[value.strip().lower()]
    raise ValueError(f"{name}={value!r} is not valid: pass one of {', '.join(map(repr, by_spelling.values()))}.")
