"""Taking modules and batches to XLA's devices, and modules and checkpoints back."""

import copy
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn


def move_module(module: nn.Module, device: torch.device) -> None:
    """Parameters and buffers stay the same objects, so ties, optimizers and the user's references hold.

    `Module.to` makes a new parameter for each name when it crosses to or from XLA.
    """
    # Tensors made in inference mode could not be trained.
    with torch.inference_mode(False):
        for tensor in {*module.parameters(), *module.buffers()}:
            if tensor.device != device:
                tensor.grad = None
                moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
                # `torch.utils.swap_tensors` refuses a tensor that some graph still holds, as a kept output's does.
                torch._C._swap_tensor_impl(tensor, moved)
                for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                    if (hooks := getattr(tensor, name)) is not None:
                        setattr(tensor, name, hooks)  # which tells autograd of them again
        module.to(device)  # for the state of metrics, and `LightningModule.device`


def split_batch(batch: Any, devices: int) -> None:
    """Shard the first dimension of each tensor."""
    from torch_xla.distributed import spmd

    mesh = spmd.Mesh(list(range(devices)), (devices,), ("batch",))

    def split(tensor: Tensor) -> Tensor:
        if not (tensor.device.type == "xla" and tensor.dim() and tensor.numel()):
            return tensor
        # XLA would pad the short part, but its compiler then aborts the process at an embedding's gradient.
        if len(tensor) % devices:
            warnings.warn(
                f"A tensor of {len(tensor)} rows in the batch does not divide among {devices} devices, so each "
                "computes all of it. The results are the same. For speed, use a batch size that divides, and "
                "drop_last=True.",
                stacklevel=1,
            )
        else:
            spmd.mark_sharding(tensor, mesh, ("batch", *[None] * (tensor.dim() - 1)))
        return tensor

    apply_to_collection(batch, Tensor, split, allow_frozen=True)


def on_host(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy without XLA tensors, which only a process with torch-xla could load. Tied tensors stay one."""
    copies: dict[Hashable, Tensor] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            converted = copy.copy(value)  # a state dict has its modules' versions in an attribute
            for key, item in value.items():
                converted[key] = apply_to_collection(item, (Tensor, dict), convert, allow_frozen=True)
            return converted
        if value.device.type != "xla":
            return value
        place = value.untyped_storage()._cdata, value.storage_offset(), value.shape, value.stride(), value.dtype
        if place not in copies:
            copies[place] = value.detach().cpu()
        return copies[place]

    return convert(checkpoint)
