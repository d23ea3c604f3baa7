"""These tests need torch-xla, so `make test-xla` runs them, in an environment of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.ranks import RankGroup
from tests.support.runs.xla import without_a_process_group


@pytest.fixture(scope="session")
def xla():
    """`xla(function, *args)` gives `function(1, *args)` and `function(2, *args)`, which run side by side.

    XLA keeps its devices for the life of a process, so each number of devices has its own.
    """
    processes = {1: RankGroup(1), 2: RankGroup(1)}

    def run(function, *args, devices=(1, 2), **kwargs):
        def on(count):
            return processes[count](without_a_process_group, function, count, *args, **kwargs)[0]

        with ThreadPoolExecutor() as threads:
            return list(threads.map(on, devices))

    yield run
    for process in processes.values():
        process.close()
