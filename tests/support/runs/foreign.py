"""Runs under Lightning's own sharded strategies, on CPU ranks, and resuming what they save.

The subclasses only lift the need for CUDA. `python -m tests.support.runs.foreign` writes the kept checkpoints again.
"""

import contextlib
import os
import shutil
import warnings
from dataclasses import dataclass, field
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import FSDPPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader

from stoke_lightning.engines.deepspeed.library import choose_accelerator
from tests.support.oracle import Net, Recipe, global_batches, snapshot, train
from tests.support.ranks import RankGroup
from tests.support.scripts import ROOT
from tests.support.training import Model, make_trainer

FIXTURES = ROOT / "tests/checkpoint/fixtures/foreign"
CPU = torch.device("cpu")


class DeepSpeedOnCPU(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # DeepSpeed is given its index

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        settings = {"mixed_precision": self.mixed_precision_config, "sharding_strategy": self.sharding_strategy}
        return FullyShardedDataParallel(model, device_id=CPU, **settings, **self.kwargs)

    def barrier(self, name=None):
        dist.barrier()

    def lightning_module_state_dict(self):
        """FSDP moves whole weights to the host and frees the originals, which here are the same memory."""
        with mock.patch(
            "torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu", lambda _: contextlib.nullcontext()
        ):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer):
        """It gathers each moment into one buffer, and counts on `cpu` to copy it."""
        with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
            return super().optimizer_state(optimizer)


@dataclass(frozen=True)
class TwoGroups(Recipe):
    """Out of the module's order, and chosen by name, since Lightning's `fsdp` shows every parameter flattened."""

    with_frozen: bool = False  # in a group, as with `Adam(self.parameters())`

    def make_optimizer(self, net):
        named = [(name, p) for name, p in net.named_parameters() if p.requires_grad or self.with_frozen][::-1]
        groups = [
            {"params": [p for name, p in named if name.endswith(end)], "weight_decay": decay}
            for end, decay in (("bias", 0.0), ("weight", 0.05))
        ]
        return torch.optim.AdamW(groups, 0.02, (0.9, 0.95), eps=1e-3)


@dataclass(frozen=True)
class OneGroup(Recipe):
    """In the module's order but for two weights of one shape, so that only their values show a mix-up."""

    def make_optimizer(self, net):
        swapped = {net.norm.weight: net.norm.bias, net.norm.bias: net.norm.weight}
        return torch.optim.AdamW([swapped.get(param, param) for param in net.parameters()], 0.02, eps=1e-3)


ADAM = TwoGroups(batches=3, one_cycle=True)


@dataclass(frozen=True)
class Case:
    writer: str
    settings: dict = field(default_factory=dict)
    precision: str = "32-true"
    recipe: Recipe = ADAM
    # Keys of DeepSpeed's `zero_optimization` that Lightning has no argument for.
    zero: dict = field(default_factory=dict)

    @property
    def half(self):
        return {"16": torch.float16, "bf16": torch.bfloat16}.get(self.precision.partition("-")[0])

    def net(self):
        """DeepSpeed rounds every tensor as it starts, so in half precision all runs start from rounded ones."""
        return Net(self.recipe.batchnorm).to(self.half or torch.float32).float()

    def reference(self):
        return train(self.recipe, net=self.net())


FROZEN = TwoGroups(batches=3, one_cycle=True, with_frozen=True)
FP16 = {"initial_scale_power": 9}
KEPT = {
    "zero2": Case("deepspeed", {"stage": 2}, recipe=FROZEN, zero={"round_robin_gradients": True}),
    "zero3": Case("deepspeed", {"stage": 3, "sub_group_size": 100}),
    "zero1-fp16": Case("deepspeed", {"stage": 1, **FP16}, "16-true"),
    "fsdp": Case("fsdp", {"state_dict_type": "sharded"}),
    "fsdp-file": Case("fsdp", recipe=OneGroup(batches=3)),
    "tensor-parallel": Case("parallel", {"data_parallel_size": 1, "tensor_parallel_size": 2}),
    "fsdp2-file": Case("parallel", {"save_distributed_checkpoint": False}),
}


class Parallel(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
            plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
            parallelize_module(self.net.hidden, mesh, plan)
            self.net.hidden[0].bias.requires_grad_(False)
        else:
            for part in (self.net.hidden, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def train_dataloader(self):
        if self.device_mesh["tensor_parallel"].size() == 1:
            return super().train_dataloader()
        return DataLoader(global_batches(self.recipe.batches), batch_size=None)


class Counts(L.Callback):
    """State of a callback, which counts on after a resume."""

    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class SavesOnce(L.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(self.name)
        trainer.should_stop = True


def _strategy(case):
    if case.writer == "fsdp":
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

        scaled = FSDPPrecision(case.precision, ShardedGradScaler("cpu", 512.0)) if case.half else None
        return FSDPOnCPU(auto_wrap_policy={torch.nn.Sequential}, precision_plugin=scaled, **case.settings)
    if case.writer == "parallel":
        return ModelParallelStrategy(
            **{"data_parallel_size": dist.get_world_size(), "tensor_parallel_size": 1} | case.settings
        )
    choose_accelerator(CPU)
    buckets = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000, "overlap_comm": False}
    strategy = DeepSpeedOnCPU(logging_batch_size_per_gpu=1, **buckets, **case.settings)
    strategy.config.get("zero_optimization", {}).update(case.zero)
    strategy.config["zero_force_ds_cpu_optimizer"] = False  # which would be compiled
    return strategy


def write(case, folder, name):
    """Train the first of two epochs, and save. DeepSpeed patches torch, so give it ranks that run nothing else."""
    module = (Parallel if case.writer == "parallel" else Model)(case.recipe)
    module.net = case.net()
    os.chdir(folder)  # the index records the path as it is given
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = {"callbacks": [Counts(), SavesOnce(name)], "limit_val_batches": 0}
        precision = None if case.writer == "fsdp" else case.precision
        make_trainer(_strategy(case), precision, case.recipe, **arguments).fit(module)


def resume(strategy, precision, recipe, path, **arguments):
    """The weights at the end."""
    module, counts = Model(recipe, seed=5), Counts()
    callbacks = [counts, *arguments.pop("callbacks", ())]
    trainer = make_trainer(strategy, precision, recipe, callbacks=callbacks, **arguments)
    trainer.fit(module, ckpt_path=path)
    assert counts.batches == recipe.batches * recipe.epochs
    return snapshot(module.net)


def write_fixtures():
    from tests.support.runs import foreign  # the ranks cannot import what `__main__` defines

    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    with contextlib.closing(RankGroup(2)) as ranks:
        for name, case in foreign.KEPT.items():
            ranks(foreign.write, case, FIXTURES, f"{name}.ckpt")
    for script in FIXTURES.glob("*/*.py"):  # DeepSpeed's own source
        script.unlink()


if __name__ == "__main__":
    write_fixtures()
