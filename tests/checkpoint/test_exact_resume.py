"""A run that is stopped anywhere and resumed is, bit for bit, the run that was not."""

import random
import warnings
from collections import UserList
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from stoke_lightning.callbacks import LoadCheckpointStates
from tests.support.oracle import snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import STRATEGIES, assert_identical, make_trainer

SAMPLES = 24


class Rows(Dataset):
    """Augments with all three global generators."""

    def __init__(self, size=SAMPLES, log=None):
        self.size, self.log = size, log

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.log is not None:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        return index, torch.full((5,), index / self.size) + torch.rand(5) * random.random() * np.random.rand()


class Numbers(Rows):
    """torchdata does not keep its workers' random state."""

    def __getitem__(self, index):
        return index, torch.full((5,), index / self.size)


class Stream(IterableDataset):
    def __iter__(self):
        order = random.sample(range(SAMPLES), SAMPLES)
        worker = torch.utils.data.get_worker_info()
        return (Rows()[index] for index in order[: SAMPLES // (worker.num_workers if worker else 1)])


class StreamWithState(IterableDataset):
    def __init__(self):
        self.position = self.passes = 0

    def __iter__(self):
        while self.position < SAMPLES:
            self.position += 1
            yield Rows()[(self.position + 5 * self.passes) % SAMPLES]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class OwnGenerator(Sampler):
    def __init__(self):
        self.generator = np.random.default_rng(3)

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(self.generator.permutation(SAMPLES).tolist())


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda: DataLoader(Rows(), 4, shuffle=True),
    "short last batch": lambda: DataLoader(Rows(23), 4, shuffle=True),
    "generator": lambda: DataLoader(Rows(23), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Rows(), 4, shuffle=True, **WORKERS),
    "persistent workers": lambda: DataLoader(Rows(), 4, shuffle=True, persistent_workers=True, **WORKERS),
    "weighted": lambda: DataLoader(Rows(), 4, sampler=WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES)),
    "own sampler": lambda: DataLoader(Rows(), 4, sampler=OwnGenerator()),
    "random split": lambda: DataLoader(torch.utils.data.random_split(Rows(30), [24, 6])[0], 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 4),
    "stream with workers": lambda: DataLoader(Stream(), 4, **WORKERS),
    "no loader": lambda: UserList(DataLoader(Rows(), 4)),
    "two, one cycled": lambda: CombinedLoader(
        [DataLoader(Rows(8), 4, shuffle=True), DataLoader(Rows(), 4, shuffle=True)], "max_size_cycle"
    ),
    "torchdata": lambda: StatefulDataLoader(Rows(), batch_size=4, shuffle=True),
    "torchdata, workers": lambda: StatefulDataLoader(Numbers(), batch_size=4, shuffle=True, **WORKERS),
    "torchdata stream": lambda: StatefulDataLoader(StreamWithState(), 4),
}


class Noisy(L.LightningModule):
    def __init__(self, loader, seed):
        super().__init__()
        L.seed_everything(seed, verbose=False)
        self.net = nn.Sequential(nn.Linear(5, 9), nn.Dropout(0.3), nn.Linear(9, 5))
        self.loader, self.seen, self.losses = loader, [], []

    def setup(self, stage):
        torch.manual_seed(torch.initial_seed() + rank())

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return DataLoader(Rows(2), 2)

    def training_step(self, batch):
        pairs = batch if isinstance(batch[0], (list, tuple)) else [batch]
        self.seen.append([index for indices, _ in pairs for index in indices.tolist()])
        self.losses.append(loss := sum((self.net(rows) - rows).square().mean() for _, rows in pairs))
        return loss

    def validation_step(self, batch):
        self.log("val", self.net(batch[1]).square().mean() + self.global_step, sync_dist=True)

    def on_train_epoch_start(self):
        torch.rand(1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedulers = torch.optim.lr_scheduler
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9)},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.5), "monitor": "val"},
        ]


class Crash(Exception):
    pass


def fit(strategy, loader, source=None, callbacks=(), save=None, model=Noisy, **arguments):
    """A resumed job starts from other seeds, so that it cannot be right by chance."""
    module = model(LOADERS.get(loader, loader), seed=0 if source is None else 9)
    arguments = {"use_distributed_sampler": True, "max_epochs": 3, "num_sanity_val_steps": 0} | arguments
    has_saver = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = make_trainer(strategy, callbacks=list(callbacks), enable_checkpointing=has_saver, **arguments)
    try:
        trainer.fit(module, ckpt_path=source)
    except Crash:
        module.seen.pop()
        return module
    if save is not None:
        trainer.save_checkpoint(save)
    module.counters = trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped
    return module


def saving_at(hook, path):
    """Saves each time that the hook is called, under a new number."""
    paths = []

    def save(trainer, *_):
        paths.append(path / f"{hook}{len(paths)}.ckpt")
        trainer.save_checkpoint(paths[-1])

    return LambdaCallback(**{hook: save}), paths


