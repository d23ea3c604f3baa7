"""The names of Lightning's registry with `stoke_` in front, where they are not those of our strategies already."""

from typing import Any

_START_METHODS = {"ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork", "ddp_notebook": "fork"}
_FIND_UNUSED = {"": None, "_find_unused_parameters_true": True, "_find_unused_parameters_false": False}

# The strategy that each stands for, and its settings.
ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "stoke_single_device": ("stoke_single", {}),
    **{
        f"stoke_{name}{ending}": ("stoke_ddp", {"start_method": method, "find_unused_parameters": finds})
        for name, method in _START_METHODS.items()
        for ending, finds in _FIND_UNUSED.items()
        if name + ending != "ddp"
    },
    "stoke_fsdp_cpu_offload": ("stoke_fsdp", {"cpu_offload": True}),
    **{f"stoke_deepspeed_stage_{stage}": (f"stoke_deepspeed_zero{stage}", {}) for stage in (1, 2, 3)},
    "stoke_deepspeed_stage_2_offload": ("stoke_deepspeed_zero2", {"offload_optimizer": "cpu"}),
    "stoke_deepspeed_stage_3_offload": (
        "stoke_deepspeed_zero3",
        {"offload_optimizer": "cpu", "offload_parameters": "cpu"},
    ),
}
WITHOUT_MEANING = {
    "stoke_auto": "a Stoke strategy is chosen by name. Use 'stoke_ddp', which runs on one device or on several",
    "stoke_deepspeed_stage_3_offload_nvme": (
        "NVMe offload works only inside DeepSpeed's own optimizer step. Use 'stoke_deepspeed_stage_3_offload'"
    ),
    **dict.fromkeys(
        ("stoke_single_xla", "stoke_single_tpu"),
        "one strategy runs on any number of XLA's devices. Use 'stoke_xla' with devices=1",
    ),
    "stoke_xla_debug": "torch-xla reads that from the environment. Use 'stoke_xla', and set PT_XLA_DEBUG=1",
}
