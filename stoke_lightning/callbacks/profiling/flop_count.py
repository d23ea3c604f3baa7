"""Counting a model's FLOPs with torch's formulas while it trains, and finding what the device can do.

`FlopCounterMode` itself would count optimizers and recomputation, and it decomposes operations and hooks every
module's gradients, either of which can change the batch's result.
"""

import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from stoke_lightning.callbacks.profiling.rate import wait_for

# Modules whose frames, within a backward pass, mean that a forward pass is being repeated.
_RECOMPUTING = (
    "torch.utils.checkpoint",
    "torch.nn.modules.module",
    "deepspeed.runtime.activation_checkpointing",
    "fairscale.nn.checkpoint",
)
# Kernels that multiply matrices and have no formula.
_OPAQUE = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps", "_grouped_mm", "_trilinear")
_LONG_ENOUGH_SECONDS = 0.02


def _formulas() -> dict[Any, Any]:
    aten, formulas = torch.ops.aten, dict(flop_counter.flop_registry)
    # All attention kernels take the same leading arguments, and torch leaves out the CPU's.
    for end, query in (("", 0), ("_backward", 1)):
        formula = partial(_attention, formulas[getattr(aten, f"_scaled_dot_product_flash_attention{end}")], query)
        for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
            formulas[getattr(aten, f"_scaled_dot_product_{kernel}{end}")] = formula
    return formulas


def _attention(formula: Callable[..., int], query: int, *args: Any, **kwargs: Any) -> int:
    """Grouped-query attention costs as much as full attention, but older releases of the formula refuse it."""
    heads = args[query].shape[1]
    shared = [torch.empty(t.shape[0], heads, *t.shape[2:], device="meta") for t in args[query + 1 : query + 3]]
    return formula(*args[: query + 1], *shared, **kwargs)


class FlopCount(TorchDispatchMode):
    """Counts FLOPs by type, without changing how any operation runs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.by_dtype: Counter[torch.dtype] = Counter()
        self.uncounted: set[str] = set()
        self._formulas = _formulas()
        self._entered = self._in_optimizer = False

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Around `training_step` and backward, of which either may be within the other or within an optimizer."""
        outer = self._entered, self._in_optimizer
        self._entered, self._in_optimizer = True, False
        try:
            # Compiled kernels cannot be counted, and code that dynamo meets under a dispatch mode stays uncompiled.
            with torch.compiler.set_stance("force_eager"), nullcontext() if outer[0] else self:
                yield
        finally:
            self._entered, self._in_optimizer = outer

    @contextmanager
    def in_optimizer(self) -> Iterator[None]:
        outer, self._in_optimizer = self._in_optimizer, True
        try:
            yield
        finally:
            self._in_optimizer = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operation = getattr(func, "overloadpacket", None)
        if operation in self._formulas:
            # An optimizer turns gradients on for its closure alone.
            if (torch.is_grad_enabled() or not self._in_optimizer) and not _is_recomputing():
                dtype = next(arg.dtype for arg in args if isinstance(arg, Tensor))
                try:
                    self.by_dtype[dtype] += self._formulas[operation](*args, **kwargs, out_val=result)
                except (AssertionError, RuntimeError, TypeError, ValueError):  # arguments that it was not written for
                    self.uncounted.add(str(func))
        elif operation is None or operation.__name__ in _OPAQUE:
            self.uncounted.add((operation or func).__name__)
        return result


def _is_recomputing() -> bool:
    """Judged by the call stack. Grad mode cannot tell: `create_graph` turns it on, a custom function's forward off."""
    if torch._C._current_graph_task_id() == -1:
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_globals.get("__name__", "").startswith(_RECOMPUTING):
            return True
        frame = frame.f_back
    return False


def listed_peak(device: torch.device, dtype: torch.dtype) -> float | None:
    """From Lightning's table of data sheets."""
    if device.type != "cuda":
        return None
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a card that is not listed, whose peak is then reported as measured
        try:
            return get_available_flops(device, "tfloat32" if tf32 else dtype)
        except (RuntimeError, IndexError):  # torch's old and new TF32 settings disagree; a name that it cannot parse
            return None


def measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best speed of square products, at sizes that double until they take long enough to time."""
    best, repeats = 0.0, 3
    generator = torch.Generator().manual_seed(0)  # of its own, so that training draws the numbers that it would have
    block = torch.randn(64, 64, generator=generator).to(device, dtype)
    for size in (128, 256, 512, 1024, 2048, 4096):
        matrix = block.repeat(size // 64, size // 64)
        product, seconds = matrix @ matrix.T, math.inf
        for _ in range(2):
            wait_for(device)
            start = time.perf_counter()
            for _ in range(repeats):
                torch.mm(matrix, matrix.T, out=product)
            wait_for(device)
            seconds = min(seconds, time.perf_counter() - start)
        best = max(best, repeats * 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return best
