"""What the step must know about particular optimizers."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from stoke_lightning.sharding.shards import Shard, ShardView, owners_of_state
from stoke_lightning.sharding.tensor import ShardedParameter, ShardedTensor
from stoke_lightning.sharding.views import make_view

# These update each element by itself, so they can step on the shards as they are. That is only faster.
_TORCH_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD")
)
# So do these, whose kernels take plain tensors only. By package, as they are optional.
_ELEMENTWISE_KERNELS = {
    "apex": ("FusedAdam", "FusedSGD", "FusedAdagrad"),
    "deepspeed": ("FusedAdam", "DeepSpeedCPUAdam", "DeepSpeedCPUAdagrad", "FusedLion", "DeepSpeedCPULion"),
    "bitsandbytes": ("Optimizer8bit",),
    "torchao": ("_AdamBase",),
}


@cache
def _own_step(kind: Any) -> type:
    """The class whose `step` it has. torch puts a wrapper of that on every class that is instantiated."""
    step = inspect.unwrap(kind.step)
    found: type = [cls for cls in kind.__mro__ if "step" in vars(cls) and inspect.unwrap(vars(cls)["step"]) is step][-1]
    return found


# Their fused kernel makes one pass over memory, and can skip a step without the host waiting for the device. Fused SGD
# could too, but a skipped first step leaves its momentum uninitialised.
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def is_torch_elementwise(optimizer: Any) -> bool:
    return _own_step(optimizer.__class__) in _TORCH_ELEMENTWISE


def has_elementwise_kernel(optimizer: Any) -> bool:
    source = _own_step(optimizer.__class__)
    is_known = source.__name__ in _ELEMENTWISE_KERNELS.get(source.__module__.partition(".")[0], ())
    return is_known and not type(optimizer).__name__.startswith(("LAMB", "LARS"))  # they share bitsandbytes' step


def is_low_bit(optimizer: Any) -> bool:
    package = _own_step(optimizer.__class__).__module__.partition(".")[0]
    return package in ("bitsandbytes", "torchao") and has_elementwise_kernel(optimizer)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer evaluates the loss itself, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def may_read_loss(optimizer: Optimizer) -> bool:
    """Whether the update may depend on the closure's result. Of torch's own optimizers, only that of LBFGS does."""
    return isinstance(optimizer, torch.optim.LBFGS) or not type(optimizer).__module__.startswith("torch.optim.")


def check_optimizer(optimizer: Optimizer, view: ShardView, scaled: bool) -> None:
    """Refuse an optimizer that would reach other weights here than in one plain process."""
    name = type(optimizer).__name__
    if hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError(
            f"{name} shards itself. Return the ordinary optimizer and pass strategy='stoke_oss', which does the same."
        )
    if needs_closure(optimizer) and (scaled or view.masters):
        raise ValueError(
            f"{name} evaluates the loss several times in a step, which loss scaling and master weights do not allow. "
            "Use precision='32-true' or 'stoke_bf16'."
        )
    for group in optimizer.param_groups:
        shards = [view[param] for param in group["params"]]
        steps_in_fp16 = not view.masters and any(shard.weight.dtype == torch.float16 for shard in shards)
        eps = group.get("eps")
        if steps_in_fp16 and isinstance(eps, float) and not torch.tensor(eps).half() and not group.get("fused"):
            warnings.warn(
                f"{name} will update fp16 weights with eps={eps}, which is 0 in fp16: small gradients will give NaN "
                "weights. Use precision='stoke_apex_o2', which keeps fp32 master weights.",
                stacklevel=2,
            )


def is_elementwise(key: str, value: object, shape: torch.Size) -> bool:
    """Whether an entry of a parameter's optimizer state is laid out like a tensor of this shape."""
    scalar = key == "step" or (key in ("mu_product", "eta", "mu") and not shape)  # torch's counters
    return isinstance(value, torch.Tensor) and value.shape == shape and not value.is_sparse and not scalar


def sharded_state(view: ShardView, shard: Shard, local: torch.Tensor) -> torch.Tensor:
    """What user code and most optimizers see of an entry that is laid out like the master. Every rank must call it."""
    value = view.ledger.hold(shard.layout, local.reshape(-1).contiguous())
    state = make_view(value, shard.shape)
    state.show(value)
    return state


def adopt_state(optimizer: Optimizer, view: ShardView) -> None:
    """Fit the state that an optimizer has from before the run (Adagrad makes its own) to this rank's masters."""
    if is_low_bit(optimizer) and view.sharded:  # `low_bit_state.state_of` does it
        return
    keeps_shards = has_elementwise_kernel(optimizer)
    for owner in owners_of_state(optimizer):
        for shard in view.of(optimizer):
            state = owner.state.get(shard.param, {})
            if shard.master is None and keeps_shards:
                owner.state.pop(shard.param, None)
                continue
            for key, value in state.items():
                if isinstance(value, ShardedTensor) and value.value.ledger.closed:
                    earlier = value.value
                    state[key] = value = value.within(
                        earlier.layout.gather(earlier.local, view.ranks, earlier.local.dtype)
                    )
                if is_elementwise(key, value, shard.shape):
                    state[key] = _own_part(view, shard, value, keeps_shards)


def _own_part(view: ShardView, shard: Shard, whole: torch.Tensor, plain: bool) -> torch.Tensor:
    like = shard.weight if shard.master is None else shard.master
    dtype = (shard.dtype if view.masters else like.dtype) if whole.is_floating_point() else whole.dtype
    whole = whole.whole() if isinstance(whole, ShardedTensor) else whole
    if plain or not shard.spans:
        return shard.take(whole).to(shard.state_device, dtype, copy=bool(shard.spans))
    return sharded_state(view, shard, shard.layout.take(whole).to(shard.state_device, dtype, copy=True))


def _fusing_devices() -> set[str]:
    """MPS has a kernel too, which cannot skip a step."""
    return set(_get_fused_kernels_supported_devices()) - {"mps"}


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) in _ADAMS and all(group["fused"] for group in optimizer.param_groups)


def can_fuse(optimizer: Optimizer, view: ShardView) -> bool:
    """The answer does not depend on what this rank holds, so all ranks take the same path."""
    if type(optimizer) not in _ADAMS or view.ranks.device.type not in _fusing_devices():
        return False
    for group in optimizer.param_groups:
        if group["fused"] is not None or group["foreach"] is not None or group["capturable"] or group["differentiable"]:
            return False
    return all(
        type(shard.param) in (nn.Parameter, ShardedParameter)
        and shard.param.is_contiguous()
        and (shard.dtype if view.masters else shard.param.dtype) in (torch.float32, torch.float64)
        for shard in view.of(optimizer)
    )


@contextmanager
def fused(optimizer: Optimizer) -> Iterator[None]:
    """For one step, so that the groups, and with them the checkpoint, stay as the user made them."""
    for group in optimizer.param_groups:
        group["fused"] = True
        for param in group["params"]:
            # The CPU kernel walks raw memory, and a user's hook may have assigned a gradient of any layout.
            if param.grad is not None and not param.grad.is_sparse and not param.grad.is_contiguous():
                param.grad = param.grad.contiguous()
            if not param.is_cpu and "step" in (state := optimizer.state.get(param, {})) and state["step"].is_cpu:
                state["step"] = state["step"].to(param.device, torch.float32)
    try:
        yield
    finally:
        for group in optimizer.param_groups:
            group["fused"] = None
