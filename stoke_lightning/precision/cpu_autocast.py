"""Makes fp16 autocast on CPU run more operations in fp32."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from stoke_lightning.modules.casting import cast_floats

# On most processors oneDNN has no fp16 kernel for it.
UNSUPPORTED = ("lstm.input",)
# In fp16 they overflow or lose their small terms. Unlike CPU autocast, APEX O1 and CUDA autocast use fp32.
SENSITIVE = (
    *("softmax.int", "log_softmax.int", "softplus", "logsumexp", "layer_norm", "group_norm", "cosine_similarity"),
    *("sum", "sum.dim_IntList", "cumsum", "cumprod", "linalg_vector_norm", "reciprocal", "rsqrt"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "cosh", "sinh", "pow.Tensor_Scalar", "pow.Tensor_Tensor"),
)


@contextmanager
def fp32_operations(names: Iterable[str]) -> Iterator[None]:
    """While this lasts, fp16 autocast on CPU runs the named operations in fp32.

    They are registered with the dispatcher, as autocast's own rules are, so activation checkpointing replays them.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCPU"):
                packet, _, overload = name.partition(".")
                operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, partial(_in_fp32, operation), "AutocastCPU")
        yield


def _in_fp32(operation: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.get_autocast_dtype("cpu") == torch.float16 and kwargs.get("dtype") is None:
        args = cast_floats(args, torch.float32, only=(torch.float16,))
    with torch.autocast("cpu", enabled=False):
        return operation(*args, **kwargs)
