"""Splitting a block's arguments along the sequence, and joining its results.

Within the block, gradients are as many times too large as there are ranks. So the gradient of a weight is the mean
over ranks, as in data parallelism, and the engine's reduction needs to know nothing of this.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only, tree_unflatten

from stoke_lightning.distributed.mesh import Axis
from stoke_lightning.engines.mesh.collectives import Join, Share, Split

# transformers turns causal masking off for a single query.
LEAST_POSITIONS = 2
# A compiled graph would hide these nodes from `depends_on_a_part`.
_split, _join = torch.compiler.disable(Split.apply), torch.compiler.disable(Join.apply)


class Arguments:
    """Those of one call, with each tensor under a name such as "position_embeddings[0]"."""

    def __init__(self, positional: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        names = [*positional[: len(args)], *(f"args[{index}]" for index in range(len(positional), len(args)))]
        self._positional, self._count = positional, len(args)
        found, self._tree = tree_flatten_with_path(dict(zip(names, args, strict=True)) | kwargs)
        self.leaves = {f"{path[0].key}{keystr(path[1:])}": leaf for path, leaf in found}  # type: ignore[attr-defined]
        self.tensors = {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        floating = (name for name, tensor in self.tensors.items() if tensor.is_floating_point() and tensor.ndim > 2)
        # The name of the hidden states.
        self.hidden = next(floating, None)

    def call(self, function: Callable[..., Any], replaced: dict[str, Any]) -> Any:
        named = [*tree_unflatten([*(self.leaves | replaced).values()], self._tree).items()]
        return function(*(value for _, value in named[: self._count]), **dict(named[self._count :]))

    def replacing(self, replaced: dict[str, Any]) -> "Arguments":
        return self.call(lambda *args, **kwargs: Arguments(self._positional, args, kwargs), replaced)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind are split alike. A flag may choose other code, with other weights."""
        flags = ((name, leaf) for name, leaf in self.leaves.items() if isinstance(leaf, (bool, str)))
        return *flags, *((name, tensor.ndim) for name, tensor in self.tensors.items() if not _is_mask(name))


def positional_names(block: nn.Module) -> list[str]:
    arguments = [*inspect.signature(type(block).forward).parameters.values()][1:]
    return [each.name for each in arguments if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _is_mask(name: str) -> bool:
    return "mask" in name or "bias" in name


class Cuts(NamedTuple):
    """The dimension of the sequence in the hidden states, and in each argument that has one and is no mask."""

    dim: int
    dims: dict[str, int]

    @classmethod
    def of(cls, block: nn.Module, arguments: Arguments, length: int) -> "Cuts":
        """A guess from the shapes, which the trial of the block checks."""
        shape = () if arguments.hidden is None else arguments.tensors[arguments.hidden].shape
        is_first = any(getattr(module, "batch_first", True) is False for module in block.modules())
        if not (found := [dim for dim in ((0, 1) if is_first else (1, 0)) if shape[dim : dim + 1] == (length,)]):
            raise RuntimeError(f"Its attention has {length} queries, and its input has the shape {tuple(shape)}.")
        dims = {}
        for name, tensor in arguments.tensors.items():
            is_table = tensor.ndim == 2 and tensor.is_floating_point()  # of positions by features
            fitting = [dim for dim, size in enumerate(tensor.shape) if size == length]
            if fitting and not _is_mask(name):
                dims[name] = found[0] if found[0] in fitting and not is_table else fitting[0]
        return cls(found[0], dims)


def call_in_parts(
    axis: Axis, cuts: Cuts, arguments: Arguments, forward: Callable[[Sequence[int] | None], Callable[..., Any]]
) -> Any:
    """`forward(sizes)` gives the block's `forward` for parts of those lengths, or for a sequence too short to split."""
    assert arguments.hidden is not None
    length = arguments.tensors[arguments.hidden].shape[cuts.dim]
    if length < LEAST_POSITIONS * axis.size:
        return arguments.call(forward(None), {})
    sizes, parts = [length // axis.size + (place < length % axis.size) for place in range(axis.size)], {}
    for name, tensor in arguments.tensors.items():
        if (dim := cuts.dims.get(name)) is None:
            parts[name] = Share.apply(tensor, axis, 1 / axis.size) if tensor.requires_grad else tensor
        elif tensor.shape[dim] == length:
            parts[name] = _split(tensor, axis, dim, sizes, 1 / axis.size)
        else:
            raise RuntimeError(
                f"Context parallelism splits the argument {name} along its dimension {dim}, which had the sequence's "
                f"length in the first batch. Now it has the shape {tuple(tensor.shape)}, beside {length} positions."
            )

    def join(part: Tensor) -> Tensor:
        is_part = part.ndim > 2 and part.shape[cuts.dim] == sizes[axis.place]
        return _join(part, axis, cuts.dim, sizes, axis.size) if is_part else part

    return tree_map_only(Tensor, join, arguments.call(forward(sizes), parts))
