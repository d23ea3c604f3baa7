"""Step time and peak memory of every strategy, beside Lightning's own, Accelerate and hand-written loops.

Times come from one group of ranks, in which the contenders take turns, so that a busy spell hits them all.
Memory comes from fresh processes for each, since a process's peak never falls.
"""

import argparse
import json
import random
import resource
import statistics
import sys
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

import torch
from contenders import BASELINE, contenders, rival
from running import MIB, describe_machine, on_fresh_ranks, print_row
from workloads import WORKLOADS

# The first step makes the optimizer's state, and in the second DDP lays out its buckets anew.
WARM_UP_STEPS = 2
# A rank's heap goes on growing for some steps.
MEMORY_STEPS = 6
DEFAULTS = {"cpu": ["tiny", "mid", "large", "transformer"], "cuda": ["tiny", "mid", "large", "transformer-110m"]}


def choose(args):
    found, missing = contenders(args.accelerator)
    if unknown := [p for p in args.only if not any(fnmatchcase(name, p) for name in (*found, *missing))]:
        raise ValueError(f"--only {unknown} matches none of {[*found, *missing]}.")
    asked = {name for name in (*found, *missing) if any(fnmatchcase(name, pattern) for pattern in args.only)}
    chosen = {BASELINE, *asked, *(map(rival, asked) if args.rivals else ())}
    return [[name for name in names if name in chosen] for names in (found, missing)]


def measure_times(args, workload):
    """For each contender, each round's median step and host time, in milliseconds. Also those that cannot run."""
    (names, missing), runs, workload = choose(args), contenders(args.accelerator)[0], WORKLOADS[workload]
    rounds = {name: [] for name in names}
    for number in range(args.rounds or workload.rounds):
        # Rivals are close in the list, and each goes first in every other round.
        for name in names[:: -1 if number % 2 else 1]:
            marks = runs[name](workload, WARM_UP_STEPS + workload.steps, args.accelerator)
            steps = [(b.ended - a.ended, b.queued - a.free) for a, b in pairwise(marks[WARM_UP_STEPS - 1 :])]
            rounds[name].append([1000 * statistics.median(column) for column in zip(*steps, strict=True)])
    return rounds, missing


def measure_peak(args, workload, name):
    contenders(args.accelerator)[0][name](WORKLOADS[workload], MEMORY_STEPS, args.accelerator)
    if args.accelerator == "cuda":
        return torch.cuda.max_memory_allocated() / MIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / MIB


def spread(times, others):
    """The median of the rounds' ratios, and its 90% bootstrap interval."""
    ratios, draw = [time / other for time, other in zip(times, others, strict=True)], random.Random(0)
    medians = [statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=20)
    return {"median": statistics.median(ratios), "low": low, "high": high}


def compare(args, workload):
    both, missing = on_fresh_ranks(args.ranks, measure_times, args, workload)[0]
    rounds = {name: [step for step, _ in its] for name, its in both.items()}
    if missing:
        print_row(workload, ", ".join(missing), "not installed, or not built for this device")
    for name, times in rounds.items():
        result = {"workload": workload, "name": name, "step_ms": statistics.median(times), "rounds_ms": times}
        result["host_ms"] = statistics.median(host for _, host in both[name])
        result["to_ddp"] = spread(times, rounds[BASELINE])
        if rival(name) in rounds:
            result["rival"], result["to_rival"] = rival(name), spread(times, rounds[rival(name)])
        if workload in args.peak_of and not name.endswith(("by hand", "loop", "limit", "compiled")):
            result["peak_mib"] = max(on_fresh_ranks(args.ranks, measure_peak, args, workload, name))
        yield result


def show(result):
    ratios = [result.get(key) for key in ("to_ddp", "to_rival")]
    ratios = ["{median:.2f} ({low:.2f} to {high:.2f})".format(**ratio) if ratio else "" for ratio in ratios]
    peak = f"{result['peak_mib']:.0f}" if "peak_mib" in result else ""
    print_row(
        result["workload"], result["name"], *(f"{result[key]:.1f}" for key in ("step_ms", "host_ms")), *ratios, peak
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--peak-of", nargs="*", choices=WORKLOADS, default=["large", "transformer-110m"])
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of names")
    parser.add_argument("--rivals", action=argparse.BooleanOptionalAction, default=True, help="run their rivals too")
    parser.add_argument("--rounds", type=int, help="by default the workload's own number")
    parser.add_argument("--accelerator", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, help="by default 2 on CPU, and one for each GPU")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the JSON and the plot")
    args = parser.parse_args()
    args.ranks = args.ranks or (torch.cuda.device_count() if args.accelerator == "cuda" else 2)
    args.out.mkdir(parents=True, exist_ok=True)

    setup = f"{args.ranks} {args.accelerator} ranks, one thread each; {describe_machine(args.accelerator)}"
    print(setup, end="\n\n")
    print_row("Workload", "Contender", "Step, ms", "Host, ms", "To ddp", "To its rival", "Peak, MiB", header=True)
    report = {"setup": setup, "accelerator": args.accelerator, "results": []}
    for workload in args.workloads or DEFAULTS[args.accelerator]:
        for result in compare(args, workload):
            show(result)
            report["results"].append(result)
            (args.out / "results.json").write_text(json.dumps(report, indent=1))
    if any("peak_mib" in result for result in report["results"]):
        from plot import draw

        draw(report, args.out / "time-and-memory.svg")


if __name__ == "__main__":
    main()
