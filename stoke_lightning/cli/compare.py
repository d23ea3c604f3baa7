"""`stoke compare`."""

import importlib.util
import json
import shlex
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from stoke_lightning.callbacks.profiling.rate import RateProfiler
from stoke_lightning.cli.availability import obstacle
from stoke_lightning.cli.job import Job
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.text import print_table, printable
from stoke_lightning.cli.trials.plot import Point, draw
from stoke_lightning.cli.trials.processes import Failed, on_ranks
from stoke_lightning.cli.trials.trial import MESH_CLASSES, Trial, has_class, tensor_plan_of
from stoke_lightning.registry import LIGHTNING_PRECISIONS, PRECISIONS, REFUSED_PAIRS, STRATEGIES
from stoke_lightning.strategies.families.distributed import DistributedStrategy
from stoke_lightning.utils.settings import suggest

# The default precisions. The others duplicate these, or keep no master weights.
_KINDS = ["32-true", "stoke_bf16", "stoke_amp", "stoke_apex_o2", "stoke_deepspeed_bf16"]
# The first step makes the optimizer's state, and in the second DDP lays out its buckets anew.
_WARM_UP_STEPS = 2
# Timings that are closer than this do not tell pairs apart.
_AS_FAST = 0.95
_AXES = "tensor_parallel", "context_parallel"


def run(options: Namespace, config_arguments: list[str]) -> int:
    strategies = _names("--strategies", options.strategies, [*STRATEGIES])
    precisions = _names("--precisions", options.precisions, [*PRECISIONS, *LIGHTNING_PRECISIONS]) or _KINDS
    if options.plot is not None:
        _check_plot(Path(options.plot))
    trial = Trial(config_arguments, _WARM_UP_STEPS + options.steps, "stoke_ddp", "32-true", timed=True)
    rows, points, arguments = [], [], {}
    with tempfile.TemporaryDirectory() as scratch:
        job = trial.parse()
        trainer = trial.plan(job, Path(scratch))
        device, own = trainer.strategy.root_device, job.trainer_arguments()["strategy"]
        one_device = [device.index] if device.type == "cuda" else 1
        names = strategies or [name for name in STRATEGIES if not obstacle(name, device)]
        if options.meshes and not MESH_CLASSES.keys() & names:
            raise Mistake(f"--meshes needs one of {', '.join(MESH_CLASSES)} among --strategies.")
        meshes = {
            name: [None] if name not in MESH_CLASSES or not options.meshes else [(1, 1), *options.meshes]
            for name in names
        }
        pairs = [(name, mesh, its) for name in names for mesh, its in product(dict.fromkeys(meshes[name]), precisions)]
        for number, (strategy, mesh, precision) in enumerate(pairs, start=1):
            label = strategy + "".join(
                f" {axis}={size}" for axis, size in zip(_AXES, mesh or (), strict=False) if size > 1
            )
            print(f"[{number}/{len(pairs)}] {label} {precision}", file=sys.stderr, flush=True)
            try:
                if reason := REFUSED_PAIRS.get((strategy, precision)) or obstacle(strategy, device):
                    raise Failed(reason)
                size = trainer.world_size if isinstance(STRATEGIES[strategy](), DistributedStrategy) else 1
                is_own = mesh is None and getattr(own, "strategy_name", None) == strategy  # which has its settings
                pair = replace(
                    trial,
                    strategy=None if is_own else strategy,
                    mesh=mesh,
                    precision=precision,
                    devices=one_device if strategy == "stoke_single" else None,
                )
                results = on_ranks(size, options.timeout, Path(scratch, str(number)), _measure, pair)
            except Failed as failure:
                rows.append([label, precision, "-", "-", f"failed: {' '.join(str(failure).split())[:200]}"])
                continue
            rate, peak = results[0][0], max(peak for _, peak in results)
            rows.append([label, precision, f"{rate:.1f}", f"{peak:.0f}", ""])
            points.append(Point(f"{label} {precision}", peak, rate))
            arguments[points[-1].name] = [*strategy_arguments(job, strategy, mesh), "--trainer.precision", precision]
    memory = "CUDA" if device.type == "cuda" else "resident"
    print_table([["strategy", "precision", "samples/s", f"peak {memory} MiB", ""], *rows])
    if not points:
        raise Mistake("No pair ran. `stoke fit --dry_run` shows the whole error.")
    print(f"\nRecommended: {shlex.join(arguments[recommend(points).name])}")
    print(f"It takes the least memory of those within {1 - _AS_FAST:.0%} of the fastest. Check it with `stoke verify`.")
    if options.plot is not None:
        title = f"{job.config['model']['class_path']}, {trainer.world_size} {device.type} device(s)"
        draw({title: points}, "Samples a second", device.type == "cuda", options.plot)
        print(f"Wrote {printable(options.plot)}")
    return 0


def strategy_arguments(job: Job, strategy: str, mesh: tuple[int, int] | None) -> list[str]:
    """Those that give what was timed. Naming a class drops the config's settings, also if it has that class."""
    keeps_settings = mesh is not None and has_class(job, MESH_CLASSES[strategy])
    if mesh is None or (mesh == (1, 1) and not keeps_settings):
        return ["--trainer.strategy", strategy]
    settings: dict[str, object] = dict(zip(_AXES, mesh, strict=True))
    if plan := tensor_plan_of(job):
        settings["tensor_plan"] = plan if mesh[0] > 1 else None
    named = [] if keeps_settings else ["--trainer.strategy", MESH_CLASSES[strategy]]
    return [*named, *(f"--trainer.strategy.{name}={json.dumps(value)}" for name, value in settings.items())]


def recommend(points: list[Point]) -> Point:
    fastest = max(point.value for point in points)
    return min((point for point in points if point.value >= _AS_FAST * fastest), key=lambda point: point.memory)


def _names(option: str, given: list[str] | None, known: list[str]) -> list[str]:
    names = [name.lower() for word in given or () for name in word.replace(",", " ").split()]
    for name in names:
        if name not in known:
            raise Mistake(f"{option} does not know {name!r}.{suggest(name, known)} The names are: {', '.join(known)}.")
    return list(dict.fromkeys(names))


def _check_plot(path: Path) -> None:
    """Before the runs, which may take an hour."""
    if importlib.util.find_spec("matplotlib") is None:
        raise Mistake("--plot needs matplotlib. Install it with: pip install matplotlib")
    if path.suffix.lower() not in (".svg", ".png", ".pdf") or not path.parent.is_dir():
        raise Mistake(f"--plot {path} must end in .svg, .png or .pdf, and lie in a folder that exists.")


def _measure(folder: Path, trial: Trial) -> tuple[float | None, float]:
    """The samples a second of all ranks, and this rank's peak in MiB."""
    job = trial.parse()
    job.build()
    given = job.trainer_arguments()
    profiler = RateProfiler(
        every_n_steps=trial.steps,
        warmup_batches=_WARM_UP_STEPS * given["accumulate_grad_batches"],
        batch_size_fn=next((c.batch_size_fn for c in given["callbacks"] if isinstance(c, RateProfiler)), None),
    )
    trainer = trial.trainer(job, folder, profiler)
    trial.fit(job, trainer)
    if profiler.global_rate is None:
        raise Mistake("no step was timed; raise --steps")
    if trainer.strategy.root_device.type == "cuda":
        peak = max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    else:
        import resource  # Windows has none, and the other commands run there

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return profiler.global_rate, peak / 2**20
