"""`stoke_ddp`: torch's DistributedDataParallel. Every rank holds everything."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from torch.nn.parallel import DistributedDataParallel

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.engines.ddp import CommHook, DDPEngine
from stoke_lightning.engines.mesh.replicas import ReplicaEngine
from stoke_lightning.engines.units.wrapping import UnitOptions
from stoke_lightning.modules.staging import Staging
from stoke_lightning.strategies.checks import steps_by_hand
from stoke_lightning.strategies.families.distributed import DistributedStrategy
from stoke_lightning.strategies.families.mesh import MeshStrategy
from stoke_lightning.strategies.stock import keywords
from stoke_lightning.trainer.callbacks import has_hooks_on_gradients
from stoke_lightning.utils.settings import checked, flag, optional_flag, passed_on, positive

# Arguments of DistributedDataParallel that `ddp_kwargs` may not hold, and why.
_RESERVED = {
    **dict.fromkeys(("module", "device_ids", "output_device"), "the Trainer decides it"),
    **dict.fromkeys(("process_group", "device_mesh"), "gradients are averaged over all ranks"),
    "mixed_precision": "use precision='stoke_apex_o2'",
    "forward_sync_buffers": "use the strategy's own setting broadcast_buffers",
    **dict.fromkeys(
        ("broadcast_buffers", "bucket_cap_mb", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"),
        "use the strategy's own setting of that name",
    ),
}


def _comm_hook(hook: Any, state: Any, wrapper: Any) -> CommHook | None:
    if hook is None and state is None and wrapper is None:
        return None
    if not callable(hook):
        raise ValueError(f"ddp_comm_hook={hook!r} is not valid: pass the function that reduces a bucket.")
    if not (wrapper is None or callable(wrapper)):
        raise ValueError(f"ddp_comm_wrapper={wrapper!r} is not valid: pass a function that takes a hook.")
    if hasattr(state, "start_localSGD_iter"):
        raise ValueError(
            "Post-local SGD has no meaning here: all ranks hold the same weights after each step. To send less, raise "
            "accumulate_grad_batches."
        )
    return CommHook(hook, state, wrapper)


class WithDDPSettings(DistributedStrategy):
    """The base of the strategies in which torch's DistributedDataParallel averages the gradients.

    Args:
        bucket_cap_mb: The size of a gradient bucket. By default DDP's own choice.
        gradient_as_bucket_view: Let gradients be views of the buckets, which saves a copy of them. By default on
            for automatic optimization, unless a hook of the user's runs for each batch.
        static_graph: Promise that every step uses the same parameters in the same order.
        ddp_kwargs: Other arguments of `DistributedDataParallel`. They may also be given as keywords.
        ddp_comm_hook: A DDP communication hook, such as `fp16_compress_hook`, which reduces each bucket.
        ddp_comm_state: The first argument of that hook.
        ddp_comm_wrapper: Wraps that hook, as `fp16_compress_wrapper` does.
    """

    wrap_order = DDPEngine.wrap_order
    stock_keywords = keywords.DDP

    @checked
    def __init__(
        self,
        *,
        bucket_cap_mb: float | None = None,
        gradient_as_bucket_view: bool | None = None,
        static_graph: bool = False,
        ddp_kwargs: dict[str, Any] | None = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_state: Any = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.ddp_arguments = {
            "bucket_cap_mb": None if bucket_cap_mb is None else positive("bucket_cap_mb", bucket_cap_mb),
            "gradient_as_bucket_view": optional_flag("gradient_as_bucket_view", gradient_as_bucket_view),
            "static_graph": flag("static_graph", static_graph),
            **passed_on("ddp_kwargs", ddp_kwargs, DistributedDataParallel, _RESERVED),
        }
        self.comm_hook = _comm_hook(ddp_comm_hook, ddp_comm_state, ddp_comm_wrapper)

    def engine_settings(self, module: LightningModule) -> dict[str, Any]:
        arguments = {**self.ddp_arguments, "find_unused_parameters": self.finds_unused(module)}
        if arguments["gradient_as_bucket_view"] is None:
            # The user's code may keep `p.grad` across a `zero_grad`, and the next backward would overwrite a view.
            arguments["gradient_as_bucket_view"] = not (steps_by_hand(module) or has_hooks_on_gradients(module.trainer))
        settings = {"broadcast_buffers": self.broadcast_buffers, "no_sync": self.no_sync, "comm_hook": self.comm_hook}
        return {**settings, "arguments": arguments}


class StokeDDPStrategy(WithDDPSettings, MeshStrategy):  # type: ignore[misc]
    """Data parallelism with torch's DistributedDataParallel.

    With tensor or context parallelism, the gradients of each block are all-reduced together in its place, and
    `no_sync` is off by default.
    """

    strategy_name = "stoke_ddp"

    @checked
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.ranks_per_batch == 1:
            return
        self.no_sync = self.no_sync and "no_sync" in kwargs  # a window's sum would be of whole weights
        defaults = WithDDPSettings().ddp_arguments
        given = [name for name, value in self.ddp_arguments.items() if value != defaults.get(name, ...)]
        if given := given + ["ddp_comm_hook"] * (self.comm_hook is not None):
            raise ValueError(
                f"{given[0]} is a setting of DistributedDataParallel, which does not run with tensor_parallel or "
                "context_parallel. Leave it out."
            )

    def model_to_device(self) -> None:
        if self.ranks_per_batch == 1:
            super().model_to_device()

    def make_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        if self.ranks_per_batch == 1:
            return DDPEngine(ranks, **self.engine_settings(module))
        splitting = self.splitting(module)
        options = UnitOptions(
            splitting.plan.blocks, fits_on_device=False, fits_on_host=True, staging=Staging(None), splitting=splitting
        )
        return ReplicaEngine(ranks, options, **self.window_settings(module))

    def make_evaluation_engine(self, ranks: Ranks, module: LightningModule) -> Engine:
        return Engine(ranks) if self.ranks_per_batch == 1 else self.make_engine(ranks, module)
