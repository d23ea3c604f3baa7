import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support.ranks import RankGroup  # noqa: E402

# As the ranks. Half-precision kernels round differently with the number of threads, and the oracle runs here.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2)(function, *args)` runs the function on two ranks. The groups are shared by all tests."""
    groups = {}
    yield lambda size: groups.setdefault(size, RankGroup(size))
    for group in groups.values():
        group.close()


@pytest.fixture
def run(ranks):
    """`run(function, strategy, *args)` runs `function(strategy, *args)` on as many ranks as the strategy is for."""

    def run(function, strategy, *args, **kwargs):
        return ranks(1 if strategy in ("stoke_single", "auto") else 2)(function, strategy, *args, **kwargs)

    return run


@pytest.fixture(autouse=True)
def keep_the_environment():
    """Lightning's launcher and `seed_everything` set variables that would reach the processes of later tests."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys() - {"PYTEST_CURRENT_TEST"}:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
