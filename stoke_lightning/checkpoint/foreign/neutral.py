"""Putting what was read from another format together as one of our checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoke_lightning.checkpoint.section import CONVERTED_FROM, FSDP_SCALER, STOCK_SCALER, section_to_write
from stoke_lightning.modules.names import plain_name, with_plain_keys

# Stands for the state of an optimizer that cannot be mapped to the parameters, and holds the reason.
_PROBLEM = "problem"


def unmapped(reason: str) -> dict[str, str]:
    """The weights are still of use, so the error waits until this state is needed."""
    return {_PROBLEM: reason}


def problem_of(state: Mapping[str, Any]) -> str | None:
    return state[_PROBLEM] if state.keys() == {_PROBLEM} else None


def refuse_unmapped(states: Sequence[Mapping[str, Any]]) -> None:
    for state in states:
        if problem := problem_of(state):
            raise ValueError(
                f"The optimizer's state cannot be mapped to the parameters: {problem}. Load the rest with "
                "LoadCheckpointStates, or take the weights with `stoke export` to .safetensors."
            )


def numbered(saved: Mapping[str, Any]) -> tuple[dict[str, Any], list[str] | None]:
    """A state dict that is keyed by parameter names, as torch numbers it, and those names. Any other is unchanged."""
    names = [name for group in saved.get("param_groups", ()) for name in group["params"]]
    if not (names and all(isinstance(name, str) for name in names)):
        return dict(saved), None
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if stray := [name for name in saved.get("state", {}) if name not in numbers]:
        return unmapped(f"{stray[0]!r} has state and is in no parameter group"), None
    groups = [
        {**group, "params": [numbers[name] for name in dict.fromkeys(group["params"])]}
        for group in saved["param_groups"]
    ]
    state = {number: saved["state"][name] for name, number in numbers.items() if name in saved.get("state", {})}
    return {"state": state, "param_groups": groups}, [plain_name(name) for name in numbers]


def as_neutral(
    trainer_state: Mapping[str, Any], weights: dict[str, Any], optimizers: Sequence[Mapping[str, Any]], origin: str
) -> dict[str, Any]:
    checkpoint = {STOCK_SCALER if key == FSDP_SCALER else key: value for key, value in trainer_state.items()}
    checkpoint["state_dict"] = with_plain_keys(weights)
    section = section_to_write(checkpoint)
    section[CONVERTED_FROM] = origin
    if optimizers:
        states, names = zip(*map(numbered, optimizers), strict=True)
        checkpoint["optimizer_states"] = list(states)
        if any(names):
            section["optimizer_parameters"] = [its or [] for its in names]
    return checkpoint
