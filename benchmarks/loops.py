"""Hand-written loops, in fp32. Each takes a module on its device, and yields the function that takes one step.

Those on an engine are as its documentation has them, with torch's fused AdamW.
"""

from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from stoke_lightning.distributed.ranks import TorchRanks

CLIP = 1.0
AdamW = partial(torch.optim.AdamW, lr=1e-4)
FusedAdamW = partial(AdamW, fused=True)


def stepping(model, optimizer, clip=None):
    def step(batch):
        loss = model(batch)
        model.zero_grad(set_to_none=True)
        loss.backward()
        clip(CLIP) if clip else clip_grad_norm_(optimizer.param_groups[0]["params"], CLIP)
        optimizer.step()

    return step


@contextmanager
def plain_ddp(model):
    yield stepping(DistributedDataParallel(model), AdamW(model.parameters()))


@contextmanager
def tuned_ddp(model):
    yield stepping(DistributedDataParallel(model, gradient_as_bucket_view=True), FusedAdamW(model.parameters()))


@contextmanager
def limit(model):
    """No communication, and this rank's share of the optimizer's work."""
    shares = [[] for _ in range(dist.get_world_size())]
    for param in sorted(model.parameters(), key=torch.numel, reverse=True):
        min(shares, key=lambda share: sum(map(torch.numel, share))).append(param)
    yield stepping(model, FusedAdamW(shares[dist.get_rank()]))


@contextmanager
def accelerate(model):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    from stoke_lightning.utils.overrides import environment

    size = str(dist.get_world_size())
    with environment({"RANK": str(dist.get_rank()), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}):
        accelerator = Accelerator(cpu=model.device.type == "cpu")
    assert accelerator.num_processes == dist.get_world_size()
    model, optimizer = accelerator.prepare(model, AdamW(model.parameters()))

    def step(batch):
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()

    yield step
    AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def oss(model):
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.AdamW, lr=1e-4, fused=True)
    yield stepping(DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer)


@contextmanager
def oss_sddp(model):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), torch.optim.AdamW, lr=1e-4, fused=True)
    # Its buckets give wrong weights when gradients are set to None.
    yield stepping(ShardedDataParallel(model, optimizer, reduce_buffer_size=0), optimizer, optimizer.clip_grad_norm)


def shard_blocks(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


@contextmanager
def fsdp(model):
    shard_blocks(model, dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, model.device.type))
    yield stepping(model, FusedAdamW(model.parameters()))


@contextmanager
def fairscale_fsdp(model):
    from fairscale.nn.data_parallel import FullyShardedDataParallel

    from stoke_lightning.engines.fairscale_fsdp.engine import library_on

    arguments = {"process_group_reduce_scatter": dist.group.WORLD, "compute_device": model.device}
    with library_on(model.device):
        for number, block in enumerate(model.blocks):
            model.blocks[number] = FullyShardedDataParallel(block, dist.group.WORLD, **arguments)
        model = FullyShardedDataParallel(model, dist.group.WORLD, **arguments)
        params = list(model.parameters())

        def clip(limit):  # its own moves the norm to a GPU
            square = torch.nn.utils.get_total_norm([param.grad for param in params]).square()
            dist.all_reduce(square)
            torch.nn.utils.clip_grads_with_norm_(params, limit, square.sqrt())

        yield stepping(model, FusedAdamW(params), clip)


@contextmanager
def horovod(model):
    import horovod.torch as hvd

    from stoke_lightning.engines.horovod import session

    with session.running(TorchRanks(model.device), session.Place(0, dist.get_rank(), None), None):
        optimizer = hvd.DistributedOptimizer(FusedAdamW(model.parameters()), model.named_parameters())

        def step(batch):
            loss = model(batch)
            model.zero_grad()
            loss.backward()
            optimizer.synchronize()
            clip_grad_norm_(model.parameters(), CLIP)
            with optimizer.skip_synchronize():
                optimizer.step()

        yield step


@contextmanager
def deepspeed(model, stage):
    from stoke_lightning.engines.deepspeed import library

    library.choose_accelerator(model.device)
    from deepspeed import initialize

    numel = sum(param.numel() for param in model.parameters())
    # The strategy's bucket sizes, since DeepSpeed's own would hold the whole of these models.
    config = library.engine_config({"zero_optimization": {"stage": stage}}, torch.float32, numel)
    with ExitStack() as stack:
        with library.starting(model.device):
            optimizer = FusedAdamW(model.parameters())
            engine = initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": CLIP})[0]
        stack.callback(engine.destroy)

        def step(batch):
            engine.backward(engine(batch))
            engine.step()

        yield step


# By the strategy that runs on the same engine.
ON_ENGINE = {
    "stoke_ddp": tuned_ddp,
    "stoke_oss": oss,
    "stoke_oss_sddp": oss_sddp,
    "stoke_fsdp": fsdp,
    "stoke_fairscale_fsdp": fairscale_fsdp,
    "stoke_horovod": horovod,
    **{f"stoke_deepspeed{f'_zero{stage}' if stage else ''}": partial(deepspeed, stage=stage) for stage in range(4)},
}
