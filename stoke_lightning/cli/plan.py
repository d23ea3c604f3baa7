"""`stoke plan`."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml  # type: ignore[import-untyped]
from lightning.pytorch.utilities.data import extract_batch_size

from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.planning.costs import DDP, FSDP, OSS, Choice, Costs, Weights
from stoke_lightning.cli.planning.model import Step, with_first_batch
from stoke_lightning.cli.planning.tracing import Trace, trace_step
from stoke_lightning.cli.text import print_table
from stoke_lightning.cli.trials.trial import MESH_CLASSES, Trial, tensor_plan_of
from stoke_lightning.engines.mesh.plan import Plan, divisors, make_plan
from stoke_lightning.engines.mesh.styles import parse_plan
from stoke_lightning.engines.units.choice import assign_parameters, choose_blocks
from stoke_lightning.precision.base import StokePrecision, product_type
from stoke_lightning.registry import STRATEGIES

_GB, _SHOWN = 10**9, 15


class Row(NamedTuple):
    choice: Choice
    memory: float
    traffic: float
    samples: int


def run(options: Namespace, config_arguments: list[str]) -> int:
    rows, tensor_plan = estimate(config_arguments, options.devices, options.devices_per_node)
    fitting = sorted((row for row in rows if row.memory <= options.memory), key=_rank)
    others = sorted((row for row in rows if row.memory > options.memory), key=lambda row: row.memory)
    print(f"This is arithmetic, not measurement: tensors only, for {options.devices} ranks and the config's batch.")
    header = ["strategy", "tensor", "context", "shard group", "recomputes", "memory GB", "sent GB", "samples", "fits"]
    print_table([header, *(_cells(row, options.memory) for row in [*fitting, *others][:_SHOWN])])
    print("Memory is a rank's peak. It sends that much for one batch, in which all ranks train on that many samples.")
    if not fitting:
        print(f"Nothing fits in {options.memory / _GB:g} GB. Use a smaller batch, half precision or more devices.")
        return 1
    print("\nThe best of those that fit does not recompute if it can, and sends the least for each sample:\n")
    best = _config(fitting[0].choice, options.devices_per_node, tensor_plan)
    print(yaml.safe_dump({"trainer": best}, sort_keys=False, allow_unicode=True), end="")
    return 0


def _rank(row: Row) -> tuple[float, ...]:
    """Of two that send alike, the earlier strategy makes fewer calls."""
    choice = row.choice
    return choice.recomputes, float(f"{row.traffic / row.samples:.3g}"), (DDP, OSS, FSDP).index(choice.strategy)


def _cells(row: Row, limit: float) -> list[object]:
    choice, words = row.choice, ("no", "yes")
    settings = choice.tensor, choice.context, choice.group if choice.strategy == FSDP else "-", words[choice.recomputes]
    figures = f"{row.memory / _GB:.3g}", f"{row.traffic / _GB:.3g}", row.samples, words[row.memory <= limit]
    return [choice.strategy, *settings, *figures]


def _config(choice: Choice, per_node: int, tensor_plan: dict[str, str] | None) -> dict[str, Any]:
    settings = {
        "tensor_parallel": choice.tensor > 1 and choice.tensor,
        "tensor_plan": choice.tensor > 1 and tensor_plan,
        "context_parallel": choice.context > 1 and choice.context,
        "shard_group_size": choice.strategy == FSDP and choice.group < choice.ranks and choice.group,
        "activation_checkpointing": choice.recomputes,
    }
    given = {name: value for name, value in settings.items() if value}
    strategy = {"class_path": MESH_CLASSES[choice.strategy], "init_args": given} if given else choice.strategy
    devices = min(choice.ranks, per_node)
    return {"devices": devices, "num_nodes": choice.ranks // devices, "strategy": strategy}


def estimate(config_arguments: list[str], ranks: int, per_node: int) -> tuple[list[Row], dict[str, str] | None]:
    """Every way to train on that many ranks, and the config's plan."""
    if ranks > per_node and ranks % per_node:
        raise Mistake(f"--devices {ranks} is no multiple of --devices_per_node {per_node}.")
    trial = Trial(config_arguments, 1, "stoke_single", devices=1, on_host=True)
    rows: list[Row] = []
    job = trial.parse()
    tensor_plan = tensor_plan_of(job)
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trial.plan(job, Path(scratch))
        precision = trainer.precision_plugin
        assert isinstance(precision, StokePrecision)
        is_true = precision.precision.endswith("-true") and precision.precision != "32-true"
        dtype = precision.casting.weights or (product_type(precision.precision) if is_true else None)
        autocast = precision.autocast_dtype or (dtype if dtype and dtype.itemsize == 2 else None)

        def use(step: Step) -> None:
            planner = _Planner(step, ranks, min(ranks, per_node), tensor_plan)
            rows.extend(planner.rows(precision, autocast, trainer.accumulate_grad_batches))

        with_first_batch(job, Path(scratch), dtype, autocast, use)
    return rows, tensor_plan


