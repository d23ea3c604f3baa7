"""The hooks on the user's modules that make weights appear when they are used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoke_lightning.core.shards import Shard
from stoke_lightning.strategies.units import guards
from stoke_lightning.strategies.units.audit import Audit
from stoke_lightning.strategies.units.evaluation import Evaluation
from stoke_lightning.strategies.units.unit import Unit


class _Parameters(dict[str, Any]):
    """A module's `_parameters`. Only attribute access looks a name up; `parameters()` and `state_dict()` iterate."""

    def __init__(self, module: nn.Module, on_access: Callable[[], None]) -> None:
        super().__init__(module._parameters)
        self._attributes, self._on_access = vars(module), on_access

    def __getitem__(self, name: str) -> Any:
        self._on_access()
        return self._attributes.get(name, self.get(name))

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class _BlockParameters(_Parameters):
    def __init__(self, module: nn.Module, readers: dict[str, Callable[[], Tensor]]) -> None:
        super().__init__(module, lambda: None)
        self._shards, self._readers = dict(self.items()), readers

    def __getitem__(self, name: str) -> Any:
        """`full_weights` registers other parameters for a while."""
        is_shard = name in self._readers and self.get(name) is self._shards[name]
        return self._readers[name]() if is_shard else self.get(name)


class Calls:
    def __init__(self, units: dict[nn.Module, Unit], shards: dict[Tensor, Shard], audit: Audit) -> None:
        """The first of `units` is the root."""
        self.evaluation: Evaluation | None = None
        # Set during a training step. The root is gathered at its first use, so that it has the changes made before.
        self.open_root: Callable[[], None] | None = None
        self.allows_state_dict = False
        self._units, self._shards, self._audit = units, shards, audit
        self._root = next(iter(units.values()))
        self._hooks = ExitStack()
        # For each call of a block that has not returned, whether it placed the weights.
        self._opened: list[bool] = []

    def install(self) -> None:
        for number, (block, unit) in enumerate(self._units.items()):
            owners: dict[nn.Module, dict[str, Tensor]] = {}
            for param, slots in unit.slots.items():
                for module, name in slots:
                    owners.setdefault(module, {})[name] = param
            for module, params in owners.items():
                shards = {name: self._shards[param] for name, param in params.items()}
                guards.guard_state_dict(module, shards, lambda: self.allows_state_dict, self._hooks)
                if unit is self._root:
                    self._hook(module, partial(self._enter_owner, params), partial(self._leave_owner, params))
                    module._parameters = _Parameters(module, self._use_root)
                    self._hooks.callback(_make_plain, module)
            if unit is not self._root:
                self._hook(block, partial(self._enter_block, number, unit), partial(self._leave_block, unit))

    @contextmanager
    def reading_blocks(self) -> Iterator[None]:
        """For an evaluation: a block's `layer.weight` is whole outside that block's call too."""
        owners: dict[nn.Module, dict[str, Callable[[], Tensor]]] = {}
        for unit in (unit for unit in self._units.values() if unit is not self._root):
            for param, slots in unit.slots.items():
                for module, name in slots:
                    owners.setdefault(module, {})[name] = partial(self._read, unit, param)
        for module, readers in owners.items():
            module._parameters = _BlockParameters(module, readers)
        try:
            yield
        finally:
            for module in owners:
                _make_plain(module)

    @torch.compiler.disable
    def _read(self, unit: Unit, param: Tensor) -> Tensor:
        if self.evaluation is None or not self.evaluation.fetch(unit):
            return param
        assert unit.placed is not None
        weight = unit.placed[param]
        unit.unplace()
        return weight

    def remove(self) -> None:
        self._hooks.close()

    def _hook(self, module: nn.Module, before: Callable[..., None], after: Callable[..., Any]) -> None:
        def enter(called: nn.Module, _: Any) -> None:
            if called is not module:
                raise guards.copied_module_error(called)
            before(module)

        def leave(called: nn.Module, _: Any, output: Any) -> Any:
            return after(module, output) if called is module else output

        # Outermost, since the user's own hooks may read the weights.
        self._hooks.enter_context(module.register_forward_pre_hook(torch.compiler.disable(enter), prepend=True))
        self._hooks.enter_context(module.register_forward_hook(torch.compiler.disable(leave), always_call=True))

    def _use_root(self) -> None:
        if self._root.placed is None and self.open_root is not None:
            self.open_root()

    def _enter_block(self, number: int, unit: Unit, block: nn.Module) -> None:
        self._opened.append(False)
        if unit.placed is None:
            self._use_root()
            if self._root.placed is None or not (self.evaluation is None or self.evaluation.fetch(unit)):
                raise guards.outside_a_step_error(block)
            if self.evaluation is None:
                self._audit.note_call(number)
                unit.open([param for param in unit.slots if param.requires_grad])
            self._opened[-1] = True

    def _leave_block(self, unit: Unit, block: nn.Module, output: Any) -> Any:
        opened = self._opened.pop()
        if output is not None and unit.placed is not None:
            self._audit.compare(unit.placed)
        if opened and self.evaluation is None:
            return unit.close(output)
        if opened:
            unit.unplace()
        return output

    def _enter_owner(self, params: dict[str, Tensor], module: nn.Module) -> None:
        """The root is gathered once, and a weight may be frozen for one call within the step."""
        self._use_root()
        if self._root.placed is None:
            raise guards.outside_a_step_error(module)
        vars(module).update({name: self._root.placed[p].detach() for name, p in params.items() if not p.requires_grad})

    def _leave_owner(self, params: dict[str, Tensor], module: nn.Module, output: Any) -> None:
        if (weights := self._root.placed) is not None:
            vars(module).update({name: weights[param] for name, param in params.items()})
            if output is not None:
                self._audit.compare({param: weights[param] for param in params.values()})

    @contextmanager
    def paused(self) -> Iterator[None]:
        """With no hook left on the module, it can be copied and pickled."""
        placed = {unit: unit.placed for unit in self._units.values() if unit.placed is not None}
        for unit in placed:
            unit.unplace()
        self.remove()
        try:
            yield
        finally:
            self.install()
            for unit, weights in placed.items():
                unit.place(weights)


def _make_plain(module: nn.Module) -> None:
    module._parameters = dict(module._parameters.items())
