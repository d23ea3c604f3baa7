"""What the step must know about particular optimizers."""

import inspect
import warnings

import torch
from torch.optim import Optimizer

from stoke_lightning.core.shards import ShardView

# Their update of one tensor depends on statistics of all the others. Known by name, as their packages are optional.
_WHOLE_MODEL_OPTIMIZERS = ("Prodigy", "DAdapt", "FusedLAMB", "FusedMixedPrecisionLamb")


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
                "weights. Use precision='stoke_apex_o2', which keeps fp32 master weights, or eps=1e-4.",
                stacklevel=2,
            )


def adopt_state(optimizer: Optimizer, view: ShardView) -> None:
    """Fit the state that an optimizer made before its first step (Adagrad does) to this rank's masters."""
    for shard in view.of(optimizer):
        if shard.master is None:
            optimizer.state.pop(shard.param, None)
            continue
        state = optimizer.state.get(shard.param, {})
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == shard.shape and key != "step":
                dtype = shard.master.dtype if value.is_floating_point() else value.dtype
                state[key] = shard.cut(value).to(shard.weight.device, dtype, copy=bool(shard.spans))
