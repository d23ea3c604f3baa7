"""Jobs of two ranks in which something goes wrong: `faults.py OUT FAULT LAUNCH STRATEGY...`.

With LAUNCH "apart", each rank is a fork that no launcher watches, so it must end by itself. A job starts once the one
before it has reached its fault, and they wait side by side. Otherwise LAUNCH is a `start_method`.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support import warm
from tests.support.oracle import Recipe
from tests.support.ranks import free_port
from tests.support.training import Model, make_trainer

SETTINGS = {"stuck": {"timeout": 6}, "no forward": {"allow_skipped_batches": True}}


class Faulty(Model):
    def __init__(self, fault, folder):
        super().__init__(Recipe(batchnorm=fault == "no forward"))
        self.fault, self.folder = fault, folder

    def setup(self, stage):
        os.environ.update(TEST_RANK=str(self.global_rank))

    def training_step(self, batch):
        if self.global_step != 2 or self.global_rank != (not self.fault.endswith("0")):
            return super().training_step(batch)
        (self.folder / "fault").touch()
        kind = self.fault.removesuffix(" 0")
        if kind == "raises":
            raise ValueError("a bad sample")
        if kind in ("SIGKILL", "SIGTERM"):
            os.kill(os.getpid(), getattr(signal, kind))
        if kind == "stuck":
            time.sleep(60)
        if kind in ("none", "no forward"):
            return None
        return super().training_step(batch)


def train(fault, strategy, folder, **settings):
    module = Faulty(fault, folder)
    saver = ModelCheckpoint(folder, "saved", save_on_exception=True, every_n_epochs=0)
    settings |= SETTINGS.get(fault, {"timeout": 200})
    make_trainer(strategy, None, module.recipe, settings, callbacks=[saver], enable_checkpointing=True).fit(module)


def one_rank(fault, strategy, folder, rank, port):
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
    warm.as_if_just_started(os.environ | {"LOCAL_RANK": str(rank), "MASTER_PORT": str(port)})
    train(fault, strategy, folder)


def apart(out, fault, strategies):
    if any("deepspeed" in strategy for strategy in strategies):  # once, and not in each rank
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed  # noqa: F401

    running, results = {}, {strategy: {} for strategy in strategies}

    def collect():
        for sentinel in wait(running, 0.05):
            process, strategy, rank = running.pop(sentinel)
            process.join()
            seconds = time.time() - (out / strategy / "fault").stat().st_mtime
            results[strategy][rank] = process.exitcode, seconds, (out / strategy / f"stderr{rank}").read_text()

    for strategy in strategies:
        (folder := out / strategy).mkdir()
        port = free_port()
        for rank in range(2):
            arguments = fault, strategy, folder, rank, port
            process = multiprocessing.get_context("fork").Process(target=one_rank, args=arguments)
            process.start()
            running[process.sentinel] = process, strategy, rank
        while not (folder / "fault").exists():
            collect()
    while running:
        collect()
    (out / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    os.environ["TEST_RANKS"] = "2"
    out, fault, launch, *strategies = sys.argv[1:]
    if launch == "apart":
        apart(Path(out), fault, strategies)
    else:
        train(fault, strategies[0], Path(out), start_method=launch)
