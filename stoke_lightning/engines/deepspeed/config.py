"""A DeepSpeed config: reading it, and checking it against the Trainer. Nothing here imports DeepSpeed."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stoke_lightning.engines.deepspeed.sections import Parser, read_optimizer, read_scheduler
from stoke_lightning.utils.config_files import read_json
from stoke_lightning.utils.settings import choice, flag, integer, number, positive, suggest, text

Schema = Mapping[str, "Parser | Schema"]

_count, _size = partial(integer, least=0), partial(integer, least=1)
_amount = partial(
    number, wanted="a number from 0 up, within fp32", valid=lambda x: x == 0 or 2.0**-126 <= x <= 2.0**127
)
NO_NVME = "NVMe offload works only inside DeepSpeed's own optimizer step, which this strategy does not take"


def offload_device(name: str, value: Any) -> str:
    if _spells(value, "true", "false"):
        return "cpu" if flag(name, value) else "none"
    if str(value).strip().lower() == "nvme":
        raise ValueError(f"{name}={value!r} is not available: {NO_NVME}. Pass 'cpu'.")
    return choice(name, value, ("none", "cpu"))


_OFFLOAD: Schema = {"device": offload_device, "pin_memory": flag}
STAGE_3_SIZES = ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
_SCHEMA: Schema = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), _size),
    "gradient_clipping": _amount,
    "steps_per_print": _size,
    "communication_data_type": partial(choice, options=("fp32", "fp16", "bf16")),
    "prescale_gradients": flag,
    "gradient_predivide_factor": positive,
    "dump_state": flag,
    "optimizer": read_optimizer,
    "scheduler": read_scheduler,
    "fp16": {
        "enabled": flag,
        "loss_scale": _amount,
        "initial_scale_power": partial(integer, least=0, most=127),
        "loss_scale_window": _size,
        "hysteresis": _size,
        "min_loss_scale": _amount,
    },
    "bf16": {"enabled": flag},
    "zero_optimization": {
        "stage": partial(integer, least=0, most=3),
        **dict.fromkeys(("contiguous_gradients", "overlap_comm", "reduce_scatter", "round_robin_gradients"), flag),
        "reduce_bucket_size": _size,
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
# What these ask for happens anyway, or belongs to DeepSpeed's own optimizer step, checkpoints and logs.
_NO_EFFECT = {
    *("wall_clock_breakdown", "memory_breakdown", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("sparse_gradients", "fp16.auto_cast", "fp16.consecutive_hysteresis", "flops_profiler.recompute_fwd_factor"),
    *("checkpoint", "data_types", "bf16.immediate_grad_update"),
    *(
        f"zero_optimization.{key}"
        for key in (
            *("allgather_partitions", "allgather_bucket_size", "ignore_unused_parameters", "sub_group_size"),
            *("stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"),
            *("gather_16bit_weights_on_model_save", "load_from_fp32_weights", "elastic_checkpoint"),
            *("memory_efficient_linear", "cpu_offload_use_pin_memory"),
        )
    ),
    *(
        f"zero_optimization.{section}.{key}"
        for section in ("offload_optimizer", "offload_param")
        for key in (
            "nvme_path",
            "buffer_count",
            "buffer_size",
            "max_in_cpu",
            "fast_init",
            "pipeline_read",
            "pipeline_write",
        )
    ),
}
# Features that are not available. Files list them all the same, with the value that leaves them off.
_OFF = {
    **dict.fromkeys(("zero_optimization.zero_hpz_partition_size", "zero_optimization.offload_optimizer.ratio"), 1),
    **dict.fromkeys(("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads"), False),
    **dict.fromkeys(("bf16.bf16_optimizer_states", "zero_optimization.offload_optimizer.super_offload"), False),
    **{f"zero_optimization.zero_quantized_{what}": False for what in ("weights", "nontrainable_weights", "gradients")},
    **dict.fromkeys(
        ("zero_optimization.legacy_stage1", "zero_optimization.stage3_use_all_reduce_for_fetch_params"), False
    ),
}
# The stages at which the other keys of `zero_optimization` have an effect, besides those named `stage3_...`.
_STAGES = {
    "round_robin_gradients": (1, 2),
    **dict.fromkeys(("contiguous_gradients", "overlap_comm", "reduce_scatter"), (1, 2, 3)),
}
# Other spellings, which DeepSpeed takes too.
_RENAMED = {
    "bfloat16": "bf16",
    "zero_optimization.cpu_offload": "offload_optimizer",
    **dict.fromkeys(("zero_optimization.cpu_offload_param", "zero_optimization.cpu_offload_params"), "offload_param"),
    **{f"zero_optimization.{name}": f"stage3_{name}" for name in (*STAGE_3_SIZES, "model_persistence_threshold")},
}
_REFUSED = {
    "aio": NO_NVME,
    "progressive_layer_drop": "DeepSpeed removed it",
    "amp": "use precision='stoke_apex'",
    "torch_autocast": "use precision='stoke_amp' or 'stoke_bf16'",
    **dict.fromkeys(("tensorboard", "wandb", "csv_monitor", "comet"), "use the Trainer's loggers"),
}


def read_config(source: Any) -> tuple[dict[str, Any], list[str]]:
    """From a dict or a JSON file: typed values under lower-case keys, and the keys that have no effect."""
    if isinstance(source, (str, Path)):
        try:
            source = read_json(Path(source), _without_repeats)
        except (OSError, ValueError) as error:
            raise ValueError(f"The DeepSpeed config {str(source)!r} cannot be read as JSON: {error}") from error
    ignored: list[str] = []
    faults: list[str] = []
    config = _parse({} if source is None else source, _SCHEMA, "", ignored, faults)
    if faults:
        raise ValueError("The DeepSpeed config cannot be used:\n" + "\n".join(f"- {fault}" for fault in faults))
    return config, ignored


def parser_of(section: str, key: str) -> Parser:
    parsers: Any = _SCHEMA[section]
    return parsers[key]


def check_for_stage(config: dict[str, Any], ignored: list[str]) -> None:
    zero = config["zero_optimization"]
    stage = zero["stage"]
    if stage and (config.get("prescale_gradients") or config.get("gradient_predivide_factor", 1) != 1):
        # Stage 1 ignores them, and stage 3 may leave the gradients divided twice.
        raise ValueError(
            f"prescale_gradients and gradient_predivide_factor work at stage 0 only, not {stage}. Remove them."
        )
    for key in list(zero):
        if stage not in _STAGES.get(key, (3,) if key.startswith("stage3_") else (stage,)):
            ignored.append(f"zero_optimization.{key}")
            del zero[key]
    if ignored:
        warnings.warn(f"These keys of the DeepSpeed config have no effect here: {', '.join(ignored)}.", stacklevel=4)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip().lower()) in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[name] = value
    return found


def _spells(value: Any, *words: str) -> bool:
    return str(value).strip().lower() in words


def _parse(section: Any, schema: Schema, prefix: str, ignored: list[str], faults: list[str]) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        faults.append(f"{prefix[:-1] or 'it'} must be a dict, not {section!r}.")
        return {}
    section = _without_repeats(list(section.items()))
    if _spells(section.get("enabled"), "false"):
        return {"enabled": False}
    parsed = {}
    for key, value in section.items():
        if (current := _RENAMED.get(prefix + key, key)) != key and current in section:
            ignored += [] if _spells(value, "false") else [prefix + key]
            continue
        key, path, rule = current, prefix + current, schema.get(current)
        if rule is _OFFLOAD and _spells(value, "true", "false"):
            value = {"device": value}
        if value is None or _spells(value, "auto") or (path == "steps_per_print" and _spells(value, "inf")):
            continue
        if isinstance(rule, Mapping):
            parsed[key] = _parse(value, rule, f"{path}.", ignored, faults)
        elif rule is not None:
            try:
                parsed[key] = rule(path, value)
            except ValueError as error:
                faults.append(str(error))
        elif path in _NO_EFFECT:
            ignored += [] if _spells(value, "false") else [path]
        elif path in _OFF:
            if not _spells(value, str(_OFF[path]).lower(), str(float(_OFF[path]))):
                faults.append(f"{path}={value!r} is not available. Remove it, or write {str(_OFF[path]).lower()}.")
        elif not (isinstance(value, Mapping) and _spells(value.get("enabled"), "false")):
            hint = f": {_REFUSED[path]}. Remove it." if path in _REFUSED else f".{suggest(key, schema)}"
            faults.append(f"it cannot hold {path!r}{hint}")
    return parsed


def agree(section: dict[str, Any], key: str, value: Any, other: str) -> None:
    """Take a value that was given elsewhere, and refuse a config that says otherwise."""
    if value is not None and section.setdefault(key, value) != value:
        raise ValueError(
            f"The DeepSpeed config has {key}={section[key]!r}, which conflicts with {other}. Make them agree, or write "
            '"auto" in the config.'
        )
