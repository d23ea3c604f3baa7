"""Modules that generate during evaluation, for different lengths on each rank."""

import pytest
import torch
import torch.distributed as dist

from tests.support.models.blocks import STEPS, Blocks, BlocksModel, rows_of
from tests.support.ranks import rank
from tests.support.training import make_trainer


class GeneratesAndGathers(BlocksModel):
    """Ranks call the model a different number of times, and then meet in a collective that we know nothing of."""

    def validation_step(self, rows):
        losses = [self.net(rows * call) for call in range(1, 2 + 2 * rank())]
        dist.all_reduce(total := sum(losses))
        self.total = total + self.net(rows)


def generate_and_gather(strategy, settings):
    make_trainer(strategy, settings=settings).validate(model := GeneratesAndGathers(), verbose=False)
    return float(model.total)


def expected_totals():
    with torch.no_grad():
        net, (first, second) = Blocks(), (rows_of(STEPS, part) for part in range(2))
        total = net(first) + net(second) + net(2 * second) + net(3 * second)
        return pytest.approx([float(total + net(first)), float(total + net(second))], rel=1e-5)


class SamplesOnOneRank(BlocksModel):
    """While rank 1 still calls the model, rank 0 has put other weights in, and goes on to the end of the run."""

    sample = None

    def on_validation_end(self):
        if rank() == 1:
            self.sample = float(self.net(rows_of(0, 0).to(self.device)))
        for param in self.parameters():
            param.data.zero_()


def sample_on_one_rank(strategy):
    make_trainer(strategy).validate(model := SamplesOnOneRank(Blocks(width=191)), verbose=False)
    return model.sample


def expected_samples():
    return [None, pytest.approx(Blocks(width=191)(rows_of(0, 0)).item(), rel=1e-5)]
