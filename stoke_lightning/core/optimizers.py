"""What the step must know about particular optimizers."""

import inspect
import re
import warnings

import torch
from torch.optim import Optimizer

from stoke_lightning.core.shards import ShardView

# Their update of one tensor depends on statistics of all the others. Known by name, as their packages are optional.
_WHOLE_MODEL_OPTIMIZERS = ("Prodigy", "DAdapt", "FusedLAMB", "FusedMixedPrecisionLamb")
# Their update of one element depends on the shape or the norm of its tensor.
_WHOLE_TENSOR_OPTIMIZERS = re.compile(
    "adafactor|muon|lamb$|lamb[^d]|lars|larc|shampoo|soap|galore|novograd|^adamp$|^sgdp$|^came$|^sm3$|sparseadam", re.I
)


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
    whole_model = any(cls.__name__.startswith(_WHOLE_MODEL_OPTIMIZERS) for cls in type(optimizer).__mro__)
    if view.sharded and (whole_model or needs_closure(optimizer)):
        raise ValueError(
            f"{name} needs all parameters on one rank, and this strategy shards them. Use strategy='stoke_ddp'."
        )
    if view.pieces and any(_WHOLE_TENSOR_OPTIMIZERS.search(cls.__name__) for cls in type(optimizer).__mro__):
        raise ValueError(
            f"{name} needs whole tensors, and this strategy cuts them up. Use strategy='stoke_oss_sddp', which shards "
            "tensor by tensor."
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


def adopt_state(optimizer: Optimizer, view: ShardView) -> None:
    """Fit the state that an optimizer made before its first step (Adagrad does) to this rank's masters."""
    for shard in view.of(optimizer):
        if shard.master is None:
            optimizer.state.pop(shard.param, None)
            continue
        state = optimizer.state.get(shard.param, {})
        for key, value in state.items():
            if is_elementwise(key, value, shard.shape):
                dtype = shard.master.dtype if value.is_floating_point() else value.dtype
                state[key] = shard.cut(value).to(shard.state_device, dtype, copy=bool(shard.spans))
