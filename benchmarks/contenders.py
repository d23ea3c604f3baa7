"""What is compared. A contender trains a workload for some steps, and returns a `Mark` for each."""

import gc
import importlib.util
import time
from functools import partial
from typing import NamedTuple

import lightning as L
import loops
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from running import DISTRIBUTED, train

from stoke_lightning.registry import STRATEGIES

BASELINE, FSDP2 = "ddp", "plain FSDP2"
COMPILED = "stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"
# Each of ours, and Lightning's precision of that meaning.
PRECISIONS = {
    "stoke_amp": "16-mixed",
    "stoke_apex_o1": "16-mixed",
    "stoke_apex_o2": "16-mixed",
    "stoke_deepspeed": "16-mixed",
    "stoke_bf16": "bf16-mixed",
    "stoke_deepspeed_bf16": "bf16-mixed",
    "stoke_apex_o3": "16-true",
}


class Mark(NamedTuple):
    """A step's host time is `queued` less the last step's `free`. On CPU ranks it is their process's CPU time."""

    ended: float
    queued: float
    free: float


def now(device):
    if device.type == "cpu":
        return Mark(time.perf_counter(), *[time.process_time()] * 2)
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return Mark(ended := time.perf_counter(), queued, ended)


class Clock(L.Callback):
    def __init__(self):
        self.marks = []

    def on_train_batch_end(self, trainer, module, *_):
        self.marks.append(now(module.device))


def with_trainer(strategy, workload, steps, accelerator, precision="32-true", prepare=lambda model: model):
    clock, strategy = Clock(), strategy if isinstance(strategy, str) else strategy()
    arguments = {"strategy": strategy, "precision": precision, "callbacks": [clock]}
    train(lambda: prepare(workload.build()), steps, accelerator, **arguments)
    return clock.marks


def by_hand(loop, workload, steps, accelerator):
    gc.collect()
    torch.manual_seed(0)
    device = torch.device("cuda", dist.get_rank()) if accelerator == "cuda" else torch.device("cpu")
    model, marks = workload.build().to(device), []
    batches = model.batches(steps)
    with loop(model) as step:
        for batch in batches:
            step(batch.to(device))
            marks.append(now(device))
    return marks


class _ShardsItself:
    def configure_model(self):
        loops.shard_blocks(self, self.device_mesh["data_parallel"])


class _ClipsItself:
    """Lightning's `fsdp` refuses to clip by norm."""

    def configure_gradient_clipping(self, *_, **__):
        self.trainer.strategy.model.clip_grad_norm_(loops.CLIP)


def _mixed_in(mixin, model):
    model.__class__ = type(type(model).__name__, (mixin, type(model)), {})
    return model


def _can_run(name, accelerator):
    if "horovod" in name and importlib.util.find_spec("horovod") and accelerator == "cuda":
        import horovod.torch as hvd

        return bool(hvd.nccl_built())
    return all(
        importlib.util.find_spec(package) for package in ("horovod", "deepspeed", "accelerate") if package in name
    )


def hand_written(strategy):
    return FSDP2 if strategy == "stoke_fsdp" else f"{strategy} by hand"


def _compile_blocks(model):
    for block in model.blocks:
        block.compile()
    return model


def contenders(accelerator):
    """Those that can run here, by name, and the names of the others."""
    model_parallel = partial(ModelParallelStrategy, tensor_parallel_size=1, data_parallel_size=dist.get_world_size())
    found = {
        BASELINE: partial(with_trainer, BASELINE),
        "ModelParallelStrategy": partial(with_trainer, model_parallel, prepare=partial(_mixed_in, _ShardsItself)),
        "accelerate": partial(by_hand, loops.accelerate),
        "plain DDP loop": partial(by_hand, loops.plain_ddp),
        "limit": partial(by_hand, loops.limit),
    }
    for strategy in DISTRIBUTED:
        found[strategy] = partial(with_trainer, strategy)
        found[hand_written(strategy)] = partial(by_hand, loops.ON_ENGINE[strategy])
    found["ddp compiled"] = partial(with_trainer, BASELINE, prepare=_compile_blocks)
    for strategy in COMPILED:
        found[f"{strategy} compiled"] = partial(with_trainer, partial(STRATEGIES[strategy], compile=True))
    if accelerator == "cuda":
        fsdp = partial(FSDPStrategy, auto_wrap_policy={torch.nn.Sequential, torch.nn.TransformerEncoderLayer})
        found["fsdp"] = partial(with_trainer, fsdp, prepare=partial(_mixed_in, _ClipsItself))
        found["deepspeed"] = partial(with_trainer, partial(DeepSpeedStrategy, logging_batch_size_per_gpu=1))
        for ours, theirs in PRECISIONS.items():
            found[f"ddp {theirs}"] = partial(with_trainer, BASELINE, precision=theirs)
            found[f"stoke_ddp {ours}"] = partial(with_trainer, "stoke_ddp", precision=ours)
        found["fsdp bf16-mixed"] = partial(found["fsdp"], precision="bf16-mixed")
        found["stoke_fsdp stoke_bf16"] = partial(found["stoke_fsdp"], precision="stoke_bf16")
        for strategy in ("stoke_ddp", "stoke_fsdp"):
            found[f"{strategy} stoke_bf16 compiled"] = partial(found[f"{strategy} compiled"], precision="stoke_bf16")
    missing = [name for name in found if not _can_run(name, accelerator)]
    return {name: run for name, run in found.items() if name not in missing}, missing


def rival(name):
    """The contender that this one has to match, besides the baseline."""
    strategy, *more = name.split()
    if more and more[0] in PRECISIONS:
        return f"{strategy.removeprefix('stoke_')} {PRECISIONS[more[0]]}"
    return "ddp compiled" if more == ["compiled"] and strategy != BASELINE else hand_written(name)
