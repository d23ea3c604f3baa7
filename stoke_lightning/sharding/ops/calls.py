"""One call of an operator that has sharded tensors among its arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoke_lightning.sharding.values import Content, Recipe, Value, digest
from stoke_lightning.sharding.views import View

_CONSTANTS = (bool, int, float, complex, str, torch.dtype)


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """The schemas of torch's collectives do not say what they write."""
    formals = enumerate(op._schema.arguments)
    return [(index, formal.name) for index, formal in formals if formal.is_write or op.namespace == "c10d"]


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, (list, tuple)) else [value]


def map_leaves(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, kind, item) for item in value)
    return function(value) if isinstance(value, kind) else value


def is_number(tensor: Tensor) -> bool:
    """Whether it is one plain value that the host can read without waiting."""
    return not isinstance(tensor, View) and tensor.ndim == 0 and tensor.is_cpu


class _Operand(NamedTuple):
    content: Content
    shape: torch.Size
    is_written: bool


class Call:
    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self._leaves = _leaves([*args, *kwargs.values()])
        self.tensors: list[Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.views = [tensor for tensor in self.tensors if isinstance(tensor, View)]
        given = [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_arguments(op)]
        self.written: list[Tensor] = [leaf for leaf in _leaves(given) if isinstance(leaf, Tensor)]

    @property
    def written_values(self) -> list[Value]:
        return list(dict.fromkeys(tensor.value for tensor in self.written if isinstance(tensor, View)))

    def is_written(self, tensor: Tensor) -> bool:
        return any(tensor is written for written in self.written)

    def run(self, replace: Callable[[Any], Any], new: Callable[[Tensor], Any] | None = None) -> Any:
        """Run with `replace` applied to each tensor. Written tensors return as given; `new` maps other results."""
        given: dict[int, Tensor] = {}

        def replaced(tensor: Tensor) -> Any:
            other = replace(tensor)
            given[id(other)] = tensor
            return other

        def returned(tensor: Tensor) -> Any:
            if id(tensor) in given and self.is_written(given[id(tensor)]):
                return given[id(tensor)]
            return tensor if new is None else new(tensor)

        args, kwargs = self._mapped(replaced)
        result = self.op(*args, **kwargs)
        if self.op.namespace == "c10d":  # the results are about to be read
            torch.distributed.Work.unbox(_leaves(result)[-1]).wait()
        return map_leaves(returned, Tensor, result)

    def _mapped(self, replace: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        kwargs = {name: map_leaves(replace, Tensor, value) for name, value in self.kwargs.items()}
        return map_leaves(replace, Tensor, tuple(self.args)), kwargs

    def key(self) -> int:
        """A digest that is equal on ranks that make the same call. It ignores plain tensors, except host scalars."""
        parts: list[Any] = [digest(self.op.name())]
        for leaf in self._leaves:
            if isinstance(leaf, View):
                parts.append((leaf.value.name, tuple(leaf.shape), leaf.stride(), leaf.storage_offset()))
            elif isinstance(leaf, Tensor) and is_number(leaf):
                parts.append(digest(leaf.item()))
            elif isinstance(leaf, _CONSTANTS):
                parts.append(digest(leaf))
        return hash(tuple(parts))

    def recipe(self) -> Recipe:
        """How to replay an elementwise call on whole tensors and scalars. It keeps no shard alive."""

        def noted(tensor: Tensor) -> Any:
            if isinstance(tensor, View):
                return _Operand(tensor.value.content, tensor.shape, self.is_written(tensor))
            return tensor.clone()

        op, (args, kwargs) = self.op, self._mapped(noted)

        def compute(whole: Callable[[Content], Tensor]) -> Tensor:
            def filled(operand: _Operand) -> Tensor:
                values = whole(operand.content).view(operand.shape)
                return values.clone() if operand.is_written else values

            given = map_leaves(filled, _Operand, args)
            result = op(*given, **{name: map_leaves(filled, _Operand, value) for name, value in kwargs.items()})
            # A `_foreach` form has a list of one, and returns nothing if it writes.
            flat: Tensor = _leaves(given[0] if result is None else result)[0].reshape(-1)
            return flat

        return compute
