"""New processes that need not import torch and Lightning, which takes ten seconds: they are forks of one that has."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def as_if_just_started(environment):
    """Call it first in the new process."""
    import os

    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

    os.environ.clear()
    os.environ.update(environment)
    rank_zero_only.rank = _get_rank() or 0  # Lightning reads the environment as it is imported
    multiprocessing.current_process().daemon = False  # so that it may have workers
    multiprocessing.set_start_method(None, force=True)
