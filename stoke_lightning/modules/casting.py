"""Running a module on half-precision weights for the length of a run, without losing the originals."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from itertools import chain, pairwise
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.loss import _Loss
from torchmetrics import Metric

from stoke_lightning.modules.quantized import is_quantized_layer

HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Casting:
    """What a precision asks of the weights while a run lasts. The default leaves them alone."""

    weights: torch.dtype | None = None
    masters: bool = True
    keep_batchnorm: bool = False
    outputs: torch.dtype | None = None
    # The type of floating buffers, if not that of the weights.
    buffers: torch.dtype | None = None


def cast_floats(data: Any, dtype: torch.dtype, only: tuple[torch.dtype, ...] | None = None) -> Any:
    """Cast the floating tensors in any nesting of collections and dataclasses, or those of the types in `only`."""

    def cast(tensor: Tensor) -> Tensor:
        wanted = tensor.is_floating_point() if only is None else tensor.dtype in only
        return tensor.to(dtype) if wanted else tensor

    return apply_to_collection(data, Tensor, cast, allow_frozen=True)


def with_edits(precise: Tensor, rounded: Tensor, rounding: torch.dtype) -> Tensor:
    """`precise`, updated with the elements of its `rounded` copy that were changed since the copy was made.

    Code that clamps, prunes or averages weights in place only reaches the copy that forward uses. Values are compared
    because a write through `.data` leaves no other trace.
    """
    rounded = rounded.detach().to(precise.device)
    return torch.where(precise.to(rounding) == rounded, precise, rounded)


def refuse_overlapping_parameters(module: nn.Module, cause: str) -> None:
    """Parameters that are tied only through their memory are untied when each gets new storage."""
    extents = sorted(
        (str(param.device), param.data_ptr(), param.data_ptr() + param.nbytes, name)
        for name, param in module.named_parameters()
        if type(param) is nn.Parameter and param.layout == torch.strided and param.numel()
    )
    for (device, _, end, first), (next_device, start, _, second) in pairwise(extents):
        if device == next_device and start < end:
            raise ValueError(
                f"{first!r} and {second!r} share memory, and {cause} would untie them. Use one `nn.Parameter` in both "
                "places, or strategy='stoke_ddp' with fp32 weights."
            )


class CastModule:
    """Applies a `Casting` to a module. Parameters stay the same objects, so optimizers keep pointing at them."""

    def __init__(self, module: nn.Module, casting: Casting, *, leave_parameters: bool = False) -> None:
        # The type that each cast parameter takes. An engine that shards parameters casts them itself.
        self.types: dict[Tensor, torch.dtype] = {}
        self._boundary = _Boundary(casting.weights, casting.outputs)
        # The weights before the cast. The shard view takes them over as masters.
        self.originals: dict[Tensor, Tensor] = {}
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._forwards: list[tuple[nn.Module, Callable[..., Any] | None]] = []
        # Losses and metrics sum over many elements, which overflows in fp16. They keep their tensors' type.
        self._precise = {inner for m in module.modules() if isinstance(m, (_Loss, Metric)) for inner in m.modules()}
        if casting.weights is not None:
            refuse_overlapping_parameters(module, "half-precision weights")
            self._cast_buffers(module, casting.weights, casting.buffers or casting.weights, casting.keep_batchnorm)
        for param, dtype in () if leave_parameters else self.types.items():
            self.originals[param] = param.data
            param.grad = None
            param.data = param.data.to(dtype)
        if casting.weights is not None or casting.outputs is not None:
            self._cast_calls(module, casting)

    def _cast_buffers(self, root: nn.Module, weights: torch.dtype, dtype: torch.dtype, keep_batchnorm: bool) -> None:
        """Also records in `types` which parameters are to be cast."""
        cast_buffers: dict[Tensor, Tensor] = {}  # a buffer that two modules share stays shared
        for module in root.modules():
            if module in self._precise or (keep_batchnorm and isinstance(module, _BatchNorm)):
                continue
            if is_quantized_layer(module):  # it casts its inputs to a type of its own
                continue
            self.types |= {param: weights for param in module.parameters(recurse=False) if param.is_floating_point()}
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if buffer.is_floating_point():
                    self._buffers.append((module, name, buffer.cpu()))
                    setattr(module, name, cast_buffers.setdefault(buffer, buffer.to(dtype)))
                    if not torch.equal(buffer.isfinite(), cast_buffers[buffer].isfinite()):
                        warnings.warn(
                            f"The buffer {name!r} of {type(module).__name__} has values that are infinite in {dtype}. "
                            "If it is not a mask, use precision='stoke_apex_o1', which leaves it in fp32.",
                            stacklevel=2,
                        )

    def _cast_calls(self, root: nn.Module, casting: Casting) -> None:
        for module in root.modules():
            tensors = chain(module.parameters(), module.buffers())
            types = {self.types.get(tensor, tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
            forward: Callable[..., Any]
            if module in self._precise:
                if not (types and casting.weights is not None and isinstance(module, _Loss)):
                    continue
                forward = partial(_in_full_precision, module.forward)
            elif types if casting.weights is None else casting.weights in types:
                forward = _CastForward(self._boundary, module.forward)
            else:
                continue
            self._forwards.append((module, vars(module).get("forward")))
            module.forward = forward

    def original_buffers(self) -> dict[Tensor, Tensor]:
        """For each cast buffer, what it was before the cast."""
        found = ((getattr(module, name, None), original) for module, name, original in self._buffers)
        return {buffer: original for buffer, original in found if buffer is not None}

    def precise_buffers(self) -> dict[Tensor, Tensor]:
        """For each cast buffer, its current value in its original type."""
        return {
            buffer: with_edits(original, buffer, buffer.dtype)
            if buffer.shape == original.shape
            else buffer.to(original)
            for buffer, original in self.original_buffers().items()
        }

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Temporarily stop casting inputs and outputs, and give the buffers their original types."""
        inside, self._boundary.inside = self._boundary.inside, True
        precise = self.precise_buffers()
        rounded = {buffer: buffer.data for buffer in precise}
        for buffer, value in precise.items():
            buffer.data = value.to(buffer.device)
        try:
            yield
        finally:
            self._boundary.inside = inside
            for buffer, place in rounded.items():
                buffer.data = place.copy_(buffer)

    def undo(self) -> None:
        """Restore the buffers and the calls. The weights come back through the shard view."""
        precise = {buffer: value.to(buffer.device) for buffer, value in self.precise_buffers().items()}
        for module, name, _ in self._buffers:
            if (buffer := getattr(module, name, None)) is not None:
                setattr(module, name, precise[buffer])
        for module, forward in self._forwards:
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward
        self._buffers, self._forwards = [], []


