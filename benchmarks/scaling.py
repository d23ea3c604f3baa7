"""Whether costs grow faster than the job: with the number of blocks, of samples, of steps and of fits.

Times are the CPU time of the busier rank, which a busy machine changes little.
"""

import argparse
import gc
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import lightning as L
import psutil
import torch
from running import MIB, describe_machine, on_fresh_ranks, print_row, train
from workloads import WORKLOADS

STRATEGIES = "ddp", "stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"
TINY = WORKLOADS["tiny"]


class Stopwatch(L.Callback):
    """It saves after the last batch, if it has a path."""

    def __init__(self, path=None):
        self.path, self.steps, self.seconds = path, [], {}

    def setup(self, *_, **__):
        self.start = time.process_time()

    def on_train_batch_start(self, *_):
        self.seconds.setdefault("start", time.process_time() - self.start)

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(time.process_time())
        if self.path is not None and trainer.global_step == trainer.max_steps:
            trainer.save_checkpoint(self.path)
            self.seconds["save"] = time.process_time() - self.steps[-1]
        self.last = time.process_time()

    def teardown(self, *_, **__):
        self.seconds["end"] = time.process_time() - self.last


def with_blocks(args, strategy, blocks, folder):
    build, path = TINY._replace(blocks=blocks).build, Path(folder, "saved.ckpt")
    train(TINY.build, 2, "cpu", strategy=strategy)  # for the imports
    first, second = Stopwatch(path), Stopwatch()
    train(build, 8, "cpu", strategy=strategy, callbacks=[first], max_steps=6)
    train(build, 8, "cpu", path, strategy=strategy, callbacks=[second], max_steps=7)
    step = statistics.median(b - a for a, b in pairwise(first.steps[1:]))
    return first.seconds["start"], step, first.seconds["save"], second.seconds["start"], first.seconds["end"]


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitems__(self, indices):
        return torch.zeros(1, TINY.width)


def resuming_late(args, strategy, samples, folder):
    """From nine tenths of a shuffled epoch of a hundred batches."""
    path = Path(folder, "saved.ckpt")
    for watch, steps, ckpt_path in ((Stopwatch(path), 90, None), (Stopwatch(), 91, path)):
        loader = torch.utils.data.DataLoader(Rows(samples), samples // 100 // args.ranks, True, collate_fn=torch.clone)
        arguments = {"callbacks": [watch], "max_steps": steps, "use_distributed_sampler": True}
        train(TINY.build, loader, "cpu", ckpt_path, strategy=strategy, **arguments)
    return watch.seconds["start"]


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss / MIB


def growth(args, strategy):
    """From step 300 to 3,000, and from the third fit of mid to the twentieth."""
    sizes = []

    def note(trainer, *_):
        if trainer.global_step in (300, 3000):
            sizes.append(resident())

    watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=note)
    train(TINY.build, 3000, "cpu", strategy=strategy, callbacks=[watch])
    for number in range(1, 21):
        train(WORKLOADS["mid"]._replace(rows=2).build, 2, "cpu", strategy=strategy)
        if number in (3, 20):
            sizes.append(resident())
    return sizes[1] - sizes[0], sizes[3] - sizes[2]


def largest(results):
    return [max(column) for column in zip(*results, strict=True)]


def show_blocks(args):
    print_row("Strategy", "Blocks", "Set-up, s", "Step, s", "Save, s", "Resume, s", "End, s", header=True)
    for strategy, blocks in ((strategy, blocks) for strategy in args.strategies for blocks in args.blocks):
        with tempfile.TemporaryDirectory() as folder:
            seconds = largest(on_fresh_ranks(args.ranks, with_blocks, args, strategy, blocks, folder))
        print_row(strategy, str(blocks), *(f"{its:.2f}" for its in seconds))


def show_samples(args):
    print_row("Strategy", "Samples", "Resuming late in the epoch, s", header=True)
    for strategy, samples in ((name, n) for name in args.strategies if name != "ddp" for n in (10**6, 10**7)):
        with tempfile.TemporaryDirectory() as folder:
            seconds = max(on_fresh_ranks(args.ranks, resuming_late, args, strategy, samples, folder))
        print_row(strategy, f"{samples:,}", f"{seconds:.2f}")


def show_memory(args):
    print_row("Strategy", "Growth over 2,700 steps, MiB", "Over 17 fits, MiB", header=True)
    for strategy in args.strategies:
        print_row(strategy, *(f"{its:+.1f}" for its in largest(on_fresh_ranks(args.ranks, growth, args, strategy))))


def main():
    parts = {"blocks": show_blocks, "samples": show_samples, "memory": show_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES)
    parser.add_argument("--blocks", nargs="+", type=int, default=[200, 2000])
    parser.add_argument("--ranks", type=int, default=2)
    parser.set_defaults(accelerator="cpu")
    args = parser.parse_args()
    print(f"{args.ranks} cpu ranks, one thread each; {describe_machine()}")
    for part in args.parts:
        print()
        parts[part](args)


if __name__ == "__main__":
    main()
