"""Step time and each rank's peak memory, beside Lightning's `ddp`, in one run.

Times come from one group of ranks, in which the strategies take turns, so that a busy spell hits them all.
Memory comes from fresh processes for each strategy, since a process's peak never falls.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
from running import DISTRIBUTED, MIB, describe_machine, on_fresh_ranks, print_row, train
from workloads import WORKLOADS, Blocks

BASELINE = "ddp"
WARM_UP_STEPS = 3


class Clock(L.Callback):
    def __init__(self):
        self.marks = []

    def on_train_batch_end(self, trainer, module, *_):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def run(args, workload, strategy, steps):
    clock, model = Clock(), partial(Blocks, WORKLOADS[workload])
    train(model, steps, args.accelerator, strategy=strategy, precision=args.precision, callbacks=[clock])
    return clock.marks


def measure_times(args, workload):
    """For each strategy, the median step of each round, in milliseconds."""
    rounds = {strategy: [] for strategy in args.strategies}
    for number in range(WORKLOADS[workload].rounds):
        first = number % len(args.strategies)
        for strategy in args.strategies[first:] + args.strategies[:first]:
            marks = run(args, workload, strategy, WARM_UP_STEPS + WORKLOADS[workload].steps)
            rounds[strategy].append(1000 * statistics.median(b - a for a, b in pairwise(marks[WARM_UP_STEPS - 1 :])))
    return rounds


def measure_peak(args, workload, strategy):
    run(args, workload, strategy, steps=3)
    if args.accelerator == "cuda":
        return torch.cuda.max_memory_allocated() / MIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


def compare(args, workload):
    rounds = on_fresh_ranks(args.ranks, measure_times, args, workload)[0]
    for strategy in args.strategies:
        ratios = [ours / base for ours, base in zip(rounds[strategy], rounds[BASELINE], strict=True)]
        wanted = workload in args.peak_of
        yield {
            "workload": workload,
            "strategy": strategy,
            "step_ms": statistics.median(rounds[strategy]),
            "ratio": statistics.median(ratios),
            "ratio_quartiles": statistics.quantiles(ratios, n=4, method="inclusive")[::2],
            "peak_mib": on_fresh_ranks(args.ranks, measure_peak, args, workload, strategy) if wanted else [],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peak-of", nargs="*", choices=WORKLOADS, default=["large"], help="where to measure memory")
    parser.add_argument("--strategies", nargs="+", default=DISTRIBUTED)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    args.strategies = list(dict.fromkeys([BASELINE, *args.strategies]))

    setup = f"{args.ranks} {args.accelerator} ranks, one thread each, {args.precision}; {describe_machine()}"
    print(setup, end="\n\n")
    print_row("Workload", "Strategy", "Step, ms", "Ratio to ddp (quartiles)", "Peak, MiB", header=True)
    results = []
    for workload in args.workloads:
        for result in compare(args, workload):
            results.append(result)
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(result["ratio"], *result["ratio_quartiles"])
            peaks = " / ".join(f"{peak:.0f}" for peak in result["peak_mib"])
            print_row(workload, result["strategy"], f"{result['step_ms']:.1f}", ratio, peaks)
    if args.json:
        args.json.write_text(json.dumps({"setup": setup, "results": results}, indent=2))


if __name__ == "__main__":
    main()
