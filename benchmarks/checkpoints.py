"""Time and peak memory of saving and resuming, beside Lightning's `ddp`. Linux only.

Each case has fresh ranks. A rank's peak resident size is reset before each phase, and compared with that of training.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch.distributed as dist
from running import describe_machine, on_fresh_ranks, print_row, train
from workloads import WORKLOADS, Blocks

from stoke_lightning import StokeCheckpointIO
from stoke_lightning.checkpoint.storage import records
from stoke_lightning.checkpoint.storage.file_reading import Archive
from stoke_lightning.trainer import state

SIZES = {"10M": {"width": 320}, "32M": {"width": 576}, "101M": {"width": 1024}}
PLUGINS = {
    "file": StokeCheckpointIO,
    "folder": partial(StokeCheckpointIO, "folder"),
    "asynchronous": partial(StokeCheckpointIO, "folder", asynchronous=True),
}
BASELINE = ("ddp", "file")
# The heap of a rank goes on growing for some steps.
WARM_UP_STEPS = 8


def peak_since_last_call():
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def timed(function, seconds):
    def call(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - start)
        return result

    return call


class Saves(L.Callback):
    """Saves before each later step. An asynchronous save goes on through that step, and then is waited for."""

    def __init__(self, path):
        self.path = path
        self.result = {"stalls": [], "fsyncs": [], "saving_mib": 0}

    def on_train_batch_end(self, trainer, *_):
        getattr(trainer.strategy.checkpoint_io, "wait", lambda: None)()
        if trainer.global_step == WARM_UP_STEPS:
            self.result["training_mib"] = peak_since_last_call()
        elif trainer.global_step > WARM_UP_STEPS:
            self.result["saving_mib"] = max(self.result["saving_mib"], peak_since_last_call())
        if WARM_UP_STEPS <= trainer.global_step < trainer.num_training_batches:
            self.save(trainer)

    def save(self, trainer):
        waits, fsync = [], os.fsync
        os.sync()  # so that no save pays for the one before it
        dist.barrier()
        os.fsync, start = timed(fsync, waits), time.perf_counter()
        trainer.save_checkpoint(self.path)
        self.result["stalls"].append(time.perf_counter() - start)
        os.fsync = fsync
        self.result["fsyncs"].append(sum(waits))


class Resumes(L.Callback):
    def setup(self, *_, **__):
        self.start = time.perf_counter()

    def on_train_start(self, *_):
        self.seconds = time.perf_counter() - self.start


def run(args, size, strategy, kind, steps, callback, ckpt_path=None):
    plugins = None if (strategy, kind) == BASELINE else [PLUGINS[kind]()]
    model = partial(Blocks, WORKLOADS["large"]._replace(**SIZES[size]))
    train(model, steps, "cpu", ckpt_path, strategy=strategy, plugins=plugins, callbacks=[callback])


def save(args, size, strategy, kind, path):
    run(args, size, strategy, kind, WARM_UP_STEPS + args.saves, saves := Saves(path))
    return saves.result


def resume(args, size, strategy, kind, path):
    # The ranks read a file once more for its checksums, and wait for each other. One rank alone does so as it opens it.
    whole_file = (state, "check_checkpoint") if args.ranks > 1 else (Archive, "check")
    # A folder's are computed on what is being loaded, and then combined.
    parts = [whole_file] if kind == "file" else [(records, "crc32"), (records.Record, "_matches")]
    spent = []
    for owner, name in parts:
        setattr(owner, name, timed(getattr(owner, name), spent))
    run(args, size, strategy, kind, WARM_UP_STEPS + args.saves + 1, resumes := Resumes(), path)
    return {"seconds": resumes.seconds, "checking": sum(spent), "mib": peak_since_last_call()}


def measure(args, size, strategy, kind):
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        case = size, strategy, kind, f"{folder}/a.ckpt"
        saved = on_fresh_ranks(args.ranks, save, args, *case)
        count = 0 if kind == "asynchronous" else args.resumes
        resumes = [on_fresh_ranks(args.ranks, resume, args, *case) for _ in range(count)]
    result = {"size": size, "strategy": strategy, "kind": kind, "stall_s": statistics.median(saved[0]["stalls"])}
    result["fsync_share"] = sum(saved[0]["fsyncs"]) / sum(saved[0]["stalls"])
    result["training_mib"] = max(rank["training_mib"] for rank in saved)
    result["saving_rise"] = max(rank["saving_mib"] / rank["training_mib"] for rank in saved) - 1
    if resumes:
        first = result["resumes"] = [ranks[0] for ranks in resumes]
        result["resume_s"] = statistics.median(its["seconds"] for its in first)
        result["checksums_add"] = statistics.median(r["checking"] / (r["seconds"] - r["checking"]) for r in first)
        rises = (r["mib"] / s["training_mib"] for ranks in resumes for r, s in zip(ranks, saved, strict=True))
        result["resuming_rise"] = max(rises) - 1
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["101M"])
    parser.add_argument("--strategies", nargs="+", default=["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
    parser.add_argument("--kinds", nargs="+", choices=PLUGINS, default=list(PLUGINS))
    parser.add_argument("--saves", type=int, default=3, help="how many saves the median is of")
    parser.add_argument("--resumes", type=int, default=3, help="how many resumes the median is of")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", help="where to save; by default the temporary folder")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    args.accelerator = "cpu"

    print(f"{args.ranks} cpu ranks, one thread each; {describe_machine()}", end="\n\n")
    times, memory = (
        ("Save, s", "Ratio to ddp", "fsync", "Resume, s", "Checksums"),
        ("Training, MiB", "Saving", "Resuming"),
    )
    print_row("Size", "Strategy", "Format", *times, *memory, header=True)
    results = []
    for size in args.sizes:
        for case in [BASELINE, *((strategy, kind) for strategy in args.strategies for kind in args.kinds)]:
            results.append(result := measure(args, size, *case))
            baseline = next(other for other in results if other["size"] == size)
            result["ratio"] = result["stall_s"] / baseline["stall_s"]
            formats = {"stall_s": ".2f", "ratio": ".2f", "fsync_share": ".0%", "resume_s": ".1f"}
            formats |= {"checksums_add": "+.0%", "training_mib": ".0f", "saving_rise": "+.0%", "resuming_rise": "+.0%"}
            print_row(
                size, *case, *(format(result[key], form) if key in result else "" for key, form in formats.items())
            )
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
