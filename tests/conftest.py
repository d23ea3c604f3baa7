import os

import pytest
import torch

# Where torch-xla is installed, every Trainer would otherwise ask a cloud's metadata server about TPUs.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8", PJRT_DEVICE="CPU")
collect_ignore = ["xla", "cluster", "finetune", "projects"]  # each has a make target that names it

pytest.register_assert_rewrite("tests.support")

from tests.support import gpu, variants, warm, warned  # noqa: E402
from tests.support.ranks import RankGroup  # noqa: E402

# As the ranks. Half-precision kernels round differently with the number of threads, and the oracle runs here.
torch.set_num_threads(1)
warm.be_quick()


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


def pytest_addoption(parser):
    parser.addoption("--all-variants", action="store_true", help="run every variant of a test under every engine")
    parser.addoption("--require-gpu", action="store_true", help="stop with an error where the GPU tests would skip")


@pytest.hookimpl(tryfirst=True)  # before -k and -m, which then pick from the same variants as a whole run
def pytest_collection_modifyitems(config, items):
    """Without `--all-variants`, tests/support/variants.py chooses. CUDA runs all of its own tests."""
    if config.getoption("--require-gpu") and not gpu.COUNT:
        raise pytest.UsageError(f"torch {torch.__version__} sees no CUDA device.")
    if config.getoption("--all-variants"):
        return
    optional = [item for item in items if gpu.SIMULATED or not item.get_closest_marker("gpu")]
    spare = {item for item in optional if item.get_closest_marker("all_variants_only")}
    spare |= variants.left_out([item for item in optional if item not in spare])
    config.hook.pytest_deselected(items=[item for item in items if item in spare])
    items[:] = [item for item in items if item not in spare]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu.COUNT:
        pytest.skip("needs a CUDA device, or `make test-device`")
    if item.get_closest_marker("cuda") and gpu.SIMULATED:
        pytest.skip("measures CUDA itself")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup():
    with warned.none_unexpected():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with warned.none_unexpected():
        return (yield)
