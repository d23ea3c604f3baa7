"""Signals, stops and calls that reach one rank only."""

import math
import os
import signal
import time
from datetime import timedelta

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

import stoke_lightning as stoke
from stoke_lightning.callbacks import Checkpoint
from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import rank
from tests.support.training import (
    DISTRIBUTED,
    Model,
    assert_identical,
    assert_matches,
    fit,
    make_trainer,
    my_batches,
)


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


class Gathers(Model):
    def validation_step(self, batch, batch_idx):
        self.last = batch_idx
        torch.distributed.all_reduce(torch.ones(1))
        if batch_idx == 3 and rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def terminate_an_evaluation(strategy):
    with pytest.raises(SIGTERMException):
        make_trainer(strategy).validate(module := Gathers(), my_batches(30))
    return module.last


def test_sigterm_ends_a_long_evaluation_at_one_batch(run):
    assert run(terminate_an_evaluation, "stoke_ddp") == [7, 7]


def requeue(strategy, folder, plugin=None, callbacks=(), signalled_in=2):
    with pytest.MonkeyPatch.context() as patch:
        job = {"JOB_ID": 7, "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0}
        for name, value in job.items():
            patch.setenv(f"SLURM_{name}", str(value))
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        sender = acting("on_before_backward", signalled_in, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
        plugins = [SLURMEnvironment(), plugin or stoke.StokeCheckpointIO()]
        arguments = {"callbacks": [sender, *callbacks], "enable_checkpointing": bool(callbacks)}
        return fit(strategy, plugins=plugins, default_root_dir=folder, **arguments)


def test_slurms_warning_to_one_rank_saves_between_steps(run, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > "$0.log"\n')
    (tmp_path / "scontrol").chmod(0o755)
    assert_matches(train(Recipe()), run(requeue, "stoke_fsdp", tmp_path))
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 3
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"


def test_a_job_is_requeued_only_once_its_asynchronous_save_is_whole(run, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\nls -A "${0%/*}/hpc_ckpt_1.ckpt" > "$0.log"\n')
    (tmp_path / "scontrol").chmod(0o755)
    run(requeue, "stoke_fsdp", tmp_path, stoke.StokeCheckpointIO("folder", asynchronous=True))
    assert ".metadata" in (tmp_path / "scontrol.log").read_text().split()


def start_of_the_next_job(strategy, folder):
    paths = []
    note = LambdaCallback(on_train_start=lambda trainer, _: paths.append(os.path.basename(trainer.ckpt_path)))
    requeue(strategy, folder, callbacks=[Checkpoint(every_n_steps=2), note], signalled_in=math.inf)
    return paths


@pytest.mark.parametrize(("kept", "expected"), [(2, "hpc_ckpt_1.ckpt"), (4, "checkpoint_4.ckpt")])
def test_the_later_of_the_requeues_checkpoint_and_the_callbacks_is_resumed(run, kept, expected, tmp_path):
    (tmp_path / "scontrol").write_text("#!/bin/sh\n")
    (tmp_path / "scontrol").chmod(0o755)
    run(requeue, "stoke_ddp", tmp_path, callbacks=[Checkpoint(every_n_steps=2)])
    for path in Checkpoint(tmp_path / "checkpoints").all_checkpoints()[kept // 2 :]:
        os.remove(path)
    assert run(start_of_the_next_job, "stoke_ddp", tmp_path) == [[expected]] * 2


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
    with pytest.raises(RuntimeError, match="Collective mismatch") as caught:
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
