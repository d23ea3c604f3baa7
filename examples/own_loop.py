"""A training loop of your own on the `Stoke` object: a linear model learns to add up its inputs, from noisy sums.

Without --distributed, run it with python. With it, start the ranks with torchrun or horovodrun.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DistributedSampler, TensorDataset

from stoke_lightning import AMPConfig, ClipGradNormConfig, Stoke, StokeOptimizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distributed", choices=["ddp", "horovod", "deepspeed"])
    parser.add_argument("--fp16", choices=["amp", "apex_O1", "apex_O2", "deepspeed", "bf16"])
    parser.add_argument("--oss", action="store_true", help="shard the optimizer state")
    parser.add_argument("--sddp", action="store_true", help="with --oss, shard the gradients too")
    parser.add_argument("--fsdp", action="store_true", help="in place of those two, shard the weights too")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--batch-size", type=int, default=8, help="of one rank")
    parser.add_argument("--epochs", type=int, default=3, help="in all, with those before --resume")
    parser.add_argument("--resume", type=Path, help="a checkpoint, saved under any flags")
    parser.add_argument("--out", default="runs/own_loop", help="folder for the checkpoint")
    args = parser.parse_args()
    if args.resume and not args.resume.is_file():
        parser.error(f"there is no checkpoint at {args.resume}")

    torch.manual_seed(0)
    inputs = torch.randn(512, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True) + 0.1 * torch.randn(512, 1))
    stoke = Stoke(
        model=torch.nn.Linear(8, 1),
        optimizer=StokeOptimizer(optimizer=torch.optim.SGD, optimizer_kwargs={"lr": 0.03, "momentum": 0.5}),
        loss=torch.nn.MSELoss(),
        batch_size_per_device=args.batch_size,
        grad_accum_steps=2,
        grad_clip=ClipGradNormConfig(max_norm=2.0, norm_type=2.0),
        gpu=args.gpu,
        fp16=args.fp16,
        distributed=args.distributed,
        fairscale_oss=args.oss,
        fairscale_sddp=args.sddp,
        fairscale_fsdp=args.fsdp,
        configs=[AMPConfig(init_scale=1024)],
    )
    sampler = DistributedSampler(dataset, stoke.world_size, stoke.rank)
    loader = stoke.DataLoader(dataset, sampler=sampler)

    done = stoke.load(args.resume.parent, args.resume.name)["epochs"] if args.resume else 0
    for epoch in range(done, args.epochs):
        sampler.set_epoch(epoch)
        for rows, targets in loader:
            loss = stoke.loss(stoke.model(rows), targets)
            stoke.backward(loss)
            stoke.step()
        stoke.print_ema_loss()
    stoke.save(args.out, name="sums", extras={"epochs": max(done, args.epochs)})
    stoke.close()


if __name__ == "__main__":
    main()
