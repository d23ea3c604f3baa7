"""`BufferedShuffleDataset` and `SampleGenerator`."""

import pickle
from functools import partial
from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from stoke_lightning.data import BufferedShuffleDataset, SampleGenerator, bucketed_batch
from tests.support.ranks import rank, world_size
from tests.support.runs.data import Notes, fit, flat, global_batches
from tests.support.training import make_trainer

ALL = list(range(26))
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Stream(IterableDataset):
    def __init__(self, size=26, splits="nothing"):
        self.size, self.splits, self.epochs = size, splits, []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __iter__(self):
        samples, worker = range(self.size), get_worker_info()
        if self.splits in ("ranks", "both"):
            samples = samples[rank() :: world_size()]
        if self.splits in ("workers", "both") and worker:
            samples = samples[worker.id :: worker.num_workers]
        return iter(samples)


class Batched(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return bucketed_batch(self.samples, 6 // world_size(), [13], int)


def buffered(size=26, splits="nothing", **settings):
    return BufferedShuffleDataset(Stream(size, splits), 8, source_splits=splits, **settings)


def loader(size=26, splits="nothing", **arguments):
    return DataLoader(buffered(size, splits), 6 // world_size(), **arguments)


def nested():
    return DataLoader(Batched(buffered()), batch_size=None)


def test_the_buffer_bounds_how_early_a_sample_comes():
    order = list(BufferedShuffleDataset(Stream(500), "8"))
    assert sorted(order) == list(range(500))
    assert max(sample - place for place, sample in enumerate(order)) == 7
    assert list(BufferedShuffleDataset(Stream(), 1)) == ALL
    assert len(set(islice(BufferedShuffleDataset(Stream(10**15), 8), 20))) == 20
    assert {next(iter(BufferedShuffleDataset("abcde", 9, seed=seed))) for seed in range(60)} == set("abcde")


def test_each_pass_is_an_epoch_until_one_is_set():
    stream, before = buffered(), torch.get_rng_state()
    first, second = list(stream), list(stream)
    assert list(buffered()) == first != second
    assert list(buffered(seed=1)) != first
    stream.set_epoch(1)
    assert list(stream) == list(stream) == second
    assert stream.dataset.epochs == [1, 1]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_share_out_the_samples_and_reshuffle(persistent):
    stream = pickle.loads(pickle.dumps(buffered()))
    batches = DataLoader(stream, 4, collate_fn=list, persistent_workers=persistent, **WORKERS)
    first, second = flat(batches), flat(batches)
    stream.set_epoch(0)
    assert flat(batches) == first != second
    assert sorted(first) == sorted(second) == ALL


class Loads(list):
    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


def parts_without_a_trainer():
    streams = {name: buffered(5, remainder=name) for name in ("keep", "drop", "repeat", None)}
    for stream in streams.values() if rank() else ():
        next(iter(stream))  # so the ranks count different epochs
    data = Loads(range(5))
    data.loaded = []
    indexed = list(BufferedShuffleDataset(data, 3))
    assert data.loaded == indexed
    with pytest.raises(ValueError, match=r"read by 2 processes.*source_splits='nothing'"):
        list(BufferedShuffleDataset(Stream(), 8))
    parts = {name: sorted(stream) for name, stream in streams.items()}
    return parts | {"indexed": sorted(indexed)}, pickle.dumps(buffered())


def test_ranks_find_their_parts_without_a_trainer(ranks):
    (first, _), (second, pickled) = ranks(2)(parts_without_a_trainer)
    assert first == {"keep": [0, 2, 4], "drop": [0, 2], "repeat": [0, 2, 4], None: [0, 2, 4], "indexed": [0, 2, 4]}
    assert second == {"keep": [1, 3], "drop": [1, 3], "repeat": [0, 1, 3], None: [0, 1, 3], "indexed": [0, 1, 3]}
    # As a spawned worker gets it, with no process group. Elsewhere a pickle forgets its rank.
    assert sorted(flat(DataLoader(pickle.loads(pickled), 4, collate_fn=list, **WORKERS))) == ALL[1::2]
    assert sorted(pickle.loads(pickled)) == ALL


@pytest.mark.parametrize(
    ("strategy", "splits"),
    [("ddp", "nothing"), ("stoke_ddp", "ranks"), ("stoke_ddp", "workers"), ("stoke_ddp", "both")],
)
def test_ranks_and_workers_give_each_sample_once_in_a_new_order(run, strategy, splits):
    results = run(fit, strategy, partial(loader, 24, splits, persistent_workers=True, **WORKERS))
    first, second = (global_batches(results, epoch) for epoch in (0, 1))
    assert sorted(flat(first)) == sorted(flat(second)) == ALL[:24]
    assert first != second


def test_the_global_batches_are_the_same_at_any_number_of_ranks_and_workers(run):
    alone = [fit("stoke_single", loader)]
    results = run(fit, "stoke_horovod", partial(loader, persistent_workers=True, **WORKERS))
    assert global_batches(alone, 0) != global_batches(alone, 1)
    for epoch in (0, 1):
        assert global_batches(results, epoch) == global_batches(alone, epoch)
        assert sorted(flat(global_batches(alone, epoch))) == ALL


def test_training_fills_up_the_last_round_and_evaluation_does_not(run):
    results = run(fit, "stoke_ddp", partial(loader, 25), validate=True)
    for epoch in (0, 1):
        samples = flat(global_batches(results, epoch))
        assert (len(samples), set(samples)) == (26, set(range(25)))
    assert sorted(flat(result["validated"] for result in results)) == sorted(ALL[:25] * 2)


def stopped_and_resumed(strategy, make_loader, path):
    whole = fit(strategy, make_loader)
    fit(strategy, make_loader, max_steps=7, save=path)
    resumed = fit(strategy, make_loader, source=path)
    assert whole["epochs"][0] != whole["epochs"][1]
    assert (resumed["epochs"], resumed["weights"]) == ({1: whole["epochs"][1][2:]}, whole["weights"])


def test_a_resume_within_the_second_epoch_is_exact(run, tmp_path):
    run(stopped_and_resumed, "stoke_ddp", nested, tmp_path / "nested.ckpt")
    stopped_and_resumed("stoke_single", partial(loader, persistent_workers=True, **WORKERS), tmp_path / "workers.ckpt")


class Pairs(Notes):
    def training_step(self, batch):
        return super().training_step(batch[0])


def test_a_cycled_stream_is_reshuffled_for_each_pass_and_is_its_own_again_after_the_run():
    short, module = buffered(6), Pairs()
    loaders = [DataLoader(Batched(short), batch_size=None), DataLoader(range(3))]
    make_trainer("stoke_single", limit_val_batches=0).fit(module, loaders)
    assert len({str(batch) for batches in module.epochs.values() for batch in batches}) == 6
    assert list(short) != list(short)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": count()}, "in every epoch"),
        ({"dataset": SimpleNamespace()}, "Pass an IterableDataset"),
        ({"buffer_size": 0}, "buffer_size=0"),
        ({"source_splits": True}, "'nothing', 'ranks', 'workers', 'both'"),
        ({"remainder": "pad"}, "'repeat', 'drop', 'keep'"),
        ({"source_splits": "ranks", "remainder": "drop"}, "leave it out"),
    ],
)
def test_bad_buffer_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BufferedShuffleDataset(**{"dataset": Stream(), "buffer_size": 4} | settings)


def test_a_sample_generator_is_a_loader_or_a_dataset():
    repeated = SampleGenerator(torch.tensor([3, 4]), "3")
    assert fit("stoke_single", lambda: repeated)["epochs"] == {0: [[3, 4]] * 3, 1: [[3, 4]] * 3}
    assert [batch.tolist() for batch in DataLoader(repeated, 2)] == [[[3, 4]] * 2, [[3, 4]]]
    with pytest.raises(IndexError, match="no sample 3 among 3"):
        repeated[3]
    with pytest.raises(ValueError, match="sample_count=-1"):
        SampleGenerator(0, -1)
