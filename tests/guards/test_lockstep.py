"""Ranks that differ in their batches, or in their wish to go on."""

import os
import signal
import time
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, IterableDataset

import stoke_lightning as stoke
from tests.support.oracle import Net, Recipe, Reference, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.training import (
    CUT_WEIGHTS,
    DISTRIBUTED,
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
    model = Skips if strategy in CUT_WEIGHTS or precision else SkipsForward
    recipe = Recipe(batches=8, accumulate=2)
    states = run(fit, strategy, precision, recipe, model, settings=SKIPPING)
    assert_matches(without(Skips.skipped, recipe), states, precision)


class Holes(Model):
    def train_dataloader(self):
        return iter([None if rank() == 1 and index == 2 else batch for index, batch in enumerate(my_batches(6))])


def fit_with_holes(strategy):
    with pytest.raises(RuntimeError, match=r"loader gave None.*allow_skipped_batches=True"):
        fit(strategy, model=Holes)
    return fit(strategy, None, Recipe(epochs=1), Holes, settings=SKIPPING)


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_a_loader_that_gives_none_on_one_rank(run, strategy):
    assert_matches(without([2], Recipe(epochs=1)), run(fit_with_holes, strategy))


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(my_batches(5).dataset[: self.count])


class Uneven(Model):
    counts, sized, validations = (3, 5), False, 0

    def train_dataloader(self):
        stream = Stream(self.counts[rank()])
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


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_an_epoch_ends_with_the_shortest_stream(run, strategy, monkeypatch):
    recipe = Recipe(batches=3, accumulate=2)
    states, validations, steps = zip(*run(fit_uneven, strategy, recipe), strict=True)
    assert_matches(first_of_five(monkeypatch, recipe), states)
    assert (validations, steps) == ((2, 2), (4, 4))


def test_schedules_are_sized_by_the_shortest_loader(run, monkeypatch):
    recipe = Recipe(batches=3, one_cycle=True)
    states, validations, _ = zip(*run(fit_uneven, "stoke_ddp", recipe, counts=(5, 3), sized=True), strict=True)
    assert_matches(first_of_five(monkeypatch, recipe), states)
    assert validations == (2, 2)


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


def acting(hook, step, action, on_rank=1):
    """A callback that acts once, in the first call of the hook from that step on."""

    def act(self, trainer, *_):
        if rank() == on_rank and trainer.global_step >= step and not trainer.sanity_checking and not self.done:
            self.done = True
            action(trainer)

    callback = type("Acts", (L.Callback,), {hook: act})()
    callback.done = False
    return callback


def stop_on(strategy, hook, step, on_ranks):
    callbacks = [acting(hook, step, lambda trainer: setattr(trainer, "should_stop", True), on) for on in on_ranks]
    trainer = make_trainer(strategy, callbacks=callbacks, max_epochs=3)
    trainer.fit(module := Model())
    return trainer.global_step, snapshot(module.net)


@pytest.mark.parametrize(
    ("hook", "step", "on_ranks", "end"),
    [
        ("on_train_batch_end", 2, [0, 1], 2),
        ("on_train_batch_end", 2, [1], 3),
        ("on_train_batch_end", 6, [0], 6),
        ("on_train_batch_start", 2, [0], 3),
        ("on_validation_end", 1, [1], 6),
        ("on_train_epoch_start", 1, [1], 7),
        ("on_train_epoch_end", 1, [0], 6),
    ],
)
def test_should_stop_on_one_rank_stops_all(run, hook, step, on_ranks, end):
    steps, states = zip(*run(stop_on, "stoke_oss_sddp", hook, step, on_ranks), strict=True)
    assert steps == (end, end)
    assert_identical(*states)


class Validates(Model):
    validations = 0

    def val_dataloader(self):
        return my_batches(3)

    def on_validation_end(self):
        self.validations += not self.trainer.sanity_checking


def terminate_and_resume(strategy, folder, hook, step, on_rank):
    recipe = Recipe("AdamW", accumulate=2, one_cycle=True)
    sender = acting(hook, step, lambda _: os.kill(os.getpid(), signal.SIGTERM), on_rank)
    saver = ModelCheckpoint(folder, "stopped", save_on_exception=True, every_n_epochs=0)
    trainer = make_trainer(strategy, None, recipe, callbacks=[sender, saver], enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        trainer.fit(stopped := Validates(recipe))
    make_trainer(strategy, None, recipe).fit(resumed := Validates(recipe), ckpt_path=folder / "stopped.ckpt")
    assert stopped.validations + resumed.validations == 2
    return trainer.global_step, snapshot(resumed.net)


@pytest.mark.parametrize(
    ("strategy", "hook", "step", "on_rank", "end"),
    [
        *((strategy, "on_train_batch_end", 2, number % 2, 2) for number, strategy in enumerate(DISTRIBUTED)),
        ("stoke_ddp", "on_before_backward", 1, 1, 1),
        ("stoke_ddp", "on_before_optimizer_step", 1, 0, 2),
        ("stoke_fsdp", "on_validation_batch_end", 1, 1, 3),
        ("stoke_oss", "on_train_epoch_end", 1, 0, 3),
        ("stoke_oss", "on_train_epoch_start", 1, 1, 3),
    ],
)
def test_sigterm_to_one_rank_stops_all_at_one_step_with_a_checkpoint(
    ranks, tmp_path, strategy, hook, step, on_rank, end
):
    steps, states = zip(*ranks(2)(terminate_and_resume, strategy, tmp_path, hook, step, on_rank), strict=True)
    assert steps == (end, end)
    assert_matches(train(Recipe("AdamW", accumulate=2, one_cycle=True)), states)


def requeue(strategy, folder):
    with pytest.MonkeyPatch.context() as patch:
        job = {"JOB_ID": 7, "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0}
        for name, value in job.items():
            patch.setenv(f"SLURM_{name}", str(value))
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        sender = acting("on_before_backward", 2, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
        return fit(strategy, callbacks=[sender], plugins=[SLURMEnvironment()], default_root_dir=folder)


def test_slurms_warning_to_one_rank_saves_between_steps(run, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > "$0.log"\n')
    (tmp_path / "scontrol").chmod(0o755)
    assert_matches(train(Recipe()), run(requeue, "stoke_fsdp", tmp_path))
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 3
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"


def validate_by_the_clock(strategy):
    """Only rank 1 is past the interval, and only once."""
    late = acting("on_train_batch_start", 2, lambda trainer: setattr(trainer, "_last_val_time", time.monotonic() - 1e4))
    make_trainer(strategy, callbacks=[late], val_check_interval=timedelta(hours=1)).fit(module := Validates())
    return module.validations


def test_ranks_validate_together_when_their_clocks_differ(run):
    assert run(validate_by_the_clock, "stoke_ddp") == [1, 1]


def whole_weights(trainer):
    with stoke.full_weights(trainer.lightning_module):
        pass


LONE_CALLS = {
    "save_checkpoint": lambda trainer: trainer.save_checkpoint(os.devnull),
    "broadcast": lambda trainer: trainer.log_dir,
    "barrier": lambda trainer: trainer.strategy.barrier(),
    "full_weights": whole_weights,
}


def call_alone(strategy, call, hook):
    with pytest.raises(RuntimeError, match="come apart") as caught:
        fit(strategy, callbacks=[acting(hook, 2, LONE_CALLS[call], on_rank=0)])
    return str(caught.value)


@pytest.mark.parametrize(
    ("strategy", "call", "hook"),
    [
        *((strategy, "save_checkpoint", "on_train_batch_end") for strategy in DISTRIBUTED),
        ("stoke_ddp", "save_checkpoint", "on_train_end"),
        ("stoke_ddp", "broadcast", "on_train_epoch_end"),
        ("stoke_ddp", "barrier", "on_validation_epoch_end"),
        ("stoke_fsdp", "full_weights", "on_train_epoch_end"),
    ],
)
def test_a_call_on_rank_zero_alone_is_named_on_every_rank(ranks, strategy, call, hook):
    for message in ranks(2)(call_alone, strategy, call, hook):
        assert f"Rank 0: in `{call}`, at {__file__}" in message


def count_collectives(strategy, settings):
    """For each batch in the middle of an epoch, over all groups."""
    groups, marks = torch.distributed.distributed_c10d._world.pg_map, []

    class Marks(L.Callback):
        def on_train_batch_start(self, *_):
            marks.append(sum(group._get_sequence_number_for_group() for group in groups))

    fit(strategy, None, Recipe(epochs=1), callbacks=[Marks()], settings=settings)
    return torch.tensor(marks).diff()[2:].tolist()


def test_the_guards_cost_what_lightnings_own_does(ranks):
    stock = ranks(2)(count_collectives, "ddp", None)[0]
    assert ranks(2)(count_collectives, "stoke_ddp", None)[0] == stock
    assert ranks(2)(count_collectives, "stoke_ddp", SKIPPING)[0] == [count + 1 for count in stock]
