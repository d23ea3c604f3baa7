"""Ways in which code that expects whole weights would go wrong on pieces, with no error."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from stoke_lightning.core.ranks import Ranks
from stoke_lightning.core.shards import Shard

_USE_FULL_WEIGHTS = "Do that within `with stoke_lightning.full_weights(module):`, entered on every rank."


def outside_a_step_error(module: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"A {type(module).__name__} was called outside a training or evaluation step, where a rank holds only a piece "
        f"of its weights. {_USE_FULL_WEIGHTS}"
    )


def guard_gradients(shards: Iterable[Shard], until: ExitStack) -> None:
    """A gradient that reaches a piece directly would be of that piece alone, and never averaged."""

    def refuse(name: str, _: Tensor) -> None:
        raise RuntimeError(
            f"The loss depends on {name!r} where a rank holds only a piece of it: through `parameters()`, or outside "
            "the call of its unit. Use the weight as an attribute of its module, and choose `units` so that it is used "
            "within its own."
        )

    for shard in shards:
        trains = shard.param.requires_grad
        hook = shard.param.requires_grad_().register_post_accumulate_grad_hook(partial(refuse, shard.name))
        shard.param.requires_grad_(trains)
        until.enter_context(hook)


def guard_state_dict(
    module: nn.Module, shards: dict[str, Shard], allowed: Callable[[], bool], until: ExitStack
) -> None:
    """`state_dict` would give pieces. `load_state_dict` takes whole tensors, and keeps this rank's piece of each."""

    def refuse(*_: Any) -> None:
        if not allowed():
            raise RuntimeError(f"`state_dict` would give this rank's pieces of the weights. {_USE_FULL_WEIGHTS}")

    def cut(owner: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, shard in shards.items():
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value.shape == shard.shape != owner._parameters[name].shape:
                state[prefix + name] = shard.cut(value)

    until.enter_context(module.register_state_dict_pre_hook(refuse))
    until.enter_context(module.register_load_state_dict_pre_hook(cut))


class CallOrder:
    """Ranks that gather different units of one size at the same time would silently mix their weights."""

    _PERIOD = 128

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._digest = self._checked = self._steps = 0

    def note(self, unit_number: int) -> None:
        self._digest = hash((self._digest, unit_number))

    def after_step(self) -> None:
        """A check waits for the device, so it comes after steps 1, 2, 4 and so on, and then now and again."""
        self._steps += 1
        if self._steps % self._PERIOD == 0 or (self._steps < self._PERIOD and self._steps.bit_count() == 1):
            self.check()

    def check(self) -> None:
        if self._digest == self._checked:
            return
        self._checked = self._digest
        if len(set(self._ranks.all_gather_object(self._digest))) > 1:
            raise RuntimeError(
                "Ranks called different units, or in another order, so they gathered wrong weights. Make the same "
                "choices on every rank, or choose `units` that contain the choice."
            )
