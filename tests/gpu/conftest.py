import pytest

from tests.support import gpu
from tests.support.ranks import RankGroup


@pytest.fixture(scope="session")
def gpus(ranks):
    """`gpus(2)(function, *args)` runs it on two ranks. Where they must share a card, they talk through gloo."""
    groups = {}
    yield lambda size: ranks(size) if size > gpu.COUNT else groups.setdefault(size, RankGroup(size, gpu.TYPE))
    for group in groups.values():
        group.close()


@pytest.fixture(autouse=True)
def without_faults():
    with gpu.without_faults():
        yield


@pytest.fixture(autouse=True)
def horovod_is_built_for_gpus(request):
    wanted = hasattr(request.node, "callspec") and request.node.callspec.params.get("strategy") == "stoke_horovod"
    if wanted and not pytest.importorskip("horovod.torch").nccl_built():
        pytest.skip("needs Horovod's NCCL build")
