"""Rank processes and Trainers, for the benchmarks."""

import gc
import json
import logging
import os
import platform
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from stoke_lightning.registry import STRATEGIES
from stoke_lightning.strategies.families.distributed import DistributedStrategy

DISTRIBUTED = [
    name for name, make in STRATEGIES.items() if issubclass(getattr(make, "func", make), DistributedStrategy)
]
TIMEOUT = timedelta(minutes=30)
MIB = 2**20


def describe_machine(accelerator="cpu"):
    device = torch.cuda.get_device_name() if accelerator == "cuda" else f"{platform.machine()}, {os.cpu_count()} cores"
    return f"{device}, torch {torch.__version__}, Lightning {L.__version__}"


def print_row(*cells, header=False):
    print("| " + " | ".join(cells) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|", flush=True)


def train(make_model, data, accelerator, ckpt_path=None, use_distributed_sampler=False, **arguments):
    """`data` is a loader, or a number of the model's own batches."""
    gc.collect()  # the last Trainer and its module refer to each other
    torch.manual_seed(0)
    model = make_model()
    trainer = L.Trainer(
        accelerator=accelerator,
        devices=dist.get_world_size(),
        max_epochs=1,
        use_distributed_sampler=use_distributed_sampler,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    loader = torch.utils.data.DataLoader(model.batches(data), batch_size=None) if isinstance(data, int) else data
    trainer.fit(model, loader, ckpt_path=ckpt_path)
    return model


def _rank_main(rank, size, folder, function, args, *arguments):
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    backend = "nccl" if args.accelerator == "cuda" else "gloo"
    if args.accelerator == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{folder}/meeting", TIMEOUT, size, rank)
    Path(folder, f"{rank}.json").write_text(json.dumps(function(args, *arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_fresh_ranks(size, function, args, *arguments):
    """Each rank's result of `function(args, *arguments)`."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank_main, (size, folder, function, args, *arguments), nprocs=size)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]
