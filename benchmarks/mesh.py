"""Tensor and context parallelism on a Llama: what a rank holds, the time of a step, and `stoke plan` against the peak.

The peak is the fullest rank's resident size, less that after a run of a tiny model, which has loaded all code.
"""

import argparse
import gc
import logging
import os
import statistics
import time
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from running import MIB, describe_machine, on_fresh_ranks, print_row, train

from stoke_lightning import StokeDDPStrategy, StokeFSDPStrategy, StokeOSSSDDPStrategy
from stoke_lightning.sharding.tensor import ShardedTensor

CLASSES = {"stoke_ddp": StokeDDPStrategy, "stoke_oss_sddp": StokeOSSSDDPStrategy, "stoke_fsdp": StokeFSDPStrategy}
WORDS = 2048


class Llama(L.LightningModule):
    def __init__(self, width: int = 512, blocks: int = 6, rows: int = 2, length: int = 256):
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": blocks}
        config = transformers.LlamaConfig(
            vocab_size=WORDS, **sizes, num_attention_heads=8, num_key_value_heads=4, use_cache=False
        )
        self.model, self.shape = transformers.LlamaForCausalLM(config), (rows, length)

    def batches(self, count):
        return torch.randint(WORDS, (count, *self.shape), generator=torch.Generator().manual_seed(0)).unbind()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.batches(1), batch_size=None)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class WithTorchsPlan(Llama):
    """What Lightning's `ModelParallelStrategy` needs."""

    def configure_model(self):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        styles, plan = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}, self.model.config.base_model_tp_plan
        mesh = self.device_mesh
        parallelize_module(self.model.model, mesh["tensor_parallel"], {key: styles[its]() for key, its in plan.items()})

    def configure_gradient_clipping(self, *_, **__):
        """torch's raises on a mixture of meshes, so this side does without."""


def strategy_of(name, tensor=1, context=1, recomputes=False):
    settings = {"tensor_parallel": tensor, "context_parallel": context} if tensor * context > 1 else {}
    if name == "stoke_ddp" and not settings:  # the default, which a benchmark's own hooks would turn off
        settings["gradient_as_bucket_view"] = True
    return CLASSES[name](**settings, **({"activation_checkpointing": True} if recomputes else {}))


def shares(args, *choice):
    """The bytes of the blocks' weights that this rank holds, and of the other tensors that they save for backward."""
    module, saved, found = Llama(), {}, []

    def note(tensor):
        if tensor.shape[-2:] not in shapes:
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def look(*_):
        params = module.model.model.layers.parameters()
        held = sum((p.value.local if isinstance(p, ShardedTensor) else p).nbytes for p in params)
        found.append((held, sum(saved.values())))
        saved.clear()

    matrices = [param.shape for param in module.model.model.layers.parameters() if param.ndim == 2]
    cuts = [(1, 1), (1, 2), (2, 1)]
    shapes = {(m[0] // a, m[1] // b)[::way] for m in matrices for a, b in cuts for way in (1, -1)}
    module.shape = 2, 200  # so that no activation has the shape of a weight
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    for block in module.model.model.layers:
        block.register_forward_pre_hook(lambda *_: hooks.__enter__() and None)
        block.register_forward_hook(lambda *_: hooks.__exit__())
    looks = L.pytorch.callbacks.LambdaCallback(on_before_backward=look)
    train(lambda: module, 2, "cpu", strategy=strategy_of(*choice), callbacks=[looks])
    return found[-1]


def step_times(args, name):
    """The two take turns."""
    times = {"ours": [], "Lightning's": []}
    for number in range(args.rounds):
        for side in [*times][:: (-1) ** number]:
            marks, is_ours = [], side == "ours"
            clock = L.pytorch.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, marks=marks: marks.append(time.perf_counter())
            )
            strategy = (
                strategy_of(name, tensor=2)
                if is_ours
                else ModelParallelStrategy(
                    tensor_parallel_size=2, data_parallel_size=torch.distributed.get_world_size() // 2
                )
            )
            train(Llama if is_ours else WithTorchsPlan, 6, "cpu", strategy=strategy, callbacks=[clock])
            times[side].append(statistics.median(b - a for a, b in pairwise(marks[1:])))
    return times


def resident(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))


def peak(args, *choice):
    """From the second step on, when the optimizer has its state."""
    train(lambda: Llama(64, 2, 2, 16), 2, "cpu", strategy=strategy_of(*choice))
    gc.collect()
    before, peaks = resident("VmRSS"), []

    def after_batch(*_):
        peaks.append(resident("VmHWM"))
        Path("/proc/self/clear_refs").write_text("5")

    looks = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    train(Llama, 3, "cpu", strategy=strategy_of(*choice), callbacks=[looks])
    return max(peaks[1:]) - before


def peaks(args, choices):
    return [peak(args, *choice) for choice in choices]


def show_shares(args):
    print_row(
        "2 ranks of `stoke_ddp`", "The blocks' weights, MiB", "Share", "Their activations, MiB", "Share", header=True
    )
    whole = None
    for label, mesh in {"no mesh": (1, 1), "`tensor_parallel=2`": (2, 1), "`context_parallel=2`": (1, 2)}.items():
        most = [max(column) for column in zip(*on_fresh_ranks(2, shares, args, "stoke_ddp", *mesh), strict=True)]
        whole = whole or most
        print_row(
            label, *(text for a, b in zip(most, whole, strict=True) for text in (f"{a / MIB:.1f}", f"{a / b:.2f}"))
        )


def show_times(args):
    print_row("`tensor_parallel=2`", "`ModelParallelStrategy`, ms", "Ratio (range)", header=True)
    for name, size in (("stoke_ddp", 2), ("stoke_fsdp", 2)):
        ours, theirs = on_fresh_ranks(size, step_times, args, name)[0].values()
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"  # noqa: RUF001
        print_row(f"`{name}`, {size} ranks", f"{1000 * statistics.median(theirs):.0f}", ratio)


def show_plan(args):
    from stoke_lightning.cli.plan import estimate

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or the heap's holes would count
    print_row("Ranks", "Strategy", "Tensor", "Context", "Recomputes", "Planned, MiB", "Peak, MiB", "Ratio", header=True)
    for size in (2, 4):
        rows = estimate(["--model", "mesh.Llama"], size, 8)[0]
        rows = [row for row in rows if not (row.choice.recomputes and row.choice.has_mesh)]
        rows = [row for row in rows if size == 2 or row.choice.tensor == row.choice.context or row.choice.tensor == 2]
        choices = [(r.choice.strategy, r.choice.tensor, r.choice.context, r.choice.recomputes) for r in rows]
        found = map(max, zip(*on_fresh_ranks(size, peaks, args, choices), strict=True))
        for row, (name, *mesh, recomputes), most in zip(rows, choices, found, strict=True):
            figures = f"{row.memory / MIB:.0f}", f"{most / MIB:.0f}", f"{row.memory / most:.2f}"
            print_row(str(size), f"`{name}`", *map(str, mesh), "yes" if recomputes else "", *figures)


def main():
    parts = {"shares": show_shares, "times": show_times, "plan": show_plan}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(namespace=argparse.Namespace(accelerator="cpu"))
    print(describe_machine())
    for name in args.parts:
        print()
        parts[name](args)


if __name__ == "__main__":
    main()
