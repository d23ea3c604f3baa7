"""torch's DistributedDataParallel. Every rank holds everything."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.base import Engine
from stoke_lightning.modules.graphs import has_reentrant_checkpoint
from stoke_lightning.sharding.shards import ShardView

_DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters


class CommHook(NamedTuple):
    """The user's own way to reduce a bucket."""

    function: Callable[..., Any]
    state: Any
    wrapper: Callable[..., Any] | None


def _average_bucket(ranks: Ranks, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP hands a sparse gradient to the backend as it is, and NCCL refuses it."""
    if not bucket.buffer().is_sparse:
        return allreduce_hook(None, bucket)  # type: ignore[arg-type]
    averaged: torch.futures.Future[Tensor] = torch.futures.Future()
    averaged.set_result(ranks.all_reduce(bucket.buffer() / ranks.size))
    return averaged


@contextmanager
def _counting(params: Iterable[Tensor]) -> Iterator[Counter[Tensor]]:
    """How many gradients each one gets."""
    arrivals = Counter(dict.fromkeys((param for param in params if param.requires_grad), 0))
    with ExitStack() as hooks:
        for param in arrivals:
            hooks.enter_context(param.register_post_accumulate_grad_hook(lambda param: arrivals.update([param])))
        yield arrivals


def _round_sums(view: ShardView) -> None:
    """DDP takes gradients only in their weights' type."""
    for shard in view if view.sums_in_fp32 else ():
        shard.cast_grad(shard.param.dtype)


class StockEngine(Engine):
    """Under one of Lightning's own strategies, which may put the module in a DDP wrapper of its own."""

    def __init__(self, ranks: Ranks, model: Callable[[], Any]) -> None:
        super().__init__(ranks)
        self._model, self._synced = model, False

    def backward(self, run: Callable[[], None]) -> None:
        self._synced = isinstance(model := self._model(), DistributedDataParallel) and model.require_backward_grad_sync
        if self._synced:
            _round_sums(self.view)
        run()

    @property
    def would_reduce_again(self) -> bool:
        return self._synced


class DDPEngine(Engine):
    wrap_order = ("cast", "model", "optimizer")
    communicates = True
    model: DistributedDataParallel

    def __init__(
        self,
        ranks: Ranks,
        *,
        broadcast_buffers: bool,
        no_sync: bool,
        arguments: dict[str, Any],
        comm_hook: CommHook | None,
    ) -> None:
        super().__init__(ranks)
        self.broadcast_buffers = broadcast_buffers
        self.broadcast_at_start = arguments.get("init_sync", True)
        self._no_sync, self._comm_hook = no_sync, comm_hook
        # Later versions of torch have another name for it.
        buffers = "forward_sync_buffers" if "forward_sync_buffers" in _DDP_ARGUMENTS else "broadcast_buffers"
        self._arguments = {**arguments, buffers: False, "init_sync": False}  # the base class broadcasts
        self._unreduced = False
        # Whether a parameter gets several gradients in one pass, which DDP cannot take. None until the first backward.
        self._repeats: bool | None = None
        self._counts_repeats = self._is_unhooked = False
        # Wrappers that the graphs of this window may still refer to, and only weakly.
        self._replaced: list[DistributedDataParallel] = []

    def wrap_model(self) -> None:
        device = self.ranks.device
        ids = None if device.type == "cpu" else [device.index]
        self.model = DistributedDataParallel(self.module, ids, process_group=self.ranks.group, **self._arguments)
        # Its reducer keeps that group. With any but the default one, the wrapper could not be copied.
        self.model.process_group = dist.distributed_c10d._get_default_group()
        if self._comm_hook is not None:
            function, state, wrapper = self._comm_hook
            self.model.register_comm_hook(state, function if wrapper is None else wrapper(function))
        elif any(getattr(module, "sparse", False) is True for module in self.module.modules()):
            self.model.register_comm_hook(self.ranks, _average_bucket)
        self._is_unhooked = False
        if self._repeats:
            self._unhook()
        self._params = list(self.module.parameters())
        self._covered = [param.requires_grad for param in self._params]
        self._left_out = [param for param in self._params if not param.requires_grad]
        self._ran_backward = False
        # Those that DDP has noted as used since its last reduction.
        self._noted: set[Tensor] = set()

    def _unhook(self) -> None:
        if not self._is_unhooked:
            self.model._remove_autograd_hooks()
        self._is_unhooked = True

    def release(self) -> None:
        self._unhook()
        super().release()

    def refresh_wrapper(self) -> None:
        # DDP never reduces a parameter that was frozen when it was built, and waits for one that is frozen later.
        if self.model.find_unused_parameters:
            stale = any(param.requires_grad for param in self._left_out)
        else:
            stale = self._covered != [param.requires_grad for param in self._params]
        stale = stale or (self._is_unhooked and not self._repeats)
        if stale and any(param.requires_grad for param in self._params):
            self._wrap_anew()

    def _wrap_anew(self) -> None:
        self._unhook()
        self.wrap_model()

    def after_forward(self, backward_follows: bool) -> None:
        super().after_forward(backward_follows)
        self._buffers_changed = self.model.require_backward_grad_sync

    def no_sync(self) -> AbstractContextManager[None]:
        # A static graph is recorded in the first backward, which fails inside `no_sync`.
        recording = self.model.static_graph and not self._ran_backward
        return self.model.no_sync() if self._no_sync and not recording else nullcontext()

    def expect_backward(self, loss: Tensor) -> None:
        """DDP gets ready to reduce in its forward, and would silently leave out a second backward."""
        # It fails if a gradient that it has noted was dropped since, and no call makes it forget one.
        if self.model.require_backward_grad_sync and any(param.grad is None for param in self._noted):
            self._replaced.append(self.model)
            self._wrap_anew()
        syncs = torch.is_grad_enabled() and self.model.require_backward_grad_sync
        self.model.require_forward_param_sync = syncs
        if syncs:
            searches = self.model.find_unused_parameters and not self.model.static_graph
            self.model.reducer._rebuild_buckets()
            self.model.reducer.prepare_for_backward([loss] if searches else [])

    def watch_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        if self._repeats is None:
            self._counts_repeats = not self.model.static_graph and has_reentrant_checkpoint(loss)
            self._repeats = False
        return super().watch_loss(loss)

    def backward(self, run: Callable[[], None]) -> None:
        synced = self.model.require_backward_grad_sync
        if synced:
            _round_sums(self.view)
        if self._counts_repeats:
            self._unhook()
            with _counting(self._params) as arrivals:
                run()
            self._counts_repeats, (self._repeats,) = False, self.ranks.any([max(arrivals.values(), default=0) > 1])
        elif synced and not (self._is_unhooked or self.model.find_unused_parameters or self.model.static_graph):
            self._run_and_fill_in(run)
        else:
            run()
        self._ran_backward = True
        if synced and not self._is_unhooked:
            self._check_finished()
            self._noted.clear()
        elif self.model.find_unused_parameters and not self.model.static_graph:
            self._noted.update(param for param in self._params if param.grad is not None)
        self._unreduced = not synced or self._is_unhooked or any(param.grad is not None for param in self._left_out)
        if synced and self._is_unhooked:
            self.finish_reduction()

    def on_failed_backward(self) -> None:
        self._unhook()  # its reducer would wait for the rest, so the next forward gets a new one

    def _run_and_fill_in(self, run: Callable[[], None]) -> None:
        """DDP waits for a gradient of every parameter, so those that the pass has missed get zeros."""
        reduced = self.model._module_parameters
        with _counting(param for param in reduced if param.grad is not None) as arrivals:
            run()
        missed = [p for p in reduced if p.requires_grad and (p.grad is None or arrivals.get(p) == 0)]
        unused = [param for param in missed if param.grad is None]
        if missed and not self._is_unhooked:
            sparse = {module.weight for module in self.module.modules() if getattr(module, "sparse", False) is True}
            zeros = [torch.zeros_like(p).to_sparse(1) if p in sparse else torch.zeros_like(p) for p in missed]
            torch.autograd.backward(missed, zeros)
        self.drop_unused_gradients(unused)

    def after_step(self) -> None:
        self._replaced.clear()

    def _check_finished(self) -> None:
        """DDP would notice only in the next forward, after a step on gradients that were not averaged."""
        try:
            self.model._check_reducer_finalized()
        except RuntimeError as error:
            raise RuntimeError(
                "DDP did not get every gradient that it expected. Freeze parameters before the forward pass, with "
                "`toggle_optimizer` in place of `backward(inputs=...)`. With static_graph=True, every step must use "
                "the same ones."
            ) from error

    @property
    def would_reduce_again(self) -> bool:
        return not self._unreduced

    @torch.no_grad()
    def finish_reduction(self) -> None:
        if not self._unreduced:
            return
        self._unreduced = False
        _round_sums(self.view)
        kinds = [(param.grad is not None, param.grad is not None and param.grad.is_sparse) for param in self._params]
        found = self.ranks.any([flag for kind in kinds for flag in kind])
        for param, is_used, is_sparse in zip(self._params, found[::2], found[1::2], strict=True):
            if is_used:
                if param.grad is None:
                    param.grad = torch.zeros_like(param).to_sparse(1) if is_sparse else torch.zeros_like(param)
                self.ranks.all_reduce(param.grad.div_(self.ranks.size))
