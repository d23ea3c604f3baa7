"""The hooks on the user's modules that make weights appear when they are called."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.strategies.units.evaluation import Evaluation
from stoke_lightning.strategies.units.guards import CallOrder, outside_a_step_error
from stoke_lightning.strategies.units.unit import Pass, Unit


class Calls:
    def __init__(self, units: dict[nn.Module, Unit], shared: Pass, order: CallOrder, until: ExitStack) -> None:
        """The first of `units` is the root, which the engine opens."""
        self.evaluation: Evaluation | None = None
        self._units = list(units.values())
        self._root = self._units[0]
        self._pass, self._order = shared, order
        self._paused = False
        # For each call of a block that has not returned, whether it placed the weights.
        self._opened: list[bool] = []

        def hook(module: nn.Module, before: Any, after: Any) -> None:
            # Outermost, since the user's own hooks may read the weights.
            until.enter_context(module.register_forward_pre_hook(torch.compiler.disable(before), prepend=True))
            until.enter_context(module.register_forward_hook(torch.compiler.disable(after), always_call=True))

        for number, (block, unit) in list(enumerate(units.items()))[1:]:
            hook(block, partial(self._enter_block, number), partial(self._leave_block, unit))
        in_root: dict[nn.Module, dict[str, Tensor]] = {}
        for param, slots in self._root.slots.items():
            for module, name in slots:
                in_root.setdefault(module, {})[name] = param
        for module, params in in_root.items():
            hook(module, partial(self._show, params, True), partial(self._show, params, False))

    def _enter_block(self, number: int, block: nn.Module, _: Any) -> None:
        unit = self._units[number]
        self._opened.append(False)
        if self._paused or unit.placed is not None:
            return
        if self._root.placed is None:
            raise outside_a_step_error(block)
        if self.evaluation is not None:
            self.evaluation.fetch(unit)
        else:
            self._order.note(number)
            unit.open([param for param in unit.slots if param.requires_grad])
        self._opened[-1] = True

    def _leave_block(self, unit: Unit, block: nn.Module, _: Any, output: Any) -> Any:
        if not self._opened.pop():
            return output
        if self.evaluation is None:
            return unit.close(output)
        unit.unplace()
        return output

    def _show(self, params: dict[str, Tensor], entering: bool, module: nn.Module, *_: Any) -> None:
        """The root is gathered once, and a weight may be frozen for one call within the step."""
        weights = self._root.placed
        if weights is None:
            if entering and not self._paused:
                raise outside_a_step_error(module)
            return
        for name, param in params.items():
            vars(module)[name] = weights[param].detach() if entering and not param.requires_grad else weights[param]

    @contextmanager
    def paused(self) -> Iterator[None]:
        placed = {unit: unit.placed for unit in self._units if unit.placed is not None}
        for unit in placed:
            unit.unplace()
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            for unit, weights in placed.items():
                unit.place(weights)
