"""Running a function on new ranks of this machine, under a timeout."""

import multiprocessing
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from stoke_lightning.cli.mistakes import Mistake, as_mistakes


class Failed(Exception):
    """`details` is the traceback or the last output, and empty where the message says it all."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def on_ranks(size: int, timeout: float, folder: Path, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each rank's result of `function(folder, *arguments)`. `folder` is made, and takes their output."""
    folder.mkdir()
    # A fork has torch and the user's model imported already. It is safe since this process computes nothing,
    # but not where there is a GPU: merely asking about one may start CUDA's driver, which a fork cannot use.
    forks = sys.platform == "linux" and torch.cuda.device_count() == 0
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [context.Process(target=_rank, args=(n, size, port, folder, function, arguments)) for n in range(size)]
    deadline, running = time.monotonic() + timeout, {}
    try:
        for number, process in enumerate(ranks):
            process.start()
            running[process.sentinel] = number
        while running:
            if time.monotonic() > deadline:
                raise Failed(f"no end in {timeout:g} s; raise --timeout if it is only slow")
            wait(list(running), 0.2)  # a loader's workers keep a dead rank's sentinel open
            for sentinel, number in list(running.items()):
                if (code := ranks[number].exitcode) is not None:
                    del running[sentinel]
                    if code or not (folder / f"result{number}").exists():
                        raise _failure(folder, number, code)
    finally:
        for number in running.values():
            ranks[number].kill()
            ranks[number].join()
    return [torch.load(folder / f"result{number}", weights_only=True, mmap=forks) for number in range(size)]


def _failure(folder: Path, rank: int, code: int) -> Failed:
    # The earliest, since the other ranks only report that one has failed.
    if code >= 0 and (errors := sorted(folder.glob("error*"))):
        return Failed(*torch.load(errors[0], weights_only=True))
    cause = "was killed, as happens when the machine is out of memory" if code == -9 else f"ended with status {code}"
    return Failed(f"rank {rank} {cause}", (folder / f"output{rank}").read_text(errors="replace")[-2000:])


def _rank(rank: int, size: int, port: int, folder: Path, function: Callable[..., Any], arguments: Any) -> None:
    with open(folder / f"output{rank}", "w", buffering=1, encoding="utf-8", errors="replace") as output:
        sys.stdout = sys.stderr = output
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        rank_zero_only.rank = rank  # type: ignore[attr-defined]
        if "OMP_NUM_THREADS" not in os.environ:  # as Lightning's launcher shares out the cores
            torch.set_num_threads(max(torch.get_num_threads() // size, 1))
        try:
            with as_mistakes():
                torch.save(function(folder, *arguments), folder / f"result{rank}")
        except (Mistake, Exception) as error:
            report = [str(error), ""]
            if not isinstance(error, Mistake):
                short = isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate" in str(error)
                report = ["out of memory" if short else f"{type(error).__name__}: {error}", traceback.format_exc()]
            name = f"error{time.time_ns()}"
            torch.save(report, folder / f"temporary{rank}")
            os.replace(folder / f"temporary{rank}", folder / name)
            os._exit(1)
        os._exit(0)  # an engine's threads may hold up an ordinary exit
