"""The hooks on the user's modules that make weights appear when they are used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from stoke_lightning.engines.mesh.attention import is_split_call
from stoke_lightning.engines.units.on_demand import OnDemandGather
from stoke_lightning.engines.units.schedule import Schedule
from stoke_lightning.engines.units.unit import Unit
from stoke_lightning.modules.hooks import ModuleHook


def lone_call_error(unit: Unit) -> RuntimeError:
    return RuntimeError(
        f"Collective mismatch: only some ranks call {unit.label} with gradients. Under tensor or context parallelism "
        "all must. Put other calls under `torch.no_grad()`."
    )


class Calls:
    def __init__(self, units: dict[nn.Module, Unit], schedule: Schedule, on_demand: OnDemandGather) -> None:
        """The first of `units` is the root."""
        # Set during a training step. The root is gathered at its first use, so that it has the changes made before.
        self.open_root: Callable[[], None] | None = None
        self._units, self._schedule, self._on_demand = units, schedule, on_demand
        self._root = next(iter(units.values()))
        self._hooks = ExitStack()
        # For each call that has not returned, whether it placed the weights for itself.
        self._placed: list[bool] = []

    def install(self) -> None:
        owners: dict[nn.Module, list[Tensor]] = {}
        for param, slots in self._root.slots.items():
            for module, _ in slots:
                owners.setdefault(module, []).append(param)
        for module, params in owners.items():
            self._hook(module, partial(self._enter_owner, params), partial(self._leave_owner, params))
        for block, unit in self._units.items():
            unit.watch_modules(self._hooks)
            if unit is not self._root:
                self._hook(block, partial(self._enter_block, unit), partial(self._leave_block, unit))

    def remove(self) -> None:
        self._hooks.close()

    def _hook(self, module: nn.Module, before: Callable[[], None], after: Callable[[Any], Any]) -> None:
        # Outermost, since the user's own hooks may read the weights.
        self._hooks.enter_context(module.register_forward_pre_hook(ModuleHook(lambda *_: before()), prepend=True))
        self._hooks.enter_context(
            module.register_forward_hook(ModuleHook(lambda *call: after(call[-1])), always_call=True)
        )

    def _gather(self, unit: Unit) -> None:
        """Within a training step the engine gathers it, if all ranks call it."""
        if torch._C._are_functorch_transforms_active():  # the engine's memory and autograd nodes cannot be transformed
            with temporarily_clear_interpreter_stack():
                self._on_demand.place(unit, self._on_demand.ask(unit))
            return
        in_step = self._root.is_open or (self.open_root is not None and unit is self._root)
        if in_step and (is_split_call() if unit.split else torch.is_grad_enabled()):
            wanted = [unit] if self._schedule.call(unit.label) else None
            if wanted is None and unit.split:
                raise lone_call_error(unit)
        else:
            wanted, in_step = self._on_demand.ask(unit), in_step and not unit.slicings
        if in_step and wanted == [unit]:
            self.open(unit)
        else:
            self._on_demand.place(unit, wanted)

    def open(self, unit: Unit) -> None:
        if unit is not self._root:
            unit.open([param for param in unit.slots if param.requires_grad])
        elif self.open_root is not None:
            self.open_root()

    def _enter_block(self, unit: Unit) -> None:
        self._placed.append(False)
        if unit.placed is None:
            if self._root.placed is None and self.open_root is not None:
                self._gather(self._root)
                if not self._root.is_open:
                    self._root.unplace()
            self._gather(unit)
            self._placed[-1] = True

    def _leave_block(self, unit: Unit, output: Any) -> Any:
        if self._placed.pop():
            return unit.close(output) if unit.is_open else unit.unplace()
        return None

    def _enter_owner(self, params: list[Tensor]) -> None:
        """The root is gathered once in a step, and a weight may be frozen for one call."""
        root = self._root
        self._placed.append(False)
        if root.placed is None:
            self._gather(root)
            self._placed[-1] = not root.is_open
        weights = root.placed or {}
        for param in (param for param in params if not param.requires_grad and weights[param].requires_grad):
            root.show(param, weights[param].detach())

    def _leave_owner(self, params: list[Tensor], output: Any) -> None:
        if self._placed.pop():
            self._root.unplace()
        for param in (param for param in params if not param.requires_grad):
            if (weights := self._root.placed) is not None:
                self._root.show(param, weights[param])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """With no hook left on the module, and no weight placed."""
        placed = {unit: (unit.placed, unit.is_open) for unit in self._units.values() if unit.placed is not None}
        for unit in placed:
            unit.unplace()
        self.remove()
        try:
            yield
        finally:
            self.install()
            for unit, (weights, is_open) in placed.items():
                unit.place(weights)
                unit.is_open = is_open
