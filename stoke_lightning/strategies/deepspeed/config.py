"""A DeepSpeed config: reading it, and checking it against the Trainer. Nothing here imports DeepSpeed."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stoke_lightning._settings import choice, flag, integer, number, positive, suggest, text

Parser = Callable[[str, Any], Any]
Schema = Mapping[str, "Parser | Schema"]

_count, _size = partial(integer, least=0), partial(integer, least=1)
_NO_NVME = "NVMe offload works only inside DeepSpeed's own optimizer step, which this strategy does not take"


def offload_device(name: str, value: Any) -> str:
    if str(value).strip().lower() == "nvme":
        raise ValueError(f"{name}={value!r} is not available: {_NO_NVME}. Pass 'cpu'.")
    return choice(name, value, ("none", "cpu"))


_OFFLOAD: Schema = {"device": offload_device, "pin_memory": flag}
STAGE_3_SIZES = ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
_SCHEMA: Schema = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), _size),
    "gradient_clipping": lambda name, value: number(name, value, "a number from 0 up", lambda x: 0 <= x < math.inf),
    "steps_per_print": _size,
    "communication_data_type": partial(choice, options=("fp32", "fp16", "bf16")),
    "prescale_gradients": flag,
    "gradient_predivide_factor": positive,
    "dump_state": flag,
    "fp16": {
        "enabled": flag,
        "loss_scale": lambda name, value: number(name, value, "a number from 0 up", lambda x: 0 <= x < math.inf),
        "initial_scale_power": partial(integer, least=0, most=127),
        "loss_scale_window": _size,
        "hysteresis": _size,
        "min_loss_scale": positive,
    },
    "bf16": {"enabled": flag},
    "zero_optimization": {
        "stage": partial(integer, least=0, most=3),
        **dict.fromkeys(("contiguous_gradients", "overlap_comm", "reduce_scatter", "round_robin_gradients"), flag),
        **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"), _size),
        **{f"stage3_{name}": _count for name in (*STAGE_3_SIZES, "model_persistence_threshold")},
        "offload_optimizer": _OFFLOAD,
        "offload_param": _OFFLOAD,
    },
    "activation_checkpointing": {
        **dict.fromkeys(("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization"), flag),
        **dict.fromkeys(("synchronize_checkpoint_boundary", "profile"), flag),
        "number_checkpoints": _size,
    },
    "flops_profiler": {
        **dict.fromkeys(("enabled", "detailed"), flag),
        "profile_step": _count,
        "module_depth": partial(integer, least=-1),
        "top_modules": _size,
        "output_file": text,
    },
}
# Keys that are accepted only with the value that describes what happens anyway.
_FIXED = {
    "wall_clock_breakdown": (False, "use Trainer(profiler='simple')"),
    "sparse_gradients": (False, "use strategy='stoke_oss'"),
    "zero_allow_untested_optimizer": (True, "any optimizer that works element by element is taken"),
    "zero_force_ds_cpu_optimizer": (False, "your own optimizer is used with offload too"),
    "zero_optimization.allgather_partitions": (True, "weights always travel by all-gather"),
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": (True, "checkpoints always hold whole weights"),
    "fp16.auto_cast": (True, "inputs are always cast"),
    "fp16.consecutive_hysteresis": (False, "overflows are counted from the last growth of the scale"),
}
_REFUSED = {
    "optimizer": "`configure_optimizers` gives the optimizer",
    "scheduler": "`configure_optimizers` gives the scheduler",
    "aio": _NO_NVME,
    "progressive_layer_drop": "DeepSpeed removed it",
    "amp": "use precision='stoke_apex'",
    "torch_autocast": "use precision='stoke_amp' or 'stoke_bf16'",
    **dict.fromkeys(("tensorboard", "wandb", "csv_monitor", "comet"), "use the Trainer's loggers"),
}


def read_config(source: Any) -> dict[str, Any]:
    """From a dict or a JSON file, with typed values and lower-case keys. "auto" and null leave a key out."""
    if isinstance(source, (str, Path)):
        try:
            # From bytes, `json` recognises a byte order mark and UTF-16.
            source = json.loads(Path(source).read_bytes(), object_pairs_hook=_without_repeats)
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"The DeepSpeed config {str(source)!r} cannot be read as JSON: {error}") from error
    return _parse({} if source is None else source, _SCHEMA, "")


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip().lower()) in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[name] = value
    return found


def _parse(section: Any, schema: Schema, prefix: str) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise ValueError(f"The DeepSpeed config{prefix and ' key '}{prefix[:-1]} must be a dict, not {section!r}.")
    parsed = {}
    for key, value in _without_repeats(list(section.items())).items():
        path = prefix + key
        if value is None or (isinstance(value, str) and value.strip().lower() == "auto"):
            continue
        if key in schema:
            rule = schema[key]
            parsed[key] = _parse(value, rule, f"{path}.") if isinstance(rule, Mapping) else rule(path, value)
        elif path in _FIXED:
            if flag(path, value) != _FIXED[path][0]:
                raise ValueError(f"The DeepSpeed config cannot have {path}={value!r}: {_FIXED[path][1]}.")
        elif not (isinstance(value, Mapping) and str(value.get("enabled")).strip().lower() == "false"):
            hint = f": {_REFUSED[path]}. Remove it." if path in _REFUSED else f".{suggest(key, schema)}"
            raise ValueError(f"The DeepSpeed config cannot hold {path!r}{hint} It takes: {', '.join(schema)}.")
    return parsed


def agree(section: dict[str, Any], key: str, value: Any, other: str) -> None:
    """Take a value that was given elsewhere, and refuse a config that says otherwise."""
    if value is not None and section.setdefault(key, value) != value:
        raise ValueError(
            f"The DeepSpeed config has {key}={section[key]!r}, which conflicts with {other}. Make them agree, or write "
            '"auto" in the config.'
        )
