"""Loading weights from a mapped or deferred source, with as little of it in memory as possible."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from stoke_lightning.modules.pages import release_pages
from stoke_lightning.modules.staging import is_replaceable
from stoke_lightning.modules.unread import can_defer, defer


class ReleasingCopies(TorchFunctionMode):
    """For `load_state_dict`: releases each tensor once it is copied."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.copy_ and len(args) > 1:
            release_pages(args[1])
        return result


class DeferringCopies(TorchFunctionMode):
    """For `load_state_dict`: a weight that is not in memory only notes its source, which nothing may change later."""

    def __init__(self, sources: Iterable[Any]) -> None:
        self._sources = {source for source in sources if isinstance(source, Tensor)}

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_load = function is Tensor.copy_ and len(args) > 1 and args[1] in self._sources
        if is_load and is_replaceable(args[0]) and can_defer(args[0], args[1]):
            return defer(args[0], args[1])
        return function(*args, **(kwargs or {}))
