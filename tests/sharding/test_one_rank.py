"""What one rank alone does to a sharded tensor either works, or ends soon in an error that names the line."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

from tests.support.ranks import rank
from tests.support.training import SHARDED_WEIGHTS, make_trainer
from tests.support.users.modules import User


def clamps(module):
    module.net.first.weight.data.clamp_(max=0)


def sets_a_row(module):
    module.net.blocks[0].fc.weight.data[0] = 0


def writes_and_reads(module):
    module.net.first.weight.data.add_(torch.ones(3, device=module.device)).norm()


def clips(module):
    clip_grad_norm_(module.parameters(), 0.01)


class ActsAlone(User):
    def __init__(self, hook, act, barrier):
        super().__init__()

        def call(*_):
            if rank() == 1 and self.global_step == 2:
                act(self)
            if barrier:
                dist.barrier()

        setattr(self, hook, call)


def fail(strategy, kind, *args):
    start = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        make_trainer(strategy).fit(kind(*args))
    return "".join([str(caught.value), *getattr(caught.value, "__notes__", ())]), time.monotonic() - start


@pytest.mark.parametrize(
    ("strategy", "hook", "act"),
    [
        *((strategy, "on_train_batch_end", act) for strategy in SHARDED_WEIGHTS for act in (clamps, sets_a_row)),
        ("stoke_fsdp", "on_before_backward", clamps),
        ("stoke_oss_sddp", "on_before_optimizer_step", clips),
        ("stoke_deepspeed_zero2", "on_after_backward", clips),
    ],
)
def test_a_write_on_one_rank_names_its_line_on_all(run, strategy, hook, act):
    for message, seconds in run(fail, strategy, ActsAlone, hook, act, False):
        assert f"{__file__}:{act.__code__.co_firstlineno + 1} ({act.__name__})" in message
        assert seconds < 20


def test_also_while_the_others_wait_in_a_collective_of_the_users(ranks):
    def_line = writes_and_reads.__code__.co_firstlineno + 1
    group = ranks(2)
    try:
        with pytest.raises(pytest.fail.Exception, match=rf"written at {re.escape(__file__)}:{def_line}"):
            group(fit_to_the_error, "stoke_fsdp")
    finally:
        group.close()


def fit_to_the_error(strategy):
    make_trainer(strategy).fit(ActsAlone("on_train_batch_end", writes_and_reads, barrier=True))


class Branches(User):
    def __init__(self, from_step):
        super().__init__()
        self.from_step = from_step

    def training_step(self, rows):
        block = self.net.blocks[rank() if self.global_step >= self.from_step else 0]
        return block(self.net.first(rows)).mean()


def branch(strategy, from_step):
    trainer = make_trainer(strategy)
    with pytest.raises(RuntimeError, match=r"different collectives.*'net.blocks.0'.*same units"):
        trainer.fit(Branches(from_step))
    return trainer.global_step


@pytest.mark.parametrize("from_step", [5, 0])
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_ranks_that_train_different_units_stop_before_the_update(ranks, strategy, from_step):
    group = ranks(2)
    if from_step == 0:
        assert group(branch, strategy, from_step) == [0, 0]
        return
    # Rank 0 does as in the steps before, so it is in its collective by then, and is ended from outside.
    with pytest.raises(pytest.fail.Exception, match=r"different collectives.*'net.blocks.0'.*same units"):
        group(fit_branches, strategy, from_step)


def fit_branches(strategy, from_step):
    make_trainer(strategy).fit(Branches(from_step))
