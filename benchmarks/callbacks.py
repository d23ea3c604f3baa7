"""What the reporting callbacks add to a step. They are on in every other step of one run, so noise hits both alike."""

import argparse
import statistics
from itertools import pairwise, product

from contenders import now
from running import describe_machine, on_fresh_ranks, print_row, train
from workloads import WORKLOADS, Blocks

from stoke_lightning.callbacks import CheckpointExtras, EMALoss, ParameterCount, StatusReport, SyncedLoss

WARM_UP_STEPS = 4
# By the kind of step, the `every_n` that makes every step one.
STEPS = {"between reports": 10**9, "with a report": 1}


class Alternates(Blocks):
    def on_train_start(self):
        self.callbacks, self.marks = self.trainer.callbacks, []

    def on_train_batch_end(self, outputs, batch, index):
        self.marks.append(now(self.device))
        self.trainer.callbacks = [] if index % 2 else self.callbacks


def measure(args, workload, every_n):
    """In milliseconds: the median step without them, and for each pair of steps the time that they add."""
    callbacks = [SyncedLoss(every_n=every_n, ranks=[]), EMALoss(every_n=every_n, ranks=[])]  # no rank prints
    callbacks += [CheckpointExtras({"run": 1}), ParameterCount(ranks=[]), StatusReport(ranks=[])]
    steps, arguments = WARM_UP_STEPS + 2 * args.pairs + 1, {"strategy": args.strategy, "callbacks": callbacks}
    model = train(lambda: Alternates(WORKLOADS[workload]), steps, args.accelerator, **arguments)
    times = [1000 * (b - a) for a, b in pairwise(model.marks[WARM_UP_STEPS:])]
    return statistics.median(times[1::2]), [on - off for on, off in zip(times[::2], times[1::2], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["tiny", "mid", "large"], default=["tiny", "mid"])
    parser.add_argument("--strategy", default="stoke_ddp")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    print(f"{args.strategy} on {args.ranks} ranks; {describe_machine(args.accelerator)}", end="\n\n")
    print_row("Workload", "Step", "Without them, ms", "Added, ms (quartiles)", "Share", header=True)
    for workload, (kind, every_n) in product(args.workloads, STEPS.items()):
        step, added = on_fresh_ranks(args.ranks, measure, args, workload, every_n)[0]
        low, median, high = statistics.quantiles(added)
        print_row(workload, kind, f"{step:.1f}", f"{median:.2f} ({low:.2f} to {high:.2f})", f"{median / step:.1%}")


if __name__ == "__main__":
    main()
