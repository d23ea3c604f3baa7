"""One optimizer's update of the masters, and its way from there to the weights of every rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer

from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.hooks import without_users_hooks
from stoke_lightning.optim.low_bit import LowBitStep
from stoke_lightning.optim.masters import PreciseLoading, on_masters
from stoke_lightning.optim.optimizers import fused, has_elementwise_kernel, is_low_bit, is_torch_elementwise
from stoke_lightning.optim.whole_step import WholeMasters
from stoke_lightning.sharding.shards import Shard


class Update:
    def __init__(self, engine: Engine, optimizer: Optimizer, *, guarded: bool) -> None:
        """`guarded`: whether a step that goes past this object would be wrong."""
        self._engine, self._view, self._optimizer = engine, engine.view, optimizer
        is_elementwise = is_torch_elementwise(optimizer) or has_elementwise_kernel(optimizer)
        self.steps_on_shards = self._view.sharded and is_elementwise
        self._whole = WholeMasters(self._view) if self._view.sharded and not is_elementwise else None
        self._low_bit = LowBitStep(self._view, optimizer) if is_low_bit(optimizer) and not self._view.plain else None
        self._stepping = False
        self._hooks = ExitStack()
        if guarded:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._refuse_bypass))
        if self._view.masters and hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
            loader = PreciseLoading(self._view)
            self._hooks.enter_context(optimizer.register_load_state_dict_pre_hook(loader.note))
            self._hooks.enter_context(optimizer.register_load_state_dict_post_hook(loader.restore))
        # A wrapper may lack them.
        self._before: Any = getattr(optimizer, "_optimizer_step_pre_hooks", None)
        self._after: Any = getattr(optimizer, "_optimizer_step_post_hooks", None)

    def close(self) -> None:
        self._hooks.close()

    @property
    def has_users_hooks(self) -> bool:
        with without_users_hooks([self._before, self._after]) as hooks:
            return any(hooks)

    def run(self, get_ready: Callable[[], None], fuse: bool, kwargs: dict[str, Any]) -> None:
        """`get_ready` is called once the user's last hook has run."""
        optimizer = self._optimizer
        with self._within_hooks(kwargs):
            self._begin()
            get_ready()
            if self._low_bit is not None:
                self._low_bit.run(kwargs)
            else:
                masters = on_masters(self._view, optimizer) if self._whole is None else self._whole.shown_to(optimizer)
                with self._own_hooks_afterwards(), masters, fused(optimizer) if fuse else nullcontext():
                    optimizer.step(**kwargs)
            self._end(syncs_weights=True)

    def run_with_closure(self, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        """The optimizer may change the weights before it calls the closure, as LBFGS does between its calls."""
        optimizer, whole = self._optimizer, self._whole
        assert whole is not None

        def outside() -> Any:
            with whole.paused(optimizer) as has_written:
                self._end(syncs_weights=has_written)
                loss = closure()
                self._begin()
            return loss

        with self._within_hooks(kwargs):
            self._begin()
            with self._own_hooks_afterwards(), whole.shown_to(optimizer):
                loss = optimizer.step(closure=outside, **kwargs)
            self._end(syncs_weights=True)
        return loss

    def _begin(self) -> None:
        self._engine.take_edits()
        if self._view.sharded:
            self._view.ledger.before_write("the optimizer's step")
        self._view.read_weights(self._trained())

    def _end(self, syncs_weights: bool) -> None:
        if syncs_weights:
            self._engine.sync_weights(self._trained())
        if self._view.sharded:
            self._view.ledger.after_write()

    def _trained(self) -> list[Shard]:
        return [shard for shard in self._view.of(self._optimizer) if shard.trains]

    @contextmanager
    def _own_hooks_afterwards(self) -> Iterator[None]:
        """Those of our callbacks edit the masters, which an owner has yet to send back when torch would call them."""
        hooks = dict(self._after or {}) if self._whole is not None else {}
        for key in hooks:
            del self._after[key]
        try:
            yield
        finally:
            if hooks:
                self._after.update(hooks)
        for hook in hooks.values():
            hook(self._optimizer, (self._optimizer,), {})

    @contextmanager
    def _within_hooks(self, kwargs: dict[str, Any]) -> Iterator[None]:
        """The user's step hooks see the parameters, and not the masters."""
        optimizer = self._optimizer
        with without_users_hooks([self._before, self._after]) as (before, after):
            for hook in before:
                if (changed := hook(optimizer, (optimizer,), kwargs)) is not None:
                    kwargs.update(changed[1])
            self._stepping = True
            try:
                yield
            finally:
                self._stepping = False
            for hook in after:
                hook(optimizer, (optimizer,), kwargs)

    def _refuse_bypass(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._stepping:
            raise RuntimeError(
                f"`{type(optimizer).__name__}.step()` was called directly, which skips unscaling, master weights and "
                "sharding. Step the optimizer that `self.optimizers()` returns."
            )