def assert_resumes(whole, resumed, note=None):
    assert resumed.seen == whole.seen[len(whole.seen) - len(resumed.seen) :], note
    assert resumed.counters == whole.counters, note
    assert all(map(torch.equal, whole.state_dict().values(), resumed.state_dict().values())), note


@pytest.fixture(autouse=True)
def no_warning_of_an_inexact_resume():
    warnings.filterwarnings("error", ".*(repeat or miss|not resumable|is left out)")


@pytest.mark.parametrize("loader", LOADERS)
def test_every_kind_of_loader(loader, tmp_path):
    (batch, after_batch), (epoch, after_epoch) = (saving_at(f"on_train_{h}_end", tmp_path) for h in ("batch", "epoch"))
    start, at_start = saving_at("on_train_start", tmp_path)
    whole = fit("stoke_single", loader, callbacks=[start, batch, epoch])
    assert len(after_batch) == 18
    for path in (*at_start, *(after_batch[step] for step in (0, 5, 8)), after_epoch[0]):
        assert_resumes(whole, fit("stoke_single", loader, path), path.name)


@pytest.mark.parametrize("loader", ["shuffled", "stream", "torchdata stream", "persistent workers"])
def test_following_a_loader_changes_no_batch_and_no_random_number(loader):
    own_order = partial(fit, loader=loader, use_distributed_sampler=False)
    assert_resumes(own_order("auto"), own_order("stoke_single", settings={"fuse_optimizer": False}))


