"""FairScale's FSDP assumes CUDA. These stand-ins let the same code run on CPU ranks, and leave `torch.cuda` alone."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from fairscale.nn.data_parallel import fully_sharded_data_parallel as upstream

from stoke_lightning._lightning import overriding


class _Stream(torch.Stream):
    def wait_stream(self, stream: torch.Stream) -> None:
        """CPU operations have finished when they return."""


class _Torch:
    """What FairScale's module sees as `torch`."""

    def __init__(self) -> None:
        stream = _Stream(device="cpu")
        self.cuda = SimpleNamespace(
            is_available=lambda: True,
            Stream=lambda: stream,
            current_stream=lambda: stream,
            stream=lambda _: nullcontext(),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextmanager
def without_cuda() -> Iterator[None]:
    with overriding(upstream, torch=_Torch()), torch.library._scoped_library("aten", "IMPL") as library:
        # Another model's engine may have registered them already.
        library.impl("record_stream", lambda tensor, stream: None, "CPU", allow_override=True)
        if not torch.accelerator.is_available():
            library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU", allow_override=True)
        yield
