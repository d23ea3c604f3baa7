"""New processes that need not import torch and Lightning, which takes ten seconds: they are forks of one that has."""

import functools
import gc
import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def be_quick():
    """Every Trainer would search all installed packages for callbacks, and Python collect garbage many times a step."""
    from lightning.fabric.utilities import registry

    registry.entry_points = functools.cache(registry.entry_points)
    gc.set_threshold(20_000)


def as_if_just_started(environment):
    """Call it first in the new process."""
    import os

    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

    os.environ.clear()
    os.environ.update(environment)
    rank_zero_only.rank = _get_rank() or 0  # Lightning reads the environment as it is imported
    multiprocessing.current_process().daemon = False  # so that it may have workers
    multiprocessing.set_start_method(None, force=True)
