"""Turning a tensor into another kind in place, so that all references to it stay valid."""

import torch
from torch import Tensor


def become(tensor: Tensor, other: Tensor, kind: type, others_kind: type = Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that has views or weak references, and drops its hooks."""
    other.requires_grad_(tensor.requires_grad)
    other.__class__, tensor.__class__ = others_kind, kind
    torch._C._swap_tensor_impl(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)
