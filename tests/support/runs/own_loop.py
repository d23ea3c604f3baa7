"""A training loop in the original Stoke's style, and the oracle for it."""

from contextlib import closing
from dataclasses import dataclass

import torch

import stoke_lightning as stoke
from tests.support.oracle import Net, Recipe, global_batches, snapshot
from tests.support.ranks import rank, world_size

OPTIONS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "AdamW": {"lr": 0.02, "eps": 1e-3, "betas": (0.9, 0.95)},
}
DDP = {"distributed": "ddp"}
BACKENDS = {
    "single": {},
    "ddp": DDP,
    "oss": {**DDP, "fairscale_oss": True},
    "sddp": {**DDP, "fairscale_oss": True, "fairscale_sddp": True},
    "fsdp": {**DDP, "fairscale_fsdp": True},
    "horovod": {"distributed": "horovod"},
    **{f"zero{stage}": {"distributed": "deepspeed"} for stage in range(4)},
}


@dataclass(frozen=True)
class Plan(Recipe):
    """One group of all parameters, as `Stoke` makes it."""

    def make_optimizer(self, net):
        return getattr(torch.optim, self.optimizer)(net.parameters(), **OPTIONS[self.optimizer])


SGD, ADAM = Plan(batches=8, epochs=1, accumulate=2), Plan("AdamW", batches=8, epochs=1, accumulate=2, clip=0.5)


def cross_entropy(scores, labels):
    return torch.nn.functional.cross_entropy(scores.float(), labels)


def make(backend, fp16=None, plan=SGD, loss=cross_entropy, configs=(), net=None, **arguments):
    """As a context, at whose end the model is plain. The scales start where they do not overflow."""
    zero = stoke.DeepspeedZeROConfig(stage=int(backend[-1]) if "zero" in backend else 0)
    scale = stoke.DeepspeedFP16Config(initial_scale_power=10, hysteresis=1) if fp16 == "deepspeed" else None
    usual = [stoke.AMPConfig(init_scale=1024), stoke.ApexConfig(max_loss_scale=1024)]
    usual += [stoke.DeepspeedConfig(zero_optimization=zero, fp16=scale)]
    usual += [stoke.DDPConfig(convert_to_sync_batch_norm=plan.batchnorm)]
    clip = stoke.ClipGradConfig if plan.clip_by == "value" else lambda c: stoke.ClipGradNormConfig(c, plan.clip_by)
    settings = {
        "model": Net(plan.batchnorm) if net is None else net,
        "optimizer": stoke.StokeOptimizer(
            optimizer=getattr(torch.optim, plan.optimizer), optimizer_kwargs=OPTIONS[plan.optimizer]
        ),
        "loss": loss,
        "batch_size_per_device": 12 // world_size(),
        "grad_accum_steps": plan.accumulate,
        "grad_clip": plan.clip and clip(plan.clip),
        "fp16": fp16,
        "configs": list({type(config): config for config in (*usual, *configs)}.values()),
        "verbose": False,
    }
    return closing(stoke.Stoke(**settings | BACKENDS[backend] | arguments))


def my_rows(run, count):
    """Through the object's own loader."""
    rows = torch.utils.data.TensorDataset(*map(torch.cat, zip(*global_batches(count), strict=True)))
    sampler = torch.utils.data.DistributedSampler(rows, world_size(), rank(), shuffle=False)
    return list(run.DataLoader(rows, sampler=sampler))


def train_on(run, batches):
    for tokens, features, labels in batches:
        run.backward(run.loss(run.model(tokens, features), labels))
        run.step()


def evaluate(run, batches):
    run.model_access.eval()
    with torch.no_grad():
        for tokens, features, labels in batches:
            run.loss(run.model(tokens, features), labels)
    run.model_access.train()


def loop(backend, fp16=None, plan=SGD, **arguments):
    """With an evaluation of uneven length within a window, and one after a step."""
    with make(backend, fp16, plan, **arguments) as run:
        batches = my_rows(run, plan.batches)
        for part in (batches[:3], batches[3:6], batches[6:]):
            train_on(run, part)
            evaluate(run, batches[: 1 + rank()])
    return snapshot(run.model_access)
