"""`stoke verify`."""

import math
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.text import print_table
from stoke_lightning.cli.trials.processes import Failed, on_ranks
from stoke_lightning.cli.trials.recording import record
from stoke_lightning.cli.trials.reference import replay
from stoke_lightning.cli.trials.trial import Trial

_EXACT = 1e-4
# Against fp32. Adam's first steps follow the gradient's sign, so they differ by the root of the rounding error.
_FP16, _BF16 = 0.1, 0.25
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
        checks = [(trial, precision, options.tolerance or _EXACT)]
        if "16" in trainer.precision or precision not in ("32-true", "64-true", "stoke_apex_o0"):
            # Rounding would hide a small fault, so the strategy is also checked without it.
            tolerance = options.tolerance or (_BF16 if "bf16" in trainer.precision else _FP16)
            checks = [(replace(trial, precision="32-true"), "32-true", options.tolerance or _EXACT)]
            checks.append((trial, precision, tolerance))
        device = trainer.strategy.root_device
        plain = replace(trial, strategy="auto", devices=[device.index or 0] if device.type == "cuda" else 1)
        for number, (checked, name, tolerance) in enumerate(checks):
            size, folder = trainer.world_size, Path(scratch, str(number))
            print(f"{strategy} with {name}: {trial.steps} steps on {size} rank(s), then in one process", flush=True)
            reference = replace(plain, precision=name if name.endswith("-true") else "32-true")
            try:
                notes = on_ranks(size, options.timeout, folder, record, checked)[0]
                result = on_ranks(1, options.timeout, folder / "plain", replay, reference, folder, size, notes)[0]
            except Failed as failure:
                print(failure.details, end="", file=sys.stderr)
                raise Mistake(f"The run failed: {failure}") from None
            if not _report(result, sum(notes["skipped"]), tolerance):
                return 1
    return 0


def _report(result: dict, skipped: int, tolerance: float) -> bool:
    squares = result["squares"]
    moved, apart = (sum(column) for column in zip(*squares.values(), strict=True))
    if skipped:
        print(f"Both runs skipped the {skipped} step(s) that overflowed or had no weight.")
    if moved == 0:
        raise Mistake("Training moved no weight, so there is nothing to compare. Raise --steps or the learning rate.")
    if not result["joined"]:
        print("The ranks' batches differ in shape, so the plain process accumulated them one by one.")
        print("That cannot show faults of BatchNorm, or of a loss that is not a mean.")
    if result["noisy"]:
        print(f"Left out: {result['noisy']} element(s) whose gradient is only rounding noise.")
    share = math.sqrt(apart / moved)
    matches = share <= tolerance
    verdict = "Match" if matches else "MISMATCH"
    print(f"{verdict}: the weights differ by {share:.1e} of the distance trained; the tolerance is {tolerance:g}.")
    if not matches:
        worst = sorted(squares.items(), key=lambda item: -math.inf if math.isnan(item[1][1]) else -item[1][1])[:5]
        rows = [[name, f"{math.sqrt(b):.2e}", f"{math.sqrt(a):.2e}"] for name, (a, b) in worst]
        print_table([["parameter", "difference", "distance trained"], *rows])
        if result["layers"]:
            print(f"This model has {', '.join(result['layers'])}.")
        print(_CAUSES)
    return matches
