"""What a rank stages and holds while a model that does not fit starts from a file under `stoke_fsdp`. Linux only."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from running import MIB, describe_machine, on_fresh_ranks, print_row, train
from safetensors.torch import load_file, save_file
from shares import resident
from workloads import WORKLOADS, Blocks

import stoke_lightning as stoke

SOURCES = ("load_state_dict", "load_safetensors", "file", "folder")


def staged_files():
    """The size of each one that this process maps, by inode."""
    files = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "stoke-staging-" in line:
            extent, _, _, _, inode, *_ = line.split()
            start, stop = (int(edge, 16) for edge in extent.split("-"))
            files[inode] = stop - start
    return files


class Loads(Blocks):
    def __init__(self, workload, source, path):
        super().__init__(workload._replace(blocks=0))
        self.workload, self.source, self.path = workload, source, path

    def configure_model(self):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        self.before, self.started = resident("VmRSS"), time.perf_counter()
        with torch.device("cpu" if self.source == "load_state_dict" else "meta"):
            self.blocks = Blocks(self.workload).blocks
        if self.source == "load_state_dict":
            self.load_state_dict(load_file(self.path))
        elif self.source == "load_safetensors":
            stoke.load_safetensors(self, self.path)

    def configure_optimizers(self):
        self.staged = staged_files()
        return super().configure_optimizers()

    def on_fit_start(self):
        self.seconds, self.growth = time.perf_counter() - self.started, resident("VmHWM") - self.before


def paths_of(folder, workload):
    return {source: f"{folder}/{workload}.{'safetensors' if 'load' in source else source}" for source in SOURCES}


def save(args, folder):
    for workload in ("tiny", "large"):
        paths = paths_of(folder, workload)
        for format in ("file", "folder"):
            plugins = [stoke.StokeCheckpointIO(format)]
            model = train(WORKLOADS[workload].build, 0, "cpu", strategy="stoke_single", plugins=plugins)
            model.trainer.save_checkpoint(paths[format])
        save_file(model.state_dict(), paths["load_safetensors"])


def measure(args, folder, source):
    for workload in ("tiny", "large"):  # the first run imports the engine
        path = paths_of(folder, workload)[source]
        make = partial(Loads, WORKLOADS[workload], source, path)
        model = train(make, 0, "cpu", None if "load" in source else path, strategy="stoke_fsdp")
    return model.staged, staged_files(), model.growth, model.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    args = parser.parse_args(namespace=argparse.Namespace(accelerator="cpu"))
    print(f"{args.ranks} ranks; {describe_machine()}", end="\n\n")
    print_row("Source", "Staged at the start, MiB", "After the run", "A rank's growth, MiB", "Seconds", header=True)
    with tempfile.TemporaryDirectory() as folder:
        on_fresh_ranks(1, save, args, folder)
        for source in args.sources:
            *stages, growths, seconds = zip(*on_fresh_ranks(args.ranks, measure, args, folder, source), strict=True)
            totals = [sum({inode: size for its in stage for inode, size in its.items()}.values()) for stage in stages]
            print_row(source, *(f"{nbytes / MIB:.0f}" for nbytes in (*totals, max(growths))), f"{max(seconds):.1f}")


if __name__ == "__main__":
    main()
