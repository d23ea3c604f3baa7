"""`BucketedDistributedSampler` and `bucketed_batch`."""

import enum
import random
from collections import Counter
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from stoke_lightning.data import BucketedDistributedSampler, bucketed_batch
from tests.support.ranks import world_size
from tests.support.runs.data import Notes, fit, flat, global_batches, joined
from tests.support.training import make_trainer

LENGTHS = random.Random(0).sample(range(100), 41)
SAMPLES = list(range(len(LENGTHS)))
BY_LENGTH = sorted(SAMPLES, key=LENGTHS.__getitem__)
# Made on import, with no process group.
EARLY = BucketedDistributedSampler(SAMPLES, 3, 3, lengths=LENGTHS)


def shares(lengths, ranks, rows, buckets, epoch=0, **settings):
    """Each rank's batches."""
    data, result = range(len(lengths)), []
    for rank in range(ranks):
        sampler = BucketedDistributedSampler(
            data, buckets, rows, lengths=lengths, num_replicas=ranks, rank=rank, **settings
        )
        sampler.set_epoch(epoch)
        loader = DataLoader(data, rows, sampler=sampler, collate_fn=list)
        result.append(list(loader))
        assert (len(loader), len(sampler)) == (len(result[-1]), len(flat(result[-1])))
    return result


