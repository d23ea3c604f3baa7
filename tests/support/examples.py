"""Running the commands of examples/README.md within a process that is there already."""

import os
import runpy
import shlex
import sys

import lightning as L
import pytest

from tests.support.logs import printed
from tests.support.oracle import HALF
from tests.support.scripts import ROOT

EXAMPLES = ROOT / "examples"
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
SHORT = ["--trainer.max_steps=10", "--trainer.val_check_interval=10", "--trainer.limit_val_batches=2"]
SHORT += ["--trainer.num_sanity_val_steps=0"]


def commands(heading):
    """The words of each command in that section of the README."""
    section = (EXAMPLES / "README.md").read_text().partition(f"\n## {heading}\n")[2]
    block = section.split("```")[1].removeprefix("sh\n")
    return [shlex.split(line) for line in block.replace("\\\n", " ").splitlines()]


def as_a_clone(folder):
    (folder / "examples").symlink_to(EXAMPLES)
    return folder


class Probe(L.Callback):
    """Notes what the last run was, and how it ended."""

    def teardown(self, trainer, module, stage):
        Probe.seen = {
            "strategy": trainer.strategy.strategy_name,
            "precision": trainer.precision_plugin.name,
            "steps": trainer.global_step,
            "resumed": trainer.ckpt_path is not None,
            **{key: float(value) for key, value in trainer.callback_metrics.items()},
        }


def execute(folder, *words):
    """Run `stoke ...` or `python script.py ...`. Returns what `Probe` saw of a Trainer, or else the printed lines."""
    program, *words = map(str, words)
    has_trainer = words[0] in ("fit", "validate") and "--print_config" not in words
    before = dict(os.environ)
    with pytest.MonkeyPatch.context() as patch, printed() as lines:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        try:
            if program == "python":
                patch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")
            else:
                more = [*QUIET, f"--trainer.callbacks+={__name__}.Probe"] if has_trainer else []
                patch.setattr(sys, "argv", [program, *words, *more])
                runpy.run_module("stoke_lightning", run_name="__main__")
        except SystemExit as end:
            assert not end.code, f"exit {end.code}"
        finally:
            for name in os.environ.keys() - before.keys():  # `seed_everything` would reach later tests
                if name.startswith("PL_"):
                    del os.environ[name]
    return Probe.seen if has_trainer else lines


def fit_digits(folder, overlay, *flags):
    configs = [f"--config={path}" for path in (EXAMPLES / "digits.yaml", EXAMPLES / f"backends/{overlay}.yaml")]
    return execute(folder, "stoke", "fit", *configs, *SHORT, *flags)


def assert_learnt_the_same(seen, reference):
    assert seen["steps"] == 10 and seen["synced_loss"] < 2.2  # guessing gives 2.3
    for key in ("synced_loss", "ema_loss"):
        assert seen[key] == pytest.approx(reference[key], rel=HALF)
