"""The settings of tensor and context parallelism, for the strategies that have them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from stoke_lightning.distributed.mesh import Axis, AxisRanks, Mesh
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.engines.mesh.plan import Plan, listed_divisors, make_plan
from stoke_lightning.engines.mesh.splitting import Splitting
from stoke_lightning.engines.mesh.styles import parse_plan
from stoke_lightning.optim.optimizers import is_low_bit
from stoke_lightning.strategies.families.distributed import DistributedStrategy, tensor_outline
from stoke_lightning.trainer import internals
from stoke_lightning.trainer.ranks.groups import SharedBatches
from stoke_lightning.trainer.run import ranks_of
from stoke_lightning.utils.overrides import overriding
from stoke_lightning.utils.settings import checked, integer


class MeshStrategy(DistributedStrategy):
    """Groups of consecutive ranks work on one batch, and the groups are data parallel.

    Args:
        tensor_parallel: How many ranks share each sliced linear layer.
        context_parallel: How many ranks share each sequence.
        tensor_plan: For name patterns of linear layers, how they are sliced: "column", "row", "column:3" for three
            fused projections, "column_gather" or "row_split". By default a transformers model's own plan.
    """

    # During a fit on a mesh.
    _data_axis: Axis

    @checked
    def __init__(
        self,
        *,
        tensor_parallel: int = 1,
        context_parallel: int = 1,
        tensor_plan: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tensor_parallel = integer("tensor_parallel", tensor_parallel, 1)
        self.context_parallel = integer("context_parallel", context_parallel, 1)
        self.tensor_plan = None if tensor_plan is None else parse_plan(tensor_plan)
        if self.tensor_plan is not None and self.tensor_parallel == 1:
            raise ValueError("tensor_plan has no effect unless tensor_parallel is 2 or more.")
        self.ranks_per_batch = self.tensor_parallel * self.context_parallel
        if self.ranks_per_batch > 1 and self.compile_arguments is not None:
            raise ValueError(
                "compile cannot go with tensor_parallel or context_parallel, whose collectives lie within a block and "
                "would break its graph. Leave it out. To compile the parts between them, call `block.compile()`."
            )

    def check_devices(self) -> None:
        if (size := self.num_nodes * self.num_processes) % self.ranks_per_batch:
            raise ValueError(
                f"tensor_parallel={self.tensor_parallel} times context_parallel={self.context_parallel} must divide "
                f"the number of ranks, {size}. The product may be: {listed_divisors(size)}."
            )

    def _mesh(self, on_host: bool = False) -> Mesh:
        make_group = partial(self.group_settings.subgroup, on_host=on_host, one_machine=self.on_one_machine)
        return Mesh(self.tensor_parallel, self.context_parallel, ranks_of(self), make_group)

    def plan_for(self, module: nn.Module) -> Plan:
        return make_plan(
            module, self.tensor_parallel, self.context_parallel, self.tensor_plan, self.named_units(module)
        )

    def named_units(self, module: nn.Module) -> Sequence[nn.Module] | None:
        return None

    def splitting(self, module: LightningModule) -> Splitting:
        plan = self.plan_for(module)
        if plan.slicings and (low_bit := [type(its).__name__ for its in self.optimizers if is_low_bit(its)]):
            raise ValueError(f"{low_bit[0]} quantizes runs of a weight, which tensor_parallel cuts. Use torch's AdamW.")
        return Splitting(self._mesh(), plan)

    def start_run(self, trainer: Trainer) -> None:
        super().start_run(trainer)
        if self.ranks_per_batch == 1 or not self.run.fitting:
            return
        if is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True):
            raise ValueError("With tensor or context parallelism, `training_step` takes a batch, not dataloader_iter.")
        agreement, until = self.agreement(), self.run.until_teardown
        assert agreement is not None
        batches = SharedBatches(trainer, self._mesh(on_host=True).batch, agreement, until)
        until.enter_context(overriding(self.run, batches=batches))
        until.enter_context(overriding(self, _data_axis=self._mesh().data))

    def synchronise_batchnorm(self, ranks: Ranks, until: ExitStack) -> None:
        """Over one rank of each group, or the running variance would count each sample several times."""
        if self.ranks_per_batch == 1:
            super().synchronise_batchnorm(ranks, until)
        elif self._data_axis.size > 1:
            super().synchronise_batchnorm(AxisRanks(ranks.device, self._data_axis), until)
            for layer in self.lightning_module.modules():  # type: ignore[union-attr]
                if isinstance(layer, nn.SyncBatchNorm):
                    until.enter_context(overriding(layer, process_group=self._data_axis.group))

    @property
    def _shares_batches(self) -> bool:
        trainer = None if self.lightning_module is None else internals.trainer_of(self.lightning_module)
        return self.ranks_per_batch > 1 and (trainer is None or trainer.training or trainer.state.stage is None)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """In evaluation every rank has batches of its own."""
        each = self.ranks_per_batch if self._shares_batches else 1
        return {"num_replicas": self.num_nodes * self.num_processes // each, "rank": self.global_rank // each}

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if "_data_axis" not in vars(self) or not self._shares_batches or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        self.agree_on(f"`all_gather` of {tensor_outline(tensor)}")
        if self._data_axis.group is None:
            return (tensor if sync_grads else tensor.detach())[None].clone()
        return super().all_gather(tensor, self._data_axis.group, sync_grads)
