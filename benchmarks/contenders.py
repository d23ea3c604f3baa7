"""What is compared. A contender trains a workload for some steps, and returns the time at which each ended."""

import gc
import importlib.util
import time
from functools import partial

import lightning as L
import loops
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from running import DISTRIBUTED, train

BASELINE = "ddp"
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


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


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
    return f"{strategy} by hand"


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
    if accelerator == "cuda":
        fsdp = partial(FSDPStrategy, auto_wrap_policy={torch.nn.Sequential, torch.nn.TransformerEncoderLayer})
        found["fsdp"] = partial(with_trainer, fsdp, prepare=partial(_mixed_in, _ClipsItself))
        found["deepspeed"] = partial(with_trainer, partial(DeepSpeedStrategy, logging_batch_size_per_gpu=1))
        for ours, theirs in PRECISIONS.items():
            found[f"ddp {theirs}"] = partial(with_trainer, BASELINE, precision=theirs)
            found[f"stoke_ddp {ours}"] = partial(with_trainer, "stoke_ddp", precision=ours)
    missing = [name for name in found if not _can_run(name, accelerator)]
    return {name: run for name, run in found.items() if name not in missing}, missing


def rival(name):
    """The contender that this one has to match, besides the baseline."""
    precision = name.partition(" ")[2]
    return f"ddp {PRECISIONS[precision]}" if precision in PRECISIONS else hand_written(name)
