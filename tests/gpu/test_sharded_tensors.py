"""Users' code on sharded tensors, where gathers run on side streams and the host runs ahead."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from tests.support.gpu import COUNT, ForbidsWaits
from tests.support.training import SHARDED
from tests.support.users import code as users
from tests.support.users import drawn_programs as drawn
from tests.support.users import optimizers
from tests.support.users.modules import User, assert_as_in_one_process, batches, fit_user

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(COUNT == 1, reason="needs a device for each rank")]

ENGINES = SHARDED[1:]


@pytest.mark.filterwarnings("ignore:.* parameters were unfrozen")
@pytest.mark.pairwise("none")  # tests/sharding has the pairs
@pytest.mark.parametrize("kind", users.USERS)
@pytest.mark.parametrize("strategy", ENGINES)
def test_users_code(gpus, strategy, kind):
    assert_as_in_one_process(gpus(2)(fit_user, strategy, kind), users.in_one_process(kind))


@pytest.mark.pairwise("none")  # tests/sharding has the pairs
@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
@pytest.mark.parametrize("strategy", ENGINES)
def test_optimizers(gpus, strategy, name):
    results = gpus(2)(optimizers.fit_with, strategy, name)
    assert_as_in_one_process(results, optimizers.in_one_process(name), optimizers.tolerance(name))


@pytest.mark.pairwise("none")  # tests/sharding has the pairs
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("strategy", ENGINES)
def test_drawn_programs(gpus, strategy, seed):
    assert_as_in_one_process(gpus(2)(drawn.fit_drawn, strategy, seed), drawn.fit_drawn("auto", seed))


class ClipsAndAverages(User):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Parameter(torch.ones(3))

    def train_dataloader(self):
        return batches(6)

    def on_train_start(self):
        self.shadow = [param.detach().clone() for param in self.parameters()]

    def on_before_optimizer_step(self, optimizer):
        clip_grad_norm_(self.parameters(), 0.1)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(self.shadow, list(self.parameters()), 0.1)
        self.net.first.weight[0] *= 0.9


def without_waits(strategy):
    return fit_user(strategy, ClipsAndAverages, callbacks=[ForbidsWaits()])


@pytest.mark.parametrize("strategy", ENGINES)
def test_clipping_an_average_and_an_unused_parameter_make_the_host_wait_for_nothing(gpus, strategy):
    assert_as_in_one_process(gpus(2)(without_waits, strategy), fit_user("auto", ClipsAndAverages))
