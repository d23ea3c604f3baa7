"""Step time and peak memory of this checkout, as a ratio to those of another, such as the last commit's.

Each checkout has a group of ranks, and the two take turns, so that a busy spell hits both.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path

import lightning as L
import torch.distributed as dist
from running import MIB, describe_machine, on_fresh_ranks, print_row, train
from workloads import WORKLOADS

WARM_UP_STEPS, MEMORY_STEPS = 4, 6
TIMEOUT = 3600


def step_time(args, workload, strategy):
    marks, workload = [], WORKLOADS[workload]
    clock = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: marks.append(time.perf_counter()))
    train(workload.build, WARM_UP_STEPS + 2 * workload.steps, "cpu", strategy=strategy, callbacks=[clock])
    return statistics.median(b - a for a, b in pairwise(marks[WARM_UP_STEPS - 1 :]))


def take_turns(args):
    """Each side goes first in every other round."""
    times = {}
    for number, (workload, strategy, round_) in enumerate(product(args.workloads, args.only, range(args.rounds))):
        turn = 2 * number + (args.side + round_) % 2
        while not (args.folder / str(turn)).exists():
            time.sleep(0.05)
        times.setdefault(f"{workload} {strategy}", []).append(step_time(args, workload, strategy))
        dist.barrier()
        (args.folder / str(turn + 1)).touch()
    return times


def peak(args, strategy):
    train(WORKLOADS[args.peak_of].build, MEMORY_STEPS, "cpu", strategy=strategy)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


def one_side(args):
    if args.peaks:
        return {strategy: max(on_fresh_ranks(2, peak, args, strategy)) for strategy in args.only}
    return on_fresh_ranks(2, take_turns, args)[0]


def start(checkout, side, folder, *more):
    command = [sys.executable, __file__, *sys.argv[1:], "--side", str(side), "--folder", folder, *more]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=subprocess.PIPE, text=True)


def result_of(process):
    return json.loads(process.communicate(timeout=TIMEOUT)[0].splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("--only", nargs="+", default=["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["tiny", "mid", "transformer"])
    parser.add_argument("--peak-of", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=10)
    for name, kind in (("side", int), ("folder", Path)):
        parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)
    parser.add_argument("--peaks", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args(namespace=argparse.Namespace(accelerator="cpu"))
    if args.side is not None:
        print(json.dumps(one_side(args)))
        return
    checkouts = Path(__file__).parents[1], args.other
    print(f"2 cpu ranks, one thread each; {describe_machine()}\n")
    print_row("Case", "Here", "There", "Ratio (quartiles)", header=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "0").touch()
        here, there = map(result_of, [start(checkout, side, folder) for side, checkout in enumerate(checkouts)])
        for case, times in here.items():
            low, median, high = statistics.quantiles(a / b for a, b in zip(times, there[case], strict=True))
            both = (f"{1000 * statistics.median(its):.1f} ms" for its in (times, there[case]))
            print_row(case, *both, f"{median:.2f} ({low:.2f} to {high:.2f})")
        if args.peak_of:
            here, there = (result_of(start(checkout, 0, folder, "--peaks")) for checkout in checkouts)
            for name, mib in here.items():
                print_row(
                    f"{args.peak_of} {name}", f"{mib:.0f} MiB", f"{there[name]:.0f} MiB", f"{mib / there[name]:.2f}"
                )


if __name__ == "__main__":
    main()
