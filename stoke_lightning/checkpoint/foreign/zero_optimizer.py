"""The state that an optimizer kept for ZeRO's flat partitions, as that of the user's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from stoke_lightning.checkpoint.foreign.neutral import unmapped
from stoke_lightning.checkpoint.foreign.zero_partitions import Slot
from stoke_lightning.checkpoint.section import NotACheckpoint


def by_parameter(
    saved: Sequence[Any], buffers: Sequence[Sequence[Slot]], lengths: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """`saved` has each rank's state dict, and `lengths` has each buffer's by rank. The result is keyed by name."""
    if not all(isinstance(its, Mapping) and {"state", "param_groups"} <= its.keys() for its in saved):
        return unmapped("it was saved without its parameter groups, as with `elastic_checkpoint`")
    groups = saved[0]["param_groups"]
    if [index for group in groups for index in group["params"]] != list(range(len(buffers))):
        return unmapped("its parameter groups are not those of the master weights")
    _same_everywhere("parameter groups", [its["param_groups"] for its in saved])
    state: dict[str, dict[str, Any]] = {}
    for index, slots in enumerate(buffers):
        entries = [its["state"].get(index, {}) for its in saved]
        for key in _same_everywhere("optimizer state", [list(entry) for entry in entries]):
            values = [entry[key] for entry in entries]
            if key != "step" and _is_elementwise(values, lengths[index]):
                found = [slot.within(values) for slot in slots]
            elif key == "step" or (_is_number(values[0]) and _agree(values)):
                # A copy for each, since optimizers count in place.
                found = [_own(_same_everywhere("step count", values)) for _ in slots]
            else:
                return unmapped(f"its entry {key!r} describes a rank's flat partition, and not each element of it")
            for slot, value in zip(slots, found, strict=True):
                state.setdefault(slot.name, {})[key] = value
    named = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [slot.name for index in group["params"] for slot in buffers[index]]}
        for group in groups
    ]
    return {"state": state, "param_groups": named}


def _is_elementwise(values: Sequence[Any], lengths: Sequence[int]) -> bool:
    """The masters may have been saved without the padding at their end, which the moments keep."""
    if not all(isinstance(value, Tensor) and value.dim() == 1 and value.is_floating_point() for value in values):
        return False
    size = len(values[0])
    is_even = all(len(value) == size for value in values) and size >= max(lengths)
    return is_even and size * len(values) - sum(lengths) < 2 * len(values)


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.dim() == 0)


def _own(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _agree(values: Sequence[Any]) -> bool:
    plain = tree_map_only(Tensor, Tensor.tolist, list(values))
    return all(repr(value) == repr(plain[0]) for value in plain)


def _same_everywhere(what: str, values: Sequence[Any]) -> Any:
    """DeepSpeed overwrites a folder file by file, so a kill can leave files of two saves."""
    if not _agree(values):
        raise NotACheckpoint(f"its ranks differ in their {what}, so their files are from different saves")
    return values[0]


def loss_scale(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """A dynamic one, as torch's `GradScaler` saves it, and with the overflows that hysteresis has `forgiven`."""
    scaler = vars(saved["loss_scaler"]) if "loss_scaler" in saved else {}
    if "last_overflow_iter" not in scaler:
        return None
    return {
        "scale": float(scaler["cur_scale"]),
        "growth_factor": float(scaler["scale_factor"]),
        "backoff_factor": 1 / scaler["scale_factor"],
        "growth_interval": scaler["scale_window"],
        "_growth_tracker": (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"],
        "forgiven": scaler["delayed_shift"] - scaler["cur_hysteresis"],
    }
