"""ArtifactDirCallback and `artifact_dir`."""

import json
import os
import signal
from datetime import datetime, timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from stoke_lightning.callbacks.reporting.run_folder import ArtifactDirCallback, artifact_dir
from stoke_lightning.distributed.shared_memory import collectives_so_far
from tests.support.ranks import rank
from tests.support.training import Model, make_trainer


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


class Asks(L.Callback):
    def __init__(self):
        self.answers, self.statuses = [], []

    def setup(self, trainer, module, stage):
        self.answers.append(artifact_dir(trainer))

    teardown = setup

    def on_train_start(self, trainer, module):
        if (self.answers[-1] / "status.json").exists():
            self.statuses.append(read(self.answers[-1], "status")["status"])


def fit_and_validate(strategy, root):
    model, runs, first, last = Model(), ArtifactDirCallback(), Asks(), Asks()
    model.hparams.update(width=13, where=root, limit=float("inf"))
    trainer = make_trainer(strategy, "stoke_bf16", max_steps=2, default_root_dir=root, callbacks=[first, runs, last])
    trainer.fit(model)
    trainer.validate(model, verbose=False)
    assert first.answers == last.answers and runs.path == artifact_dir(trainer) == first.answers[-1]
    return first.answers, first.statuses


def test_each_run_has_one_new_folder_for_all_ranks(run, tmp_path):
    # Whenever it starts, an earlier run has that second's name.
    times = [datetime.now() + timedelta(seconds=second) for second in range(200)]
    earlier = [tmp_path / f"runs/{time:%Y%m%d_%H%M%S}_fit" for time in times]
    for folder in earlier:
        folder.mkdir(parents=True)
    results = run(fit_and_validate, "stoke_oss", tmp_path)
    fit, validate = results[0][0][::2]
    assert results == [([fit, fit, validate, validate], ["running"])] * 2
    assert set((tmp_path / "runs").iterdir()) == {*earlier, fit, validate} and not any(map(os.listdir, earlier))
    assert fit.name.endswith("_fit-v1") and validate.name.endswith("_validate")
    assert sorted(os.listdir(fit)) == ["settings.json", "status.json", "versions.json"]
    assert read(fit, "status").items() >= {"status": "finished", "step": 2}.items()
    assert read(fit, "versions").items() >= {"torch": torch.__version__, "lightning": L.__version__}.items()
    wanted = {"strategy": "stoke_oss", "precision": "stoke_bf16", "world_size": 2, "max_steps": 2, "module": "Model"}
    assert read(fit, "settings").items() >= wanted.items()
    assert read(fit, "settings")["hparams"] == {"width": 13, "where": str(tmp_path), "limit": "inf"}


def test_without_a_run_folder_files_go_under_the_log_dir(tmp_path):
    asks = Asks()
    make_trainer("auto", max_steps=1, logger=CSVLogger(tmp_path, "logs", 3), callbacks=[asks]).fit(Model())
    assert asks.answers[0] == tmp_path / "logs/version_3/artifacts" and asks.answers[0].is_dir()


def tell_of_failures(strategy, root):
    """Rank 1 fails first, and rank 0 hears of it later."""
    runs = ArtifactDirCallback(root)
    trainer = make_trainer(strategy, max_steps=1, callbacks=[runs])

    class Tells(Model):
        def on_train_end(self):
            for turn, error in ((1, ValueError("a bad sample")), (0, RuntimeError("Connection closed by peer"))):
                before = collectives_so_far()
                if rank() == turn:
                    runs.on_exception(trainer, self, error)
                assert collectives_so_far() == before
                torch.distributed.barrier()

    trainer.fit(Tells())
    return runs.path


def test_the_first_failure_of_any_rank_is_the_cause(run, tmp_path):
    folder, _ = run(tell_of_failures, "ddp", tmp_path)
    assert (
        read(folder, "status").items() >= {"status": "failed", "cause": "ValueError: a bad sample", "rank": 1}.items()
    )
    assert "Connection closed" in (folder / "error_rank0.txt").read_text()


class Ends(Model):
    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.end()


def bad_sample():
    raise ValueError("a bad sample")


@pytest.mark.parametrize(
    ("end", "status", "cause"),
    [
        (bad_sample, "failed", "ValueError: a bad sample"),
        (lambda: signal.default_int_handler(signal.SIGINT, None), "interrupted", "KeyboardInterrupt"),
        (lambda: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None), "interrupted", "SIGTERMException"),
    ],
)
def test_how_a_run_ended(end, status, cause, tmp_path):
    model, runs, handler = Ends(), ArtifactDirCallback(tmp_path), signal.getsignal(signal.SIGINT)
    model.end = end
    try:
        with pytest.raises((ValueError, SystemExit)):
            make_trainer("stoke_single", callbacks=[runs]).fit(model)
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning ignores it from then on
    first = runs.path
    assert cause in (first / "error_rank0.txt").read_text()
    make_trainer("stoke_single", max_steps=1, callbacks=[runs]).fit(model)
    assert read(first, "status").items() >= {"status": status, "cause": cause, "step": 2}.items()
    assert read(runs.path, "status")["status"] == "finished"
