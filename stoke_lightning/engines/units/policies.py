"""Choosing modules by one of the policies that torch's first FSDP takes."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn


class Policy:
    """The value of a setting that takes classes, a `ModuleWrapPolicy`, a `CustomPolicy` or a policy function."""

    def __init__(self, setting: str, value: Any) -> None:
        from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy  # slow to import

        self.setting, self._policy = setting, value
        classes = [value] if isinstance(value, type) else value
        if isinstance(classes, (set, frozenset, list, tuple)):
            is_valid = all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in classes)
            self._policy = ModuleWrapPolicy(classes) if is_valid else None
        if not (callable(self._policy) or isinstance(self._policy, CustomPolicy)):
            raise ValueError(
                f"{setting}={value!r} is not valid: pass a set of module classes, or a policy of "
                "torch.distributed.fsdp.wrap. `units` takes names."
            )

    def select(self, root: nn.Module, is_usable: Callable[[nn.Module], bool]) -> list[nn.Module]:
        """The usable modules that torch would wrap, in the order of `modules()`."""
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

        chosen = set()

        def note(module: nn.Module, **overrides: Any) -> nn.Module:
            if overrides:
                raise ValueError(
                    f"{self.setting} gives a {type(module).__name__} its own {list(overrides)}, and all modules share "
                    "the strategy's settings. Have it return True or False."
                )
            chosen.add(module)
            return module

        # It runs any kind of policy as FSDP does, and puts what `note` returns in each chosen module's place.
        apply_activation_checkpointing(root, note, auto_wrap_policy=self._policy)
        found = [module for module in root.modules() if module in chosen and is_usable(module)]
        if not found:  # as one by size does in a small model, which FSDP then takes as a single unit
            warnings.warn(f"{self.setting} chooses none of the modules of {type(root).__name__}.", stacklevel=2)
        return found
