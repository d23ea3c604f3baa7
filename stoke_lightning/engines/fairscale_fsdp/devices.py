"""FairScale's FSDP says `torch.cuda`. Here that name leads to the rank's device, and the real one is left alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from fairscale.internal import reduce_scatter_bucketer
from fairscale.nn.data_parallel import fully_sharded_data_parallel as upstream

from stoke_lightning.utils.overrides import overriding


class _CPUStream(torch.Stream):
    def wait_stream(self, stream: torch.Stream) -> None:
        """CPU operations have finished when they return."""


def _cpu_module() -> SimpleNamespace:
    stream = _CPUStream(device="cpu")
    return SimpleNamespace(
        is_available=lambda: True, Stream=lambda: stream, current_stream=lambda: stream, stream=lambda _: nullcontext()
    )


class _Torch:
    """What FairScale's module sees as `torch`."""

    def __init__(self, device: torch.device) -> None:
        self.cuda = _cpu_module() if device.type == "cpu" else torch.get_device_module(device)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextmanager
def library_on(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(overriding(upstream, torch=_Torch(device)))
        if device.type == "cpu":
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            # Another model's engine may have registered them already.
            library.impl("record_stream", lambda tensor, stream: None, "CPU", allow_override=True)
            if not torch.accelerator.is_available():
                library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU", allow_override=True)
        if dist.get_backend() == "gloo":  # it wants other shapes in the single-tensor collectives
            for source in (upstream, reduce_scatter_bucketer):
                stack.enter_context(overriding(source, enable_nccl_base_collectives=False))
        yield
