import pytest

from tests.support.ranks import RankGroup


@pytest.fixture(scope="session")
def nccl():
    group = RankGroup(1, accelerator="cuda")
    yield group
    group.close()
