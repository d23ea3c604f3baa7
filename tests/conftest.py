import os
from collections import defaultdict

import pytest
import torch

# Where torch-xla is installed, every Trainer would otherwise ask a cloud's metadata server about TPUs.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8", PJRT_DEVICE="CPU")
collect_ignore = ["xla"]  # `make test-xla` names that folder

pytest.register_assert_rewrite("tests.support")

from tests.support import gpu, warm  # noqa: E402
from tests.support.ranks import RankGroup  # noqa: E402
from tests.support.training import SHARDED_TENSORS  # noqa: E402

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


def pytest_collection_modifyitems(config, items):
    """FSDP, `stoke_oss`, Horovod and DeepSpeed each take a quarter of a test's variants, to keep CI under 30 minutes.

    Every test still runs under every engine, and every pair with a precision against the oracle. On other world sizes,
    each pair takes one size and one recipe.
    """
    if config.getoption("--require-gpu") and not gpu.COUNT:
        raise pytest.UsageError(f"torch {torch.__version__} sees no CUDA device.")
    if config.getoption("--all-variants"):
        return
    # CUDA runs all of its own tests.
    extra = {item for item in items if item.get_closest_marker("all_variants_only")}
    extra = {item for item in extra if gpu.SIMULATED or not item.get_closest_marker("gpu")}
    config.hook.pytest_deselected(items=list(extra))
    items[:] = [item for item in items if item not in extra]
    engines, variants = [*SHARDED_TENSORS, "stoke_oss", "stoke_horovod", "stoke_deepspeed"], defaultdict(list)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        on_other_sizes = item.originalname == "test_on_other_world_sizes"
        halved = on_other_sizes or (params.get("strategy") in engines and "size" not in params)
        if halved and not item.get_closest_marker("gpu") and not item.get_closest_marker("by_turns"):
            pair = params["precision"] if on_other_sizes or item.originalname == "test_every_pair" else None
            variants[item.path, item.originalname, pair, params["strategy"]].append(item)
    left_out = set()
    for number, group in enumerate(variants.values()):
        # One, two, two and so on, so that neither of two alternating parameters is always the same.
        half = [item for i, item in enumerate(group) if len(group) == 1 or not (i + i // 2 + number) % 2]
        left_out.update(set(group) - set(half[number // 2 % 2 :: 2] or half))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu.COUNT:
        pytest.skip("needs a CUDA device, or `make test-device`")
    if item.get_closest_marker("cuda") and gpu.SIMULATED:
        pytest.skip("measures CUDA itself")