def _in_full_precision(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = cast_floats((args, kwargs), torch.float32, only=HALF_TYPES)
    return forward(*args, **kwargs)


@dataclass
class _Boundary:
    inputs: torch.dtype | None
    outputs: torch.dtype | None
    inside: bool = False


class _CastForward:
    """Casts the inputs and outputs of the outermost module call.

    A training step may call `self(x)`, `self.model(x)` or `self.model.encoder(x)`, so every module that holds cast
    tensors can be the way in. The batch itself is left alone, which keeps targets and the loss in full precision.
    """

    def __init__(self, boundary: _Boundary, forward: Callable[..., Any]) -> None:
        update_wrapper(self, forward, updated=())  # some callers inspect the signature of `forward`
        self.boundary = boundary
        self.forward = forward
        self.outermost = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        boundary = self.boundary
        # Activation checkpointing calls inner modules again during backward, and they must cast as they did before.
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1:
            self.outermost = not boundary.inside
        if boundary.inside or not self.outermost:
            return self.forward(*args, **kwargs)
        if boundary.inputs is not None:
            args, kwargs = cast_floats((args, kwargs), boundary.inputs)
        boundary.inside = True
        try:
            output = self.forward(*args, **kwargs)
        finally:
            boundary.inside = False
        return output if boundary.outputs is None else cast_floats(output, boundary.outputs)
