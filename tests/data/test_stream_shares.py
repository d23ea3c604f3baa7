"""A stream that gives every rank the same samples is split, and one that splits itself is left alone."""

import random
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.ranks import rank, world_size
from tests.support.runs.data import Notes, fit, flat, global_batches
from tests.support.training import make_trainer

SAMPLES = 24


class Plain(IterableDataset):
    size = SAMPLES

    def __iter__(self):
        worker = get_worker_info()
        return map(float, range(self.size)[slice(worker.id, None, worker.num_workers) if worker else slice(None)])


class Sized(Plain):
    def __len__(self):
        return self.size


class Shuffled(Plain):
    def __iter__(self):
        samples = list(super().__iter__())
        return iter(random.sample(samples, len(samples)))


class SplitsItself(Plain):
    def __iter__(self):
        return (sample for index, sample in enumerate(super().__iter__()) if index % world_size() == rank())


class ReadOnce(IterableDataset):
    def __init__(self, start=0, step=1):
        self.samples = map(float, range(start, SAMPLES, step))

    def __iter__(self):
        return self.samples


class WithState(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < SAMPLES:
            self.position += 1
            yield float(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def loader(stream, workers=0, kind=DataLoader):
    torch.manual_seed(rank())
    random.seed(rank())
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    return kind(stream(), 6 // world_size(), collate_fn=torch.tensor, **options)


def unsplit(strategy, stream):
    return fit(strategy, partial(loader, stream), use_distributed_sampler=False)


pytestmark = pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__` defined")


@pytest.mark.parametrize(
    ("stream", "workers", "size"),
    [(Plain, 0, 2), (Plain, 2, 2), (Sized, 0, 3), (SplitsItself, 0, 2), (SplitsItself, 2, 2)],
)
def test_the_global_batches_and_weights_are_those_of_one_process(ranks, stream, workers, size):
    make = partial(loader, stream, workers)
    alone, results = fit("stoke_single", make, validate=True), ranks(size)(fit, "stoke_ddp", make, validate=True)
    assert [global_batches(results, epoch) for epoch in (0, 1)] == [global_batches([alone], epoch) for epoch in (0, 1)]
    assert sorted(flat(result["validated"] for result in results)) == sorted(alone["validated"])
    torch.testing.assert_close(results[0]["weights"], alone["weights"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_shuffles_by_each_ranks_own_seed_gives_each_sample_once(run, workers):
    results = run(fit, "stoke_ddp", partial(loader, Shuffled, workers))
    first, second = (flat(global_batches(results, epoch)) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(SAMPLES)) and first != second


def read_once(strategy, splits_itself):
    stream = partial(ReadOnce, rank(), world_size()) if splits_itself else ReadOnce
    return fit(strategy, partial(loader, stream), max_epochs=1)


@pytest.mark.parametrize("splits_itself", [False, True])
def test_the_comparison_loses_no_sample(run, splits_itself):
    assert flat(global_batches(run(read_once, "stoke_ddp", splits_itself), 0)) == list(range(SAMPLES))


class Odd(Plain):
    size = 23


def predict(strategy):
    return make_trainer(strategy, use_distributed_sampler=True).predict(Notes(), loader(Odd))


def test_training_pads_the_last_batch_and_evaluation_does_not(run):
    results = run(fit, "stoke_fsdp", partial(loader, Odd), validate=True, max_epochs=1)
    assert sorted(flat(global_batches(results, 0))) == [0, *range(23)]
    assert sorted(flat(result["validated"] for result in results)) == list(range(23))
    assert sorted(flat(flat(run(predict, "stoke_ddp")))) == list(range(23))


def test_without_the_distributed_sampler_it_is_not_split(run):
    assert all(flat(result["epochs"][0]) == list(range(SAMPLES)) for result in run(unsplit, "stoke_ddp", Plain))


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(
    ("stream", "workers", "kind"),
    [(Shuffled, 0, DataLoader), (Shuffled, 2, DataLoader), (WithState, 0, StatefulDataLoader)],
)
def test_a_split_stream_resumes(run, stream, workers, kind, steps, tmp_path):
    make = partial(loader, stream, workers, kind)
    whole = run(fit, "stoke_ddp", make)
    run(fit, "stoke_ddp", make, max_steps=steps, save=tmp_path / "a.ckpt")
    for expected, found in zip(whole, run(fit, "stoke_ddp", make, source=tmp_path / "a.ckpt"), strict=True):
        assert flat(found["epochs"].values()) == flat(expected["epochs"].values())[steps:]
        assert found["weights"] == expected["weights"]


class Reshuffles(Plain):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (sample + 100 * self.epoch for sample in super().__iter__())


def tell_the_epoch(strategy):
    def tell(trainer, _):
        trainer.train_dataloader.dataset.set_epoch(trainer.current_epoch)

    return fit(strategy, partial(loader, Reshuffles), callbacks=[LambdaCallback(on_train_epoch_start=tell)])


def test_the_streams_own_methods_are_reached_through_the_loader(run):
    assert flat(global_batches(run(tell_the_epoch, "stoke_ddp"), 1)) == list(range(100, 100 + SAMPLES))