SCHEDULES = {
    "plain": {},
    "windows": {"accumulate_grad_batches": 4, "val_check_interval": 3},
    "by steps": {"max_epochs": -1, "max_steps": 14, "val_check_interval": 4, "check_val_every_n_epoch": None},
    "limited and reloaded": {"limit_train_batches": 4, "reload_dataloaders_every_n_epochs": 1},
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "hook",
    [
        *("on_train_epoch_start", "on_train_batch_start", "on_before_backward", "on_train_batch_end"),
        *("on_validation_start", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end"),
    ],
)
def test_a_save_from_any_hook(hook, schedule, tmp_path):
    callback, paths = saving_at(hook, tmp_path)
    whole = fit("stoke_single", "random split", callbacks=[callback], **SCHEDULES[schedule])
    for path in paths[:8] if len(paths) > 8 else paths[:-1]:
        assert_resumes(whole, fit("stoke_single", "random split", path, **SCHEDULES[schedule]), path.name)


def stop_at(step, how):
    def stop(trainer, *_):
        if trainer.global_step == step and how == "crash":
            raise Crash
        trainer.should_stop |= trainer.global_step == step

    return LambdaCallback(**{"on_before_backward" if how == "crash" else "on_train_batch_end": stop})


def stop_twice(strategy, loader, how, folder, steps=(7, 9)):
    whole, source, seen = fit(strategy, loader), None, []
    for step in steps:
        path = folder / f"{step}.ckpt"
        saver = partial(ModelCheckpoint, folder, str(step), enable_version_counter=False)
        arguments = {
            "max_steps, then save": {"max_steps": step, "save": path},
            "max_steps": {"max_steps": step, "callbacks": [saver()]},
            "should_stop": {"callbacks": [stop_at(step, how), saver()]},
            "every n steps": {"max_steps": step, "callbacks": [saver(every_n_train_steps=step)]},
            "crash": {"callbacks": [stop_at(step, how), saver(save_on_exception=True, save_top_k=0)]},
        }[how]
        seen += fit(strategy, loader, source, **arguments).seen
        source = path
    resumed = fit(strategy, loader, source)
    assert_resumes(whole, resumed)
    assert seen + resumed.seen == whole.seen
    return snapshot(resumed)


@pytest.mark.parametrize("how", ["max_steps, then save", "max_steps", "should_stop", "every n steps", "crash"])
def test_stopped_twice_within_an_epoch(how, tmp_path):
    stop_twice("stoke_single", "shuffled", how, tmp_path)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_stopped_twice_under_each_strategy(run, strategy, tmp_path):
    assert_identical(*run(stop_twice, strategy, "shuffled", "max_steps, then save", tmp_path, (4, 5)))


@pytest.mark.parametrize("loader", ["workers", "weighted", "torchdata", "torchdata, workers", "stream"])
def test_stopped_twice_on_two_ranks(run, loader, tmp_path):
    run(stop_twice, "stoke_ddp", loader, "every n steps", tmp_path, (4, 5))


@pytest.mark.parametrize("workers", [{}, WORKERS])
def test_skipped_samples_are_not_loaded(workers, tmp_path):
    def loader(log=None):
        return DataLoader(Rows(log=log), 4, shuffle=True, **workers)

    fit("stoke_single", loader, max_steps=3, save=tmp_path / "a.ckpt")
    resumed = fit("stoke_single", partial(loader, tmp_path / "log"), tmp_path / "a.ckpt", max_epochs=1)
    assert len(resumed.seen) == 3
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted(np.ravel(resumed.seen))


def fit_part(accumulate, source, target, steps):
    def loader():
        return DataLoader(Rows(60), 12 // world_size() // accumulate, shuffle=True)

    strategy = "stoke_oss" if world_size() > 1 else "stoke_single"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*repeat or miss")
        module = fit(strategy, loader, source, save=target, max_steps=steps, accumulate_grad_batches=accumulate)
    return np.reshape(module.seen, (-1, 12 // world_size())), module.counters[:2]


@pytest.mark.parametrize(
    "layouts", [[(2, 1), (3, 1), (1, 1)], [(1, 1), (2, 2), (2, 2)], [(3, 2), (1, 3), (2, 1)]], ids=str
)
def test_other_world_sizes_go_on_with_the_same_global_batches(ranks, layouts, tmp_path):
    def global_batches(layout, *arguments):
        results = ranks(layout[0])(fit_part, layout[1], *arguments)
        return [set(batch) for batch in np.concatenate([seen for seen, _ in results], axis=1)], results[0][1]

    whole, counters = global_batches(layouts[0], None, None, 5)
    parts, source = [], None
    for layout, steps in zip(layouts, (1, 3, 5), strict=True):
        batches, last_counters = global_batches(layout, source, tmp_path / f"{steps}.ckpt", steps)
        parts, source = parts + batches, tmp_path / f"{steps}.ckpt"
    assert (parts, last_counters) == (whole, counters)
    assert sorted(index for batch in parts for index in batch) == list(range(60))


def test_another_batch_size_still_sees_each_remaining_sample_once(tmp_path):
    first = fit("stoke_single", "shuffled", max_steps=2, save=tmp_path / "a.ckpt")
    rest = fit("stoke_single", lambda: DataLoader(Rows(), 5, shuffle=True), tmp_path / "a.ckpt", max_epochs=1)
    assert sorted(index for batch in first.seen + rest.seen for index in batch) == list(range(SAMPLES))


class Unseeded(OwnGenerator):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(SAMPLES).tolist())


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (*[lambda: DataLoader(Rows(), 4, sampler=Unseeded())] * 2, "the sampler gives another order"),
        ("stream", lambda: DataLoader(Stream(), 2), "batch size has changed"),
        ("shuffled", "two, one cycled", "had 1 loaders"),
    ],
)
def test_a_resume_that_cannot_be_exact_says_so(first, second, cause, tmp_path):
    fit("stoke_single", first, max_steps=2, save=tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match=f"may repeat or miss samples: .*{cause}"):
        fit("stoke_single", second, tmp_path / "a.ckpt", max_epochs=1)


class SizesItsSchedule(Noisy):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 18  # which builds the loaders before the loops are loaded
        return super().configure_optimizers()


@pytest.mark.parametrize("loader", ["workers", "torchdata"])
def test_loaders_that_were_built_for_configure_optimizers(loader, tmp_path):
    callback, paths = saving_at("on_train_batch_end", tmp_path)
    whole = fit("stoke_single", loader, callbacks=[callback], model=SizesItsSchedule)
    assert_resumes(whole, fit("stoke_single", loader, paths[8], model=SizesItsSchedule))


def test_a_changing_window_and_the_progress_bar_are_set_up_again(tmp_path):
    callback, paths = saving_at("on_train_batch_end", tmp_path)
    whole = fit("stoke_single", "shuffled", callbacks=[GradientAccumulationScheduler({1: 2}), callback])
    callbacks = [GradientAccumulationScheduler({1: 2})]
    assert_resumes(whole, fit("stoke_single", "shuffled", paths[7], callbacks=callbacks, enable_progress_bar=True))


class StacksLosses(Noisy):
    def on_train_epoch_end(self):
        self.losses, _ = [], torch.stack(self.losses)


def test_an_epochs_end_that_needs_its_batches_does_not_block_the_resume(tmp_path):
    callback, paths = saving_at("on_train_batch_end", tmp_path)
    whole = fit("stoke_single", "shuffled", callbacks=[callback], model=StacksLosses)
    with pytest.warns(UserWarning, match="StacksLosses.on_train_epoch_end is left out for epoch 0"):
        assert_resumes(whole, fit("stoke_single", "shuffled", paths[5], model=StacksLosses))


class StartsOver(Noisy):
    def on_load_checkpoint(self, checkpoint):
        del checkpoint["loops"]


def test_the_position_can_be_left_out(tmp_path):
    fit("stoke_single", "shuffled", max_steps=2, save=tmp_path / "a.ckpt")
    assert len(fit("stoke_single", "shuffled", tmp_path / "a.ckpt", model=StartsOver).seen) == 18
    callbacks = [LoadCheckpointStates(["model", "optimizer"])]
    assert len(fit("stoke_single", "shuffled", tmp_path / "a.ckpt", callbacks=callbacks).seen) == 18
