"""The keywords that Lightning's strategies take, or pass on to torch, and that are no settings of ours.

A value that says what happens here anyway is accepted. Any other is refused, or gets a warning if it only tunes speed
or memory.
"""

import inspect
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from stoke_lightning.engines.deepspeed.config import NO_NVME
from stoke_lightning.utils.settings import KeywordRule


def spelling(value: Any) -> str:
    """One for an enum's member and its name, and for a number or a flag however a config has written it."""
    text = str(getattr(value, "name", value)).strip().lower()
    try:
        return str(float(text))
    except ValueError:
        return text


@dataclass(frozen=True)
class _Fixed:
    # The values that describe what happens here.
    values: tuple[Any, ...]
    way_out: str
    only_tunes: bool = False

    def __call__(self, name: str, value: Any, settings: dict[str, Any]) -> None:
        if spelling(value) in map(spelling, self.values):
            return
        given = f"{name}={value!r}" if len(repr(value)) < 60 else name
        if not self.only_tunes:
            raise ValueError(f"{given} has no meaning here: {self.way_out}.")
        warnings.warn(f"{given} has no effect here: {self.way_out}. Leave it out.", stacklevel=3)


def _tuning(why: str, **defaults: Any) -> dict[str, KeywordRule]:
    return {name: _Fixed((default,), why, only_tunes=True) for name, default in defaults.items()}


def _into_ddp_kwargs(name: str, value: Any, settings: dict[str, Any]) -> None:
    given = settings.get("ddp_kwargs") or {}
    if isinstance(given, Mapping):  # the constructor refuses anything else
        if name in given:
            raise ValueError(f"{name} is given both as a keyword and in ddp_kwargs. Pass one.")
        settings["ddp_kwargs"] = {**given, name: value}


_DEVICES = _Fixed((None,), "pass `accelerator` and `devices` to the Trainer")
_ALL_RANKS = _Fixed((None,), "gradients are averaged over all ranks. For a mesh, pass tensor_parallel")

DDP: dict[str, KeywordRule] = {
    # Which others there are depends on the version of torch.
    **dict.fromkeys(inspect.signature(DistributedDataParallel).parameters.keys() - {"module"}, _into_ddp_kwargs),
    **dict.fromkeys(("device_ids", "output_device"), _DEVICES),
    **dict.fromkeys(("process_group", "device_mesh"), _ALL_RANKS),
    "mixed_precision": _Fixed((None,), "use precision='stoke_apex_o2'"),
    "forward_sync_buffers": _Fixed((None,), "use broadcast_buffers"),
    "model_averaging_period": _Fixed(
        (None,), "all ranks hold the same weights after each step. To send less, raise accumulate_grad_batches"
    ),
}

FSDP: dict[str, KeywordRule] = {
    "process_group": _Fixed((None,), "the strategy makes its own groups. For smaller ones, pass device_mesh"),
    "device_id": _DEVICES,
    **dict.fromkeys(
        ("ignored_modules", "ignored_states"),
        _Fixed((None, [], ()), "all weights are sharded. Leave it out: frozen and tied ones need no exception"),
    ),
    "param_init_fn": _Fixed(
        (None,), "meta tensors take their values from `reset_parameters`, or from stoke_lightning.load_safetensors"
    ),
    **_tuning("backward always prefetches the next unit", backward_prefetch="BACKWARD_PRE"),
    **_tuning("forward prefetches the unit that came next in the last step", forward_prefetch=True),
    **_tuning("a device holds at most two gathered units", limit_all_gathers=True),
    **_tuning("the module always keeps its own parameters", use_orig_params=True),
    **_tuning("all ranks always start from the weights of rank 0", sync_module_states=True),
}

DEEPSPEED: dict[str, KeywordRule] = {
    "remote_device": _Fixed((None, "cpu"), "stage 3 builds the module on the host. Pass staging_dir to choose a disk"),
    **dict.fromkeys(("offload_optimizer_device", "offload_params_device"), _Fixed(("cpu",), f"{NO_NVME}. Pass 'cpu'")),
    "load_full_weights": _Fixed((True, False), "any checkpoint loads at any stage. Leave it out"),
    **_tuning(
        "it tunes NVMe offload, which is not available",
        nvme_path="/local_nvme",
        params_buffer_count=5,
        params_buffer_size=10**8,
        max_in_cpu=10**9,
        optimizer_buffer_count=4,
        block_size=2**20,
        queue_depth=8,
        single_submit=False,
        overlap_events=True,
        thread_count=1,
    ),
    **_tuning("each flat buffer is gathered at once", allgather_partitions=True, allgather_bucket_size=2 * 10**8),
    **_tuning("DeepSpeed's own optimizer step is not taken", sub_group_size=10**12, zero_allow_untested_optimizer=True),
    **_tuning("the RateProfiler callback reports throughput", logging_batch_size_per_gpu="auto"),
    **_tuning("set the level of logging.getLogger('DeepSpeed') yourself", logging_level=logging.WARNING),
}
