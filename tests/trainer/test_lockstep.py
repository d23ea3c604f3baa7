"""Ranks that differ in their batches."""

from collections import UserList

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from stoke_lightning.callbacks import WeightEMA
from tests.support.oracle import Net, Recipe, Reference, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank, world_size
from tests.support.training import (
    DISTRIBUTED,
    SHARDED_WEIGHTS,
    Model,
    assert_identical,
    assert_matches,
    fit,
    make_trainer,
    my_batches,
)

SKIPPING = {"allow_skipped_batches": True}


class Skips(Model):
    """Rank 1 skips the first batch of a window, the last of one, and both of a third."""

    skipped, runs_forward = (0, 3, 4, 5), True

    def training_step(self, batch, batch_idx):
        skips = rank() == 1 and batch_idx in self.skipped
        loss = loss_of(self.net, batch) if self.runs_forward or not skips else None
        return None if skips else loss


class SkipsForward(Skips):
    runs_forward = False


def without(skipped, recipe):
    net = Net()
    result, optimizer = Reference(snapshot(net), {}, {}, [], [], [], []), recipe.make_optimizer(net)
    for index, batch in [*enumerate(global_batches(recipe.batches))] * recipe.epochs:
        if index not in skipped:
            (loss_of(net, batch) / recipe.accumulate).backward()
        if (index + 1) % recipe.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    result.end = snapshot(net)
    return result


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_a_batch_that_one_rank_skips_is_dropped_by_all(run, strategy, precision):
    model = Skips if strategy in SHARDED_WEIGHTS or precision else SkipsForward
    recipe = Recipe(batches=8, accumulate=2)
    states = run(fit, strategy, precision, recipe, model, settings=SKIPPING)
    assert_matches(without(Skips.skipped, recipe), states, precision)


class Holes(Model):
    def train_dataloader(self):
        here = Skips.skipped if rank() == world_size() - 1 else ()
        return UserList(None if index in here else batch for index, batch in enumerate(my_batches(8)))


def fit_with_holes(strategy, recipe):
    ema, settings = WeightEMA(), SKIPPING if world_size() > 1 else None
    if settings:
        with pytest.raises(RuntimeError, match=r"loader gave None.*allow_skipped_batches=True"):
            fit(strategy, model=Holes)
    return fit(strategy, None, recipe, Holes, settings=settings, callbacks=[ema]), ema.updates


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_ddp", "stoke_fsdp"])
def test_a_batch_that_a_loader_gives_as_none_is_skipped_alike(run, strategy):
    recipe = Recipe(batches=8, accumulate=2)
    states, updates = zip(*run(fit_with_holes, strategy, recipe), strict=True)
    assert_matches(without(Skips.skipped, recipe), states)
    assert set(updates) == {8}


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(my_batches(5).dataset[: self.count])


class Overstated(Stream):
    def __len__(self):
        return 5


class Uneven(Model):
    counts, kind, sized, validations = (3, 5), Stream, False, 0

    def train_dataloader(self):
        stream = self.kind(self.counts[rank()])
        return DataLoader(list(stream) if self.sized else stream, batch_size=None)

    def on_validation_end(self):
        self.validations += not self.trainer.sanity_checking


def fit_uneven(strategy, recipe, **attributes):
    module = Uneven(recipe)
    vars(module).update(attributes)
    trainer = make_trainer(strategy, None, recipe)
    trainer.fit(module)
    return snapshot(module.net), module.validations, trainer.global_step


def first_of_five(monkeypatch, recipe):
    batches = global_batches(5)
    monkeypatch.setattr("tests.support.oracle.global_batches", lambda count, _: batches[:count])
    return train(recipe)


@pytest.mark.filterwarnings("ignore:Ranks have different numbers of batches")
@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_an_epoch_ends_with_the_shortest_stream(run, strategy, monkeypatch):
    recipe = Recipe(batches=3, accumulate=2)
    states, validations, steps = zip(*run(fit_uneven, strategy, recipe), strict=True)
    assert_matches(first_of_five(monkeypatch, recipe), states)
    assert (validations, steps) == ((2, 2), (4, 4))


@pytest.mark.filterwarnings("ignore:Ranks have different numbers of batches")
@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__`")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stream_that_ends_before_its_length_still_closes_the_window_and_validates(run, accumulate, monkeypatch):
    recipe = Recipe(batches=3, accumulate=accumulate)
    states, validations, _ = zip(*run(fit_uneven, "stoke_oss_sddp", recipe, kind=Overstated), strict=True)
    assert_matches(first_of_five(monkeypatch, recipe), states)
    assert validations == (2, 2)


@pytest.mark.filterwarnings("ignore:Ranks have different numbers of batches")
def test_schedules_are_sized_by_the_shortest_loader(run, monkeypatch):
    recipe = Recipe(batches=3, one_cycle=True)
    states, validations, _ = zip(*run(fit_uneven, "stoke_ddp", recipe, counts=(5, 3), sized=True), strict=True)
    assert_matches(first_of_five(monkeypatch, recipe), states)
    assert validations == (2, 2)


@pytest.mark.filterwarnings("ignore:Ranks have different numbers of batches")
def test_a_stream_that_is_empty_on_one_rank_trains_none(run):
    assert [steps for *_, steps in run(fit_uneven, "stoke_ddp", Recipe(), counts=(4, 0))] == [0, 0]


class EndsEpoch(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 and rank() == self.ends_on else None

    def configure_optimizers(self):
        optimizer = self.recipe.make_optimizer(self.net)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def end_epoch(strategy, on):
    module = EndsEpoch()
    module.ends_on = on
    make_trainer(strategy).fit(module)
    return snapshot(module.net)


def test_one_rank_ends_the_epoch_for_all(run):
    states, [alone] = run(end_epoch, "stoke_ddp", 1), run(end_epoch, "stoke_single", 0)
    assert_identical(*states)
    torch.testing.assert_close(states[0], alone)