def test_each_sample_comes_once_in_a_batch_of_one_bucket_and_ranks_have_equal_batches():
    draw = random.Random(1)
    for _ in range(300):
        count, ranks, rows, buckets = draw.randint(1, 120), draw.randint(1, 5), draw.randint(1, 6), draw.randint(1, 9)
        size, lengths = ranks * rows, draw.sample(range(count), count)
        drops, overlap = draw.random() < 0.3 and count >= size, draw.random() < 0.3
        settings = {"drop_last": drops, "allow_bucket_overlap": overlap, "shuffle": draw.random() < 0.8}
        settings |= {"seed": draw.randrange(99), "epoch": draw.randrange(9)}
        own = shares(lengths, ranks, rows, buckets, **settings)
        assert all(list(map(len, share)) == list(map(len, own[0])) for share in own)
        batches = joined(own)
        times = Counter(flat(batches))
        assert len(times) == (count - count % size if drops else count)
        assert times.total() - len(times) == (0 if drops else -count % ranks)
        assert all(times[sample] == 1 for sample in flat(batches[:-1]))
        alone = shares(lengths, 1, size, buckets, **settings)[0]
        assert list(map(set, batches)) == list(map(set, alone))
        # A length is also a place in the sorted order. Batches whose ranges overlap must fit into one bucket.
        full, widest, start, end = count // size, 0, 0, -1
        spans = [[lengths[sample] for sample in batch] for batch in batches[:full]]
        for span in sorted(spans, key=min):
            start, end = start if min(span) < end else min(span), max(end, *span)
            widest = max(widest, end - start + 1)
        assert widest <= -(-full // buckets) * size + count % size


def test_buckets_are_runs_of_the_sorted_order_and_are_reshuffled_by_epoch_and_seed():
    orders = [joined(shares(LENGTHS, 2, 3, 3, epoch, seed=seed)) for epoch, seed in ((0, 0), (1, 0), (0, 5), (0, 0))]
    assert orders[0] == orders[3]
    assert len({str(sorted(order)) for order in orders}) == 3
    buckets = [set(BY_LENGTH[start:end]) for start, end in pairwise((0, 12, 24, 41))]
    visits = [[next(i for i, bucket in enumerate(buckets) if bucket >= set(b)) for b in order] for order in orders]
    assert all(sorted(visit) == [0, 0, 1, 1, 2, 2, 2] for visit in visits)
    assert any(visit != sorted(visit) for visit in visits)
    assert flat(shares(LENGTHS, 1, 6, 3, epoch=4, shuffle=False)[0]) == BY_LENGTH


@pytest.mark.parametrize("overlap", [False, True])
def test_drop_last_takes_from_the_longest_bucket_or_with_overlap_from_all(overlap):
    epochs = (shares(LENGTHS, 1, 6, 3, epoch, drop_last=True, allow_bucket_overlap=overlap) for epoch in range(80))
    dropped = set().union(*(set(SAMPLES) - set(flat(own[0])) for own in epochs))
    assert dropped == set(SAMPLES if overlap else BY_LENGTH[24:])


def test_bucketing_more_than_halves_the_padding_of_real_text():
    lengths = [len(line) for text in topics.values() for line in text.splitlines() if line.strip()]
    order = random.Random(0).sample(range(len(lengths)), len(lengths))

    def padding(batches):
        return sum(len(batch) * max(lengths[i] for i in batch) - sum(lengths[i] for i in batch) for batch in batches)

    plain = padding(order[start : start + 32] for start in range(0, len(order), 32))
    sampled = padding(flat(shares(lengths, 2, 32, 8)))
    streamed = padding(bucketed_batch(order, 32, [20, 40, 60, 70], lengths.__getitem__, list, seed=0))
    print(f"{len(lengths)} lines, {sum(lengths)} characters; padding: {plain}, {sampled}, {streamed}")
    assert max(sampled, streamed) < plain / 2


def test_the_arguments_of_the_original_stoke_and_strings(capsys):
    horovod = enum.Enum("DistributedOptions", {"horovod": "horovod"}).horovod
    original = BucketedDistributedSampler(SAMPLES, 3, 3, np.argsort(LENGTHS), horovod, False, 2, 1, True, 7, True, 1)
    strings = {"num_replicas": "2", "rank": "1", "seed": "7", "drop_last": "true", "info_rank": "0"}
    from_yaml = BucketedDistributedSampler(SAMPLES, "3", "3", lengths=torch.tensor(LENGTHS), **strings)
    assert list(original) == list(original) == list(from_yaml)
    assert list(original) == flat(shares(LENGTHS, 2, 3, 3, seed=7, drop_last=True)[1])
    assert capsys.readouterr().out == "BucketedDistributedSampler: 3 buckets, 6 batches for each rank\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lengths": None}, "either lengths"),
        ({"sorted_idx": BY_LENGTH}, "either lengths"),
        ({"lengths": LENGTHS[1:]}, "40 entries, and the dataset has 41"),
        ({"lengths": [[1, 2], [3]]}, "flat list"),
        ({"lengths": [float("nan")] * 41}, "finite numbers"),
        ({"lengths": None, "sorted_idx": LENGTHS}, "pass them as lengths="),
        ({"dataset": [], "lengths": []}, "empty"),
        ({"dataset": ChainDataset([])}, "use `bucketed_batch`"),
        ({"buckets": 0}, "buckets=0"),
        ({"rank": 0}, "both num_replicas and rank"),
        ({"rank": 2, "num_replicas": 2}, "rank=2.*0 to 1"),
        ({"backend": "mpi"}, "'ddp', 'horovod', 'deepspeed'"),
        ({"backend": "ddp"}, "no process group"),
        ({"batch_size": 50, "drop_last": True}, "leaves no batch"),
        ({"shufle": True}, "Did you mean 'shuffle'"),
    ],
)
def test_bad_sampler_settings(settings, message):
    good = {"dataset": SAMPLES, "buckets": 3, "batch_size": 3, "lengths": LENGTHS}
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        iter(BucketedDistributedSampler(**good | settings))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_loader_with_another_batch_size_is_refused(kind):
    message = "loader has batch_size=4 and its BucketedDistributedSampler has batch_size=3"
    with pytest.raises(ValueError, match=message):
        next(iter(kind(SAMPLES, 4, sampler=EARLY)))
    with pytest.raises(ValueError, match=message):
        fit("stoke_single", partial(kind, SAMPLES, 4, sampler=EARLY))
    with pytest.raises(TypeError, match="as the loader's sampler="):
        fit("stoke_single", partial(kind, SAMPLES, batch_sampler=EARLY))


def loader(size=6, buckets=3, kind=DataLoader, **arguments):
    rows = size // world_size()
    return kind(SAMPLES, rows, sampler=BucketedDistributedSampler(SAMPLES, buckets, rows, BY_LENGTH), **arguments)


@pytest.mark.parametrize(
    ("strategy", "injects"), [("stoke_ddp", False), ("stoke_horovod", True), ("stoke_fsdp", True), ("ddp", True)]
)
def test_a_sampler_from_before_the_process_group_finds_its_rank(run, strategy, injects):
    early = partial(DataLoader, SAMPLES, 3, sampler=EARLY)
    results = run(fit, strategy, early, validate=True, use_distributed_sampler=injects)
    for epoch in (0, 1):
        assert [result["epochs"][epoch] for result in results] == shares(LENGTHS, 2, 3, 3, epoch)
    times = Counter(flat(result["validated"] for result in results))
    assert (len(times), times.total()) == (41, 2 * (42 if strategy == "ddp" else 41))


def test_evaluation_repeats_a_sample_on_request(run):
    results = run(fit, "stoke_ddp", loader, validate=True, max_epochs=1, settings={"pad_evaluation": True})
    assert [len(result["validated"]) for result in results] == [21, 21]


