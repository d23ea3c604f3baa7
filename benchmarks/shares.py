"""The bytes that a rank holds, beside ZeRO's arithmetic, and its memory while a model is built in `configure_model`."""

import argparse
import gc
import sys
from functools import partial
from pathlib import Path

import torch
from running import DISTRIBUTED, MIB, describe_machine, on_fresh_ranks, print_row, train
from workloads import WORKLOADS, Blocks

from stoke_lightning.sharding.tensor import ShardedParameter, ShardedTensor

# Weights, gradients, and optimizer state with any masters: bytes for each parameter, and the stage that divides them.
BYTES = {"32-true": (4, 4, 8), "stoke_apex_o2": (2, 2, 12)}
FROM_STAGE = (3, 2, 1)
STAGES = {
    **dict.fromkeys(DISTRIBUTED, 0),
    **dict.fromkeys(("stoke_oss", "stoke_deepspeed_zero1"), 1),
    **dict.fromkeys(("stoke_oss_sddp", "stoke_deepspeed_zero2"), 2),
    **dict.fromkeys(("stoke_fsdp", "stoke_fairscale_fsdp", "stoke_deepspeed_zero3"), 3),
}


def storage_bytes(tensors):
    """Whole storages, once each, so that a view counts as what it keeps alive."""
    tensors = [t.value.local if type(t) in (ShardedTensor, ShardedParameter) else t for t in tensors]
    storages = [t.untyped_storage() for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Held(Blocks):
    def backward(self, loss):
        super().backward(loss)
        self.before_reduction = storage_bytes(param.grad for param in self.parameters())

    def on_after_backward(self):
        strategy = self.trainer.strategy
        masters = [shard.master for shard in strategy.engine.view if shard.has_own_master]
        state = [value for entry in self.trainer.optimizers[0].state.values() for value in entry.values()]
        gradients = storage_bytes(param.grad for param in self.parameters())
        if STAGES[strategy.strategy_name] < 2:  # DeepSpeed's stage 1 drops the other ranks' parts once it has reduced
            gradients = max(gradients, self.before_reduction)
        gc.collect()  # what an earlier run's finalizers let go of
        everything = storage_bytes(gc.get_objects())
        self.held = [storage_bytes(self.parameters()), gradients, storage_bytes(masters + state), everything]


def measure_shares(args):
    results = {}
    for strategy in args.strategies:
        for precision in BYTES:
            workload = WORKLOADS["mid"]._replace(rows=1)
            model = train(partial(Held, workload), 2, args.accelerator, strategy=strategy, precision=precision)
            results[f"{strategy} {precision}"] = model.held, sum(param.numel() for param in model.parameters())
            del model
    return results


def print_shares(args):
    """Returns the largest departure from the arithmetic."""
    print_row("Ranks", "Strategy", "Precision", "Weights", "Gradients", "Optimizer", "All tensors", header=True)
    worst = 0
    for size in args.ranks:
        ranks = on_fresh_ranks(size, measure_shares, args)
        for key, (_, count) in ranks[0].items():
            strategy, precision = key.split()
            shares = [1 / size if STAGES[strategy] >= stage else 1 for stage in FROM_STAGE]
            expected = [count * each * share for each, share in zip(BYTES[precision], shares, strict=True)]
            expected.append(sum(expected))
            ratios = [max(rank[key][0][index] for rank in ranks) / value for index, value in enumerate(expected)]
            worst = max(worst, *(abs(ratio - 1) for ratio in ratios[:3]))
            print_row(str(size), strategy, precision, *(f"{ratio:.2f}" for ratio in ratios))
    return worst


def resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


class BuiltLate(Blocks):
    def __init__(self, workload):
        super().__init__(workload._replace(blocks=0))
        self.workload = workload

    def configure_model(self):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        self.before = resident("VmRSS")
        self.blocks = Blocks(self.workload).blocks

    def on_fit_start(self):
        self.growth = resident("VmHWM") - self.before


def measure_building(args, strategy):
    for workload in ("tiny", "large"):  # the first run imports the engine
        model = train(partial(BuiltLate, WORKLOADS[workload]), 0, args.accelerator, strategy=strategy)
    return model.growth, sum(param.nbytes for param in model.parameters())


def print_building(args):
    print_row("Ranks", "Strategy", "Model, MiB", "Peak growth until it is wrapped, MiB", header=True)
    for strategy in (name for name in args.strategies if name == "stoke_ddp" or STAGES[name] == 3):
        growths, sizes = zip(*on_fresh_ranks(max(args.ranks), measure_building, args, strategy), strict=True)
        print_row(str(max(args.ranks)), strategy, f"{sizes[0] / MIB:.0f}", f"{max(growths) / MIB:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=DISTRIBUTED, default=DISTRIBUTED)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    args = parser.parse_args()
    print(f"The fullest rank's bytes, as a ratio to ZeRO's arithmetic; {describe_machine()}", end="\n\n")
    print(f"\nWeights, gradients and optimizer state are within {print_shares(args):.1%} of it.\n")
    if sys.platform == "linux":
        print_building(args)


if __name__ == "__main__":
    main()
