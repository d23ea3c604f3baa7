"""Ways in which code that expects whole weights would go wrong on pieces, with no error."""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from stoke_lightning.core.shards import Shard

_USE_FULL_WEIGHTS = "Do that within `with stoke_lightning.full_weights(module):`, entered on every rank."


def outside_a_step_error(module: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"A {type(module).__name__} was called outside a training or evaluation step, where a rank holds only a piece "
        f"of its weights. {_USE_FULL_WEIGHTS}"
    )


def copied_module_error(module: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"This {type(module).__name__} was copied while it held pieces of its weights. {_USE_FULL_WEIGHTS}"
    )


def changed_while_gathered_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} was changed while it was gathered, so the change would be missed or lost. Change weights through "
        "`parameters()` before the step first uses the model, in a hook between steps, or within "
        "`with stoke_lightning.full_weights(module):`."
    )


def explain(error: BaseException) -> None:
    """torch's own message says only that a size is wrong."""
    if isinstance(error, (RuntimeError, IndexError)) and re.search("size|shape|dimension|allocated|-D", str(error)):
        getattr(error, "add_note", warnings.warn)(
            "This strategy cuts weights up, and a unit's are whole only within its own call. If a weight is used "
            "elsewhere, choose other `units`."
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

    def cut(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, shard in shards.items():
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value.shape == shard.shape != shard.param.shape:
                state[prefix + name] = shard.cut(value)

    until.enter_context(module.register_state_dict_pre_hook(refuse))
    until.enter_context(module.register_load_state_dict_pre_hook(cut))