def alone_and_predicted(strategy):
    alone = fit("stoke_single", partial(DataLoader, SAMPLES, 3, sampler=EARLY, drop_last=True), devices=1)
    dropping = BucketedDistributedSampler(SAMPLES, 3, 3, BY_LENGTH, drop_last=True)
    return alone["epochs"][1], make_trainer(strategy).predict(Notes(), DataLoader(SAMPLES, 3, sampler=dropping))


def test_the_trainers_ranks_count_and_not_the_groups_and_prediction_has_each_sample_once(run):
    alone, predicted = zip(*run(alone_and_predicted, "stoke_ddp"), strict=True)
    assert alone[0] == alone[1] == shares(LENGTHS, 1, 3, 3, epoch=1, drop_last=True)[0]
    assert sorted(flat(flat(predicted))) == SAMPLES


def test_a_resume_within_an_epoch_is_exact_and_at_another_layout_misses_nothing(ranks, tmp_path):
    path, two = tmp_path / "step9.ckpt", ranks(2)
    whole = two(fit, "stoke_ddp", loader)
    two(fit, "stoke_ddp", loader, max_steps=9, save=path)
    rest = global_batches(whole, 1)[2:]
    with_workers = partial(loader, num_workers=1, multiprocessing_context="fork")
    for resumed, its in zip(two(fit, "stoke_ddp", loader, source=path), whole, strict=True):
        assert (resumed["epochs"], resumed["weights"]) == ({1: its["epochs"][1][2:]}, its["weights"])
    for make_loader in (loader, with_workers):
        assert list(map(set, fit("stoke_single", make_loader, source=path)["epochs"][1])) == list(map(set, rest))
    smaller = fit("stoke_single", partial(loader, 4), source=path)["epochs"][1]
    assert sorted(flat(smaller)) == sorted(set(flat(rest)))
    with pytest.raises(UserWarning, match="repeat or miss"):
        fit("stoke_single", partial(loader, buckets=2), source=path)


def test_torchdatas_loader_resumes_too(tmp_path):
    stateful = partial(loader, kind=StatefulDataLoader)
    fit("stoke_single", stateful, max_steps=9, save=tmp_path / "step9.ckpt")
    resumed = fit("stoke_single", stateful, source=tmp_path / "step9.ckpt")
    assert resumed["epochs"] == {1: shares(LENGTHS, 1, 6, 3, epoch=1)[0][2:]}


def test_a_stream_is_batched_by_boundaries_as_it_comes():
    lengths = [1, 4, 9, 3, 8, 7, 5, 2]
    batch = partial(bucketed_batch, lengths, 2, ["4", 8], int, list)
    assert list(batch(drop_last="true")) == [[1, 3], [9, 8], [4, 7]]
    assert sorted(list(batch())[3]) == [2, 5]
    assert [rows.tolist() for rows in bucketed_batch(lengths, 3)] == [[1, 4, 9], [3, 8, 7], [5, 2]]
    assert len(list(bucketed_batch(lengths, 3, drop_last=True))) == 2
    assert next(bucketed_batch(range(10**15), 2, [1], int, list)) == [1, 2]


def test_leftovers_are_shuffled_by_the_seed_or_by_pythons_generator():
    def leftovers(seed, global_seed):
        random.seed(global_seed)
        return list(bucketed_batch(range(18), 4, [3, 6, 9, 12, 15], int, list, seed=seed))

    assert leftovers(1, 0) == leftovers(1, 5) != leftovers(2, 0)
    assert leftovers(None, 0) == leftovers(None, 0) != leftovers(None, 5)
    assert sorted(flat(leftovers(1, 0))) == list(range(18))
    assert list(map(len, leftovers(1, 0))) == [4, 4, 4, 4, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"buckets": [4, 16, 8]}, "must be sorted.*8 follows 16"),
        ({"buckets": [4, 4]}, "no boundary twice"),
        ({"buckets": [0, 4]}, r"buckets\[0\]=0"),
        ({"buckets": [2, 4.5]}, r"buckets\[1\]=4.5"),
        ({"buckets": 4}, "list of lengths"),
        ({"element_length_fn": None}, "needs element_length_fn"),
        ({"collate_fn": "list"}, "pass a function"),
        ({"batch_size": 0}, "batch_size=0"),
    ],
)
def test_bad_batching_settings_are_refused_before_the_first_batch(settings, message):
    with pytest.raises(ValueError, match=message):
        bucketed_batch([], **{"batch_size": 2, "buckets": [4], "element_length_fn": len} | settings)
