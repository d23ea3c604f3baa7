"""Real rank processes that stay alive between tests, since starting them takes longer than most cases."""

import faulthandler
import gc
import logging
import os
import pickle
import socket
import sys
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest

from tests.support import warm, warned

TIMEOUT = float(os.environ.get("RANK_TIMEOUT", 90))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class RankGroup:
    def __init__(self, size, accelerator="cpu"):
        self.size, self.accelerator = size, accelerator
        self.processes, self.pipes = [], []

    def __call__(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return the results in rank order. Their warnings come too."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results, deadline = {}, time.monotonic() + TIMEOUT
        try:
            while len(results) < self.size:
                waiting = [pipe for pipe in self.pipes if pipe not in results]
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                if not ready:
                    pytest.fail(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} gave no answer in {TIMEOUT} s")
                for pipe in ready:
                    succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                    if not succeeded:
                        pytest.fail(f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}", pytrace=False)
        except BaseException:
            self.close()  # the others may be in the middle of a collective
            raise
        for pipe in self.pipes:
            warned.issue_again(results[pipe][1])
        return [results[pipe][0] for pipe in self.pipes]

    def _start(self):
        context, port = warm.CONTEXT, free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.size, self.accelerator, port, theirs, dict(os.environ)), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


def _serve(rank, size, accelerator, port, pipe, environment):
    warm.as_if_just_started(environment | {"LOCAL_RANK": str(rank), "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"})
    os.environ.update(TEST_RANK=str(rank), TEST_RANKS=str(size), TEST_ACCELERATOR=accelerator)
    if hasattr(os, "SCHED_BATCH"):
        # gloo's thread spins while the thread that woke it holds a lock. This keeps it from taking that thread's core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()
    import lightning as L
    import torch

    from stoke_lightning import StokeDDPStrategy
    from tests.support import gpu

    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")  # only outside the functions of tests
    strategy = StokeDDPStrategy(timeout=max(TIMEOUT, 90))
    L.Trainer(strategy=strategy, accelerator=accelerator, devices=size, logger=False).strategy.setup_environment()
    warm.be_quick()
    gc.enable()
    modules = 0
    while True:
        if len(sys.modules) > modules + 100:  # DeepSpeed collects garbage as it starts, and need not search libraries
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        faulthandler.dump_traceback_later(TIMEOUT - 1, file=2)
        try:
            with gpu.without_faults(), warned.recorded() as found:
                result = function(*args, **kwargs)
            answer = pickle.dumps((True, (result, found)))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc(limit=-12)))
        faulthandler.cancel_dump_traceback_later()
        pipe.send_bytes(answer)


def rank():
    return int(os.environ.get("TEST_RANK", 0))


def accelerator_name():
    return os.environ.get("TEST_ACCELERATOR", "cpu")


def world_size():
    return int(os.environ.get("TEST_RANKS", 1))
