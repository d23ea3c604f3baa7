"""FairScale's Pipe in the place of a Sequential's `forward`. It schedules the chunks, and moves them along."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from fairscale.nn.pipe import Pipe, microbatch, stream
from fairscale.nn.pipe.skip.skippable import Skippable
from fairscale.nn.pipe.worker import join_workers
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.pipe.layout import Layout
from stoke_lightning.engines.pipe.stage import Stage, ThreadState, tensors_of
from stoke_lightning.modules.casting import Casting


class PipeEngine(Engine):
    # The cast goes around the pipeline, so that stages hand each other half-precision tensors.
    wrap_order = ("partition", "cast", "optimizer")

    def __init__(self, ranks: Ranks, layout: Layout, *, chunks: int, checkpoint: str, sync_batchnorm: bool) -> None:
        super().__init__(ranks)
        self.layout, self._chunks, self._checkpoint, self._sync_batchnorm = layout, chunks, checkpoint, sync_batchnorm
        self._pipe: Any = None
        self._stages: list[Stage] = []
        self._batchnorms = [module for module in layout.sequential.modules() if isinstance(module, _BatchNorm)]
        self._was_called = False

    # Undoing the cast puts back the `forward` that it found, so ours comes off after that.

    def wrap(self, module: nn.Module, optimizers: Sequence[Optimizer], casting: Casting) -> None:
        try:
            super().wrap(module, optimizers, casting)
        except BaseException:
            vars(self.layout.sequential).pop("forward", None)
            raise

    def unwrap(self, *, together: bool = True) -> None:
        if self.wrapped:
            with ExitStack() as stack:
                stack.callback(vars(self.layout.sequential).pop, "forward", None)
                super().unwrap(together=together)

    def wrap_partition(self) -> None:
        layout = self.layout
        if any(isinstance(module, Skippable) for module in layout.sequential.modules()):
            raise ValueError(
                f"strategy='stoke_pipe' cannot run FairScale's `skippable` layers, and {layout.name!r} has some. Hand "
                "the skipped tensors from layer to layer in a tuple."
            )
        if stream.get_device(stream.current_stream(home := layout.devices[0])).type != home.type:
            raise ValueError(f"FairScale's Pipe, which 'stoke_pipe' runs on, knows CPU and CUDA, and not {home.type}.")
        self._stages = [Stage(layout, index) for index in range(len(layout.stages))]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # it points to a copy that torch has since removed
            stages, balance = nn.Sequential(*self._stages), [1] * len(self._stages)
            self._pipe = Pipe(stages, balance, devices=layout.devices, chunks=self._chunks, checkpoint="never")
        self.until_release.callback(self._stop_workers)

        @torch.compiler.disable
        def forward(sequential: nn.Sequential, input: Any) -> Any:
            # A deep copy of the module has this method too.
            piped = sequential is layout.sequential and self.wrapped and not self.has_full_weights
            return self._run(input) if piped else nn.Sequential.forward(sequential, input)

        vars(layout.sequential)["forward"] = MethodType(forward, layout.sequential)

    def _stop_workers(self) -> None:
        """FairScale leaves that to the garbage collector, and would then wait for them a second time."""
        pipeline, self._pipe, self._stages = self._pipe.pipeline, None, []
        queues, pipeline.in_queues, pipeline.out_queues = (pipeline.in_queues, pipeline.out_queues), [], []
        join_workers(*queues)

    def _run(self, data: Any) -> Any:
        self._was_called = True
        source, home = f"the input of {self.layout.name!r}", self.layout.devices[0]
        shapes = [tuple(tensor.shape) for tensor in tensors_of(data, source)]
        if self._chunks > 1 and (not all(shapes) or len({shape[0] for shape in shapes}) > 1):
            raise ValueError(f"chunks={self._chunks} needs tensors with equal rows, and {source} has {shapes}.")
        chunks = [microbatch.Batch(data, 0)]
        if self._chunks > 1 and shapes[0][0] > 1:
            chunks = microbatch.scatter(data, self._chunks)
            for chunk in chunks:  # views share a version counter, which a layer that works in place would trip
                chunk[:] = tuple(tensor.clone() for tensor in chunk)
            self._check_batchnorm()
        to_checkpoint = {"always": len(chunks), "except_last": len(chunks) - 1, "never": 0}[self._checkpoint]
        state = ThreadState(home.type)
        for stage in self._stages:
            stage.expect(state, to_checkpoint if torch.is_grad_enabled() else 0)
        self._pipe.pipeline.run(chunks)
        if len(chunks) > 1 and not all(tensor.ndim for tensor in chunks[0]):
            raise ValueError(
                f"{self.layout.name!r} returns a scalar, which chunks={self._chunks} cannot join. Compute the loss "
                "outside it, or pass chunks=1."
            )
        output = microbatch.gather(chunks) if len(chunks) > 1 else chunks[0].tensor_or_tensors
        return output.to(home) if isinstance(output, Tensor) else tuple(tensor.to(home) for tensor in output)

    def _check_batchnorm(self) -> None:
        """Not at the start, since a module may put these layers in eval mode whenever training begins."""
        if not any(layer.training or layer.running_mean is None for layer in self._batchnorms):
            return
        found = f"With chunks={self._chunks}, BatchNorm in {self.layout.name!r} takes the statistics of each chunk"
        if self._sync_batchnorm:
            raise ValueError(f"{found}, and sync_batchnorm=True asks for those of the batch. Pass chunks=1.")
        warnings.warn(f"{found}. For those of the whole batch, pass chunks=1.", stacklevel=2)
        self._batchnorms = []

    def after_forward(self, backward_follows: bool) -> None:
        if not self._was_called:
            self._was_called = True
            warnings.warn(
                f"`training_step` did not call {self.layout.name!r}, which strategy='stoke_pipe' has spread over the "
                "devices. Call it as a whole: a loop over its layers, or a slice of it, bypasses the pipeline.",
                stacklevel=2,
            )

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """The whole weights are on one device, so the buffers go to the first."""
        with super().bypassed():
            places = {buffer: buffer.device for buffer in self.layout.sequential.buffers()}
            _move(dict.fromkeys(places, self.ranks.device))
            try:
                yield
            finally:
                _move(places)


def _move(places: dict[Tensor, torch.device]) -> None:
    with torch.inference_mode(False):  # whose tensors training could not update
        for tensor, device in places.items():
            tensor.data = tensor.data.to(device)
