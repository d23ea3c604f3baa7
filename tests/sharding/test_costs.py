"""What code on sharded tensors adds to a step's collectives and to its memory."""

import weakref
from collections import Counter

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.utils import clip_grad_norm_

from stoke_lightning.distributed.agreement import Agreement
from stoke_lightning.distributed.shared_memory import collectives_so_far
from stoke_lightning.distributed.turns import Turns
from stoke_lightning.sharding.ledger import Ledger
from tests.support.training import SHARDED, make_trainer
from tests.support.users.modules import User


class Averages(User):
    def on_train_start(self):
        self.shadow = [param.detach().clone() for param in self.parameters()]

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(self.shadow, list(self.parameters()), 0.1)
        for old, new in zip(self.shadow, self.parameters(), strict=True):
            old.copy_(0.9 * old + 0.1 * new)


class Clips(User):
    def on_before_optimizer_step(self, optimizer):
        clip_grad_norm_(self.parameters(), 0.1)


def calls_in_a_step(strategy, kind):
    """Of the device's collectives, of the hosts' rank agreements, and of agreements through the store."""
    counts, starts = Counter(), []

    def counted(kind, original):
        return lambda *args: (counts.update([kind]), original(*args))[1]

    def note(*_):
        starts.append(torch.tensor([collectives_so_far(), counts["rank agreements"], counts["turns"]]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Turns, "_collect", counted("turns", Turns._collect))
        patch.setattr(Agreement, "_round", counted("rank agreements", Agreement._round))
        make_trainer(strategy, callbacks=[LambdaCallback(on_train_batch_start=note)]).fit(kind())
    return tuple((starts[6] - starts[5]).tolist())


@pytest.mark.parametrize("strategy", SHARDED[1:])
def test_an_average_adds_no_collective_and_clipping_adds_one(run, strategy):
    (collectives, *on_hosts), _ = run(calls_in_a_step, strategy, User)
    assert on_hosts == [1, 0]
    assert run(calls_in_a_step, strategy, Averages)[0] == (collectives, 1, 0)
    assert run(calls_in_a_step, strategy, Clips)[0] == (collectives + 1, 3, 1)


class ReadsEachParameter(User):
    def on_train_end(self):
        wholes, self.most = [], 0

        def gather(ledger, value, original=Ledger.gather):
            whole = original(ledger, value)
            wholes.append(weakref.ref(whole))
            self.most = max(self.most, sum(other() is not None for other in wholes))
            return whole

        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            patch.setattr(Ledger, "gather", gather)
            self.medians = [param.median() for param in self.parameters()]


def most_whole_tensors(strategy):
    make_trainer(strategy, max_steps=1).fit(module := ReadsEachParameter())
    return module.most


def test_a_loop_that_gathers_holds_one_tensor_at_a_time(run):
    assert run(most_whole_tensors, "stoke_fsdp") == [1, 1]