class _Planner:
    def __init__(self, step: Step, ranks: int, per_node: int, tensor_plan: dict[str, str] | None) -> None:
        self._step, self._ranks, self._per_node = step, ranks, per_node
        wanted = None if tensor_plan is None else parse_plan(tensor_plan)
        # A tensor group stays within a machine. The meshes that the model would refuse are left out.
        self._plans: dict[tuple[int, int], Plan] = {}
        for tensor, context in product(divisors(per_node), divisors(ranks)):
            if tensor * context > 1 and ranks % (tensor * context) == 0:
                with suppress(ValueError):
                    self._plans[tensor, context] = make_plan(step.module, tensor, context, wanted)
        unsplit = Plan(choose_blocks(step.module, None), {}, {})
        self._plan = max([*self._plans.values(), unsplit], key=lambda plan: len(plan.styles))

    def _trace(self, recomputes: bool) -> Trace:
        step = self._step
        step.module.zero_grad()
        try:
            with step.mode:
                return trace_step(step.module, step.loss, self._plan, recomputes)
        except RuntimeError as error:
            raise Mistake(
                "plan runs `training_step` on tensors without values, and that failed. `stoke compare` measures "
                f"instead. The cause: {str(error).strip().splitlines()[0]}"
            ) from None

    def rows(self, precision: StokePrecision, autocast: torch.dtype | None, accumulation: int) -> Iterator[Row]:
        step, plan = self._step, self._plan
        traces = {recomputes: self._trace(recomputes) for recomputes in (False, True)[: 1 + bool(plan.blocks)]}
        masters = precision.casting.weights is not None and precision.casting.masters
        state = {
            param: 4 * (count + param.numel()) if masters else count * param.itemsize
            for param, count in step.state_elements().items()
        }
        root, *blocks = ([*slots] for slots in assign_parameters(step.module, plan.blocks).values())
        weights = Weights(root, blocks, plan.slicings, state, None if autocast is None else autocast.itemsize)
        samples = extract_batch_size(step.batch)
        for choice in self._choices(traces[False]):
            if choice.recomputes in traces and not STRATEGIES[choice.strategy]().refuses(precision):  # type: ignore[attr-defined]
                costs, groups = (
                    Costs(choice, weights, traces[choice.recomputes]),
                    self._ranks // choice.tensor // choice.context,
                )
                yield Row(choice, costs.memory(), costs.traffic(accumulation), samples * groups)

    def _choices(self, trace: Trace) -> Iterator[Choice]:
        yield Choice(OSS, self._ranks)
        for tensor, context in ((1, 1), *self._plans):
            if (context > 1 and not trace.heads) or any(heads % (tensor * context) for heads in trace.heads):
                continue
            yield (choice := Choice(DDP, self._ranks, tensor, context))
            for group, recomputes in product({self._ranks, self._per_node}, (False, True)):
                yield replace(choice, strategy=FSDP, group=group, recomputes=recomputes)
