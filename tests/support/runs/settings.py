"""Runs that show what a strategy's setting changes."""

import torch

from tests.support.operations import CountsOperations
from tests.support.oracle import Recipe, snapshot, train
from tests.support.training import (
    Model,
    assert_matches,
    fit,
    make_trainer,
)

WINDOWS = Recipe(batches=7, accumulate=3)


def collectives(strategy, settings, precision=None):
    """The weights, and the collectives of each batch in the second window."""
    counter = CountsOperations()
    state = fit(strategy, precision, WINDOWS, settings=settings, callbacks=[counter])
    return state, counter.per_batch[3:6, 0].tolist()


def compare(run, strategy, settings, precision=None):
    """Checks the weights with these settings, and returns the collectives without and with them."""
    states, counts = zip(*run(collectives, strategy, settings, precision), strict=True)
    assert_matches(train(WINDOWS), states, precision)
    return run(collectives, strategy, {}, precision)[0][1], counts[0]


class SeesRounding(Model):
    def on_before_optimizer_step(self, optimizer):
        def rounded(tensors):
            return all(torch.equal(tensor, tensor.half().float()) for tensor in tensors)

        trained = [p for p in self.parameters() if p.requires_grad]
        self.rounded = {"weights": rounded(trained), "grads": rounded(p.grad for p in trained if p.grad is not None)}


def rounding(strategy, settings):
    model = SeesRounding()
    make_trainer(strategy, settings=settings).fit(model)
    return snapshot(model.net), model.rounded
