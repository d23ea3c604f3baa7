"""One stage of the pipeline, as FairScale's worker thread runs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

from stoke_lightning.engines.pipe.layout import Layout

# A module's dict of parameters or of buffers, a key of it, and a tensor.
Slot = tuple[dict[str, Any], str, Tensor]


class ThreadState:
    """What torch keeps for each thread. FairScale carries only the grad mode over to its workers."""

    def __init__(self, device_type: str) -> None:
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._autocast = (
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            torch.is_autocast_cache_enabled(),
        )
        self._modes = _python_dispatch._get_current_dispatch_mode_stack()  # such as a count of FLOPs

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            stack.enter_context(torch.autocast(*self._autocast))
            for mode in self._modes:
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode)
            yield


def tensors_of(data: Any, source: str) -> tuple[Tensor, ...]:
    """Those of a value that FairScale can carry."""
    tensors = data if type(data) is tuple else (data,)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        kinds = ", ".join(type(tensor).__name__ for tensor in tensors)
        raise TypeError(f"strategy='stoke_pipe' passes on a tensor or a tuple of tensors, and {source} is: {kinds}.")
    if any(tensor.is_complex() for tensor in tensors):  # FairScale would detach it
        raise TypeError(f"strategy='stoke_pipe' cannot pass on complex tensors, as in {source}. Use `view_as_real`.")
    return tensors


class Stage(nn.Module):
    """Its layers are not registered as children, so FairScale neither moves them nor refuses their ties."""

    _state: ThreadState

    def __init__(self, layout: Layout, index: int) -> None:
        super().__init__()
        self._layers, self._device = layout.stages[index], layout.devices[index]
        self._source = f"the output of layer {sum(layout.balance[: index + 1]) - 1} of {layout.name!r}"
        self._inner = list({id(module): module for layer in self._layers for module in layer.modules()}.values())
        self._borrowed: list[Slot] = [
            (module._parameters, key, param)
            for module in self._inner
            for key, param in module._parameters.items()
            if param is not None and layout.homes[param] != index
        ]
        self._to_checkpoint = 0

    def expect(self, state: ThreadState, to_checkpoint: int) -> None:
        """Before each call of the pipeline. So many of its first chunks are run again in backward."""
        self._state, self._to_checkpoint = state, to_checkpoint

    def forward(self, chunk: Any) -> Any:
        self._to_checkpoint -= 1
        with self._state.restored():
            output = self._checkpointed(chunk) if self._to_checkpoint >= 0 else self._run(chunk)
        tensors_of(output, self._source)
        return output

    def _run(self, chunk: Any) -> Any:
        # A weight that is tied to an earlier stage lies there, and autograd takes its gradient back.
        with _holding([(place, key, param.to(self._device, copy=True)) for place, key, param in self._borrowed]):
            for layer in self._layers:
                chunk = layer(chunk)
        return chunk

    def _checkpointed(self, chunk: Any) -> Any:
        """By torch's checkpointing.

        FairScale's runs again without autocast, updates buffers twice, mixes up the gradients of a tuple of which only
        some need one, and under `torch.autograd.grad` adds to the weights' gradients.
        """
        buffers = [(m._buffers, key, b.clone()) for m in self._inner for key, b in m._buffers.items() if b is not None]
        single, again = isinstance(chunk, Tensor), False

        def run(*tensors: Tensor) -> Any:
            nonlocal again
            slots, again = [(place, key, before.clone()) for place, key, before in buffers if again], True
            copies = tuple(tensor.clone() for tensor in tensors)  # the first layer may work in place
            with _holding(slots):
                return self._run(copies[0] if single else copies)

        return checkpoint(run, *([chunk] if single else chunk), use_reentrant=False)


@contextmanager
def _holding(slots: Sequence[Slot]) -> Iterator[None]:
    originals = [(place, key, place[key]) for place, key, _ in slots]
    try:
        for place, key, tensor in slots:
            place[key] = tensor
        yield
    finally:
        for place, key, tensor in originals:
            place[key] = tensor
