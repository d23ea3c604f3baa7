"""Step time and each rank's memory, beside Lightning's `ddp`, in one run.

Times come from one group of ranks, in which the strategies take turns, so that a busy spell hits them all.
Memory comes from fresh processes for each strategy, since a process's peak never falls.
"""

import argparse
import gc
import json
import logging
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from workloads import WORKLOADS, Blocks

import stoke_lightning  # noqa: F401  (registers the names)

BASELINE = "ddp"
WARM_UP_STEPS = 3
TIMEOUT = timedelta(minutes=30)
MIB = 2**20


class Meter(L.Callback):
    def __init__(self):
        self.marks, self.held = [], {}

    def on_train_batch_end(self, trainer, module, *_):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    def on_train_end(self, trainer, module):
        """The last step's gradients are still there."""
        state = [value for entry in trainer.optimizers[0].state.values() for value in entry.values()]
        gradients = [param.grad for param in module.parameters() if param.grad is not None]
        self.held = {
            "gradients_mib": sum(tensor.nbytes for tensor in gradients) / MIB,
            "optimizer_mib": sum(tensor.nbytes for tensor in state) / MIB,
        }


def train(args, workload, strategy, steps):
    gc.collect()  # the last Trainer and its module refer to each other
    torch.manual_seed(0)
    model, meter = Blocks(WORKLOADS[workload]), Meter()
    trainer = L.Trainer(
        strategy=strategy,
        precision=args.precision,
        accelerator=args.accelerator,
        devices=args.ranks,
        max_epochs=1,
        use_distributed_sampler=False,
        gradient_clip_val=1.0,
        callbacks=[meter],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(model.batches(WARM_UP_STEPS + steps), batch_size=None))
    return meter


def measure_times(args, workload):
    """For each strategy, the median step of each round, in milliseconds."""
    rounds = {strategy: [] for strategy in args.strategies}
    for number in range(WORKLOADS[workload].rounds):
        first = number % len(args.strategies)
        for strategy in args.strategies[first:] + args.strategies[:first]:
            marks = train(args, workload, strategy, WORKLOADS[workload].steps).marks
            rounds[strategy].append(1000 * statistics.median(b - a for a, b in pairwise(marks[WARM_UP_STEPS - 1 :])))
    return rounds


def measure_memory(args, workload, strategy):
    held = train(args, workload, strategy, steps=3).held
    if args.accelerator == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"peak_mib": peak / MIB, **held}


def rank_main(rank, folder, function, args, *arguments):
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    backend = "nccl" if args.accelerator == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/meeting", TIMEOUT, args.ranks, rank)
    Path(folder, f"{rank}.json").write_text(json.dumps(function(args, *arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_fresh_ranks(function, args, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (folder, function, args, *arguments), nprocs=args.ranks)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(args.ranks)]


def compare(args, workload):
    rounds = on_fresh_ranks(measure_times, args, workload)[0]
    for strategy in args.strategies:
        ratios = [ours / base for ours, base in zip(rounds[strategy], rounds[BASELINE], strict=True)]
        yield {
            "workload": workload,
            "strategy": strategy,
            "step_ms": statistics.median(rounds[strategy]),
            "ratio": statistics.median(ratios),
            "ratio_quartiles": statistics.quantiles(ratios, n=4)[::2],
            "ranks": on_fresh_ranks(measure_memory, args, workload, strategy),
        }


def table_row(result):
    low, high = result["ratio_quartiles"]
    memory = [
        " / ".join(f"{rank[key]:.{0 if rank[key] >= 10 else 2}f}" for rank in result["ranks"])
        for key in ("peak_mib", "gradients_mib", "optimizer_mib")
    ]
    ratio = f"{result['ratio']:.2f} ({low:.2f} to {high:.2f})"
    return (
        "| " + " | ".join([result["workload"], result["strategy"], f"{result['step_ms']:.2f}", ratio, *memory]) + " |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--strategies", nargs="+", default=["stoke_ddp", "stoke_oss", "stoke_oss_sddp"])
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    args.strategies = list(dict.fromkeys([BASELINE, *args.strategies]))

    setup = (
        f"{args.ranks} {args.accelerator} ranks, one thread each, {args.precision}; "
        f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}, Lightning {L.__version__}"
    )
    print(setup, end="\n\n")
    print("| Workload | Strategy | Step, ms | Ratio to ddp (quartiles) | Peak, MiB | Gradients, MiB | Optimizer, MiB |")
    print("|---" * 7 + "|", flush=True)
    results = []
    for workload in args.workloads:
        for result in compare(args, workload):
            results.append(result)
            print(table_row(result), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"setup": setup, "results": results}, indent=2))


if __name__ == "__main__":
    main()
