"""Which parameter each number stands for in an optimizer's state dict, if the checkpoint has no names for them.

torch numbers an optimizer's parameters in the order of its groups. The single files of Lightning's `fsdp` and
`ModelParallelStrategy` have their positions in `module.parameters()` instead, and do not say so.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# Before 1.6, torch numbered parameters by their addresses.
_LOWEST_ADDRESS = 2**24


def follows_the_module(
    checkpoint: Mapping[str, Any], shapes: Mapping[str, torch.Size], groups: Sequence[Sequence[Sequence[str]]]
) -> bool:
    """`shapes` has the module's parameters in its order, and `groups` has the names in each live optimizer's groups."""
    states, names = checkpoint["optimizer_states"], list(shapes)
    numbers = [[number for group in its.get("param_groups", ()) for number in group["params"]] for its in states]
    if not all(type(number) is int and number < _LOWEST_ADDRESS for its in numbers for number in its):
        return False
    # torch's own state dict lists the modules, and so shows FSDP's wrappers. `ModelParallelStrategy` drops that list.
    modules = getattr(checkpoint.get("state_dict"), "_metadata", None)
    if modules is not None and not any("_fsdp_wrapped_module" in name for name in modules):
        return False
    # torch skips a number only for a parameter that a group has twice.
    if modules is not None or any(its != [*range(len(its))] and len({*its}) == len(its) for its in numbers):
        if (highest := max((number for its in numbers for number in its), default=-1)) >= len(names):
            raise ValueError(
                f"The checkpoint's optimizer has parameter {highest} of its module, and this module has only "
                f"{len(names)}. Build the same module, or load only the weights."
            )
        return True
    verdicts = {_by_evidence(state, shapes, its) for state, its in zip(states, groups, strict=True)} - {None}
    return verdicts == {True}


def _by_evidence(
    saved: Mapping[str, Any], shapes: Mapping[str, torch.Size], groups: Sequence[Sequence[str]]
) -> bool | None:
    """For numbers that count up from 0, as they may either way. None if it makes no difference."""
    in_module, in_optimizer = list(shapes), [name for group in groups for name in group]
    state = {number: entry for number, entry in saved.get("state", {}).items() if type(number) is int}
    saved_groups = [group["params"] for group in saved.get("param_groups", ())]
    if [*map(len, saved_groups)] != [*map(len, groups)] or len(in_optimizer) > len(in_module):
        return None  # and loading says what differs
    if all(in_module[number] == in_optimizer[number] for number in state):
        return None
    if [{in_module[number] for number in group} for group in saved_groups] != [*map(set, groups)]:
        return False

    def fits(names: list[str]) -> bool:
        """Factored and quantized moments have other shapes in any case, so one that fits is enough."""
        for number, entry in state.items():
            found = [value.shape for value in entry.values() if isinstance(value, Tensor) and value.dim()]
            if found and shapes[names[number]] not in found:
                return False
        return True

    if fits(in_module) != fits(in_optimizer):
        return fits(in_module)
    # An optimizer makes its entries in the order of its groups, and renumbering them keeps that order.
    if [*state] == sorted(state):
        return False
    renumbered = dict.fromkeys(in_module[number] for number in state)
    if [*renumbered] == [name for name in in_optimizer if name in renumbered]:
        return True
    raise ValueError(
        "The checkpoint does not show whether its optimizer's state is in the order of the optimizer or, as from "
        "Lightning's fsdp and ModelParallelStrategy, in that of the module, and here those differ. In "
        "`on_load_checkpoint`, name the parameters in the right order: "
        "checkpoint['stoke'] = {'version': 2, 'optimizer_parameters': [names]}."
    )
