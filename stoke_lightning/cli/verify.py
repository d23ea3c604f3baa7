"""`stoke verify`."""

import math
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import torch

from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.text import print_table
from stoke_lightning.cli.trials.processes import Failed, on_ranks
from stoke_lightning.cli.trials.recording import record
from stoke_lightning.cli.trials.reference import replay, replay_rounded
from stoke_lightning.cli.trials.trial import Trial
from stoke_lightning.trainer.ranks.groups import ranks_per_batch

# For each parameter, what `replay` has measured.
Distances = dict[str, dict[str, float]]

_EXACT = 1e-4
# In half precision, the ranks may end this many times as far from the reference as rounding takes one process.
_FACTOR = 4
# And never further than this over all weights, since a run that rounding takes anywhere proves nothing.
_MOST = {torch.float16: 0.1, torch.bfloat16: 0.25}
# Of a tensor's size: fp32 cannot resolve less, however little training has moved it.
_RESOLUTION = 2.0**-22
_CAUSES = """The usual causes:
  - Dropout, or other random numbers in the step: each rank draws its own. Set the rate to 0 to verify the rest.
  - BatchNorm without trainer.sync_batchnorm: true, which takes each rank's own statistics.
  - A loss that is not a mean over the batch: a sum, or one that compares samples with each other.
  - A mean over different numbers of tokens on each rank. Return loss_weight with the loss.
  - A learning rate that depends on the number of ranks, or a strategy setting that rounds or sums gradients.
  - In half precision, updates too small for the weights, or a step that is unstable at this learning rate."""


def run(options: Namespace, config_arguments: list[str]) -> int:
    trial = Trial(config_arguments, options.steps)
    with tempfile.TemporaryDirectory() as scratch:
        job = trial.parse()
        trainer = trial.plan(job, Path(scratch))
        if left_out := [type(c).__name__ for c in job.trainer_arguments()["callbacks"] if not trial.keeps(c)]:
            print(f"Callbacks left out: {', '.join(left_out)}.")
        strategy = getattr(trainer.strategy, "strategy_name", type(trainer.strategy).__name__)
        precision = getattr(trainer.precision_plugin, "name", trainer.precision)
        checks: list[tuple[Trial, str, torch.dtype | None]] = [(trial, precision, None)]
        if "16" in trainer.precision or precision not in ("32-true", "64-true", "stoke_apex_o0"):
            # Rounding would hide a small fault, so the strategy is also checked without it.
            checks = [(replace(trial, precision="32-true"), "32-true", None)]
            checks.append((trial, precision, torch.bfloat16 if "bf16" in trainer.precision else torch.float16))
        device = trainer.strategy.root_device
        plain = replace(trial, strategy="auto", devices=[device.index or 0] if device.type == "cuda" else 1)
        for number, (checked, name, half) in enumerate(checks):
            size, folder = trainer.world_size, Path(scratch, str(number))
            print(f"{strategy} with {name}: {trial.steps} steps on {size} rank(s), then in one process", flush=True)
            reference = replace(plain, precision=name if name.endswith("-true") else "32-true")
            try:
                notes = on_ranks(size, options.timeout, folder, record, checked)[0]
                recording = folder, size // ranks_per_batch(trainer), notes
                if half and not options.tolerance:
                    rounded, autocast = _other_side(reference, trainer.precision, half)
                    try:
                        on_ranks(1, options.timeout, folder / "other", replay_rounded, rounded, *recording, autocast)
                    except Failed as failure:  # torch's autocast lacks some operations that a precision has
                        print(f"One process failed in this precision: {failure}")
                result = on_ranks(1, options.timeout, folder / "plain", replay, reference, *recording, half)[0]
            except Failed as failure:
                print(failure.details, end="", file=sys.stderr)
                raise Mistake(f"The run failed: {failure}") from None
            if not _report(result, sum(notes["skipped"]), options.tolerance, half):
                return 1
    return 0


def _other_side(reference: Trial, flag: str, half: torch.dtype) -> tuple[Trial, torch.dtype | None]:
    """The run, and its type of autocast, that makes a pair of one fp32 and one half-precision run with `reference`."""
    if reference.precision != "32-true":
        return replace(reference, precision="32-true"), None
    if flag in ("16-true", "bf16-true"):  # APEX's O3
        return replace(reference, precision=flag), None
    return reference, half


def _overall(distances: Distances, key: str) -> float:
    return math.hypot(*(d[key] for d in distances.values())) / math.hypot(*(d["moved"] for d in distances.values()))


def _share(tensor: dict[str, float], key: str) -> float:
    """That distance, less what fp32 cannot resolve, as a share of how far training moved the tensor."""
    beyond = tensor[key] - _RESOLUTION * tensor["size"]
    if beyond <= 0:
        return 0.0
    return beyond / tensor["moved"] if tensor["moved"] and math.isfinite(beyond) else math.inf


def _tolerances(distances: Distances, half: torch.dtype) -> tuple[float, float]:
    """For all weights together, and for each tensor. Chance decides which rounds worst, so they share one."""
    if not all(math.isfinite(d.get("rounding", math.nan)) for d in distances.values()):
        print("One process gave no finite weights in this precision, so the tolerance is the widest.")
        return _MOST[half], math.inf
    overall, worst = _overall(distances, "rounding"), max(_share(d, "rounding") for d in distances.values())
    print(f"Rounding alone moves one process by {overall:.1e}, and {worst:.1e} in a tensor; {_FACTOR}x passes.")
    # A precision may round in more places than autocast, and a model may have nothing that autocast rounds.
    least = torch.finfo(half).eps
    return min(max(_FACTOR * overall, least), _MOST[half]), max(_FACTOR * worst, least)


def _report(result: dict, skipped: int, tolerance: float | None, half: torch.dtype | None) -> bool:
    distances: Distances = result["distances"]
    if skipped:
        print(f"Both runs skipped the {skipped} step(s) that overflowed or had no weight.")
    if not any(tensor["moved"] for tensor in distances.values()):
        raise Mistake("Training moved no weight, so there is nothing to compare. Raise --steps or the learning rate.")
    if not result["joined"]:
        print("The ranks' batches differ in shape, so the plain process accumulated them one by one.")
        print("That cannot show faults of BatchNorm, or of a loss that is not a mean.")
    if result["noisy"]:
        print(f"Left out: {result['noisy']} element(s) whose gradient is within rounding noise.")
    for_all, for_each = _tolerances(distances, half) if half and not tolerance else (tolerance or _EXACT,) * 2
    overall, shares = _overall(distances, "apart"), {name: _share(d, "apart") for name, d in distances.items()}
    worst = sorted(shares, key=lambda name: (shares[name], distances[name]["apart"]), reverse=True)[:5]
    matches = overall <= for_all and shares[worst[0]] <= for_each
    verdict = "Match" if matches else "MISMATCH"
    print(f"{verdict}: the weights differ by {overall:.1e} of the distance trained; the tolerance is {for_all:.2g}.")
    print(f"{worst[0]} differs most, by {shares[worst[0]]:.1e} of its own; the tolerance is {for_each:.2g}.")
    if not matches:
        rows = [[n, *(f"{x:.2e}" for x in (shares[n], distances[n]["apart"], distances[n]["moved"]))] for n in worst]
        print_table([["parameter", "share", "difference", "distance trained"], *rows])
        if result["layers"]:
            print(f"This model has {', '.join(result['layers'])}.")
        print(_CAUSES)
    return matches
