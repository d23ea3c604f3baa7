"""The global batches, at any world size."""

import pickle

import lightning as L
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from stoke_lightning.data.samplers import share_of
from tests.support.ranks import rank, world_size
from tests.support.training import DISTRIBUTED, make_trainer

DATA = list(range(24))


class Shuffles(Sampler):
    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return iter(torch.randperm(len(DATA)).tolist())


LOADERS = {
    "in order": lambda rows: DataLoader(DATA, rows),
    "shuffled": lambda rows: DataLoader(DATA, rows, shuffle=True),
    "generator": lambda rows: DataLoader(DATA, rows, shuffle=True, generator=torch.Generator().manual_seed(9)),
    "drop last": lambda rows: DataLoader(DATA[:23], rows, shuffle=True, drop_last=True),
    "weighted": lambda rows: DataLoader(DATA, rows, sampler=WeightedRandomSampler(range(1, 25), 18)),
    "subset": lambda rows: DataLoader(DATA, rows, sampler=SubsetRandomSampler(DATA[::2])),
    "list": lambda rows: DataLoader(DATA, rows, sampler=DATA[::-1]),
    "own sampler": lambda rows: DataLoader(DATA, rows, sampler=Shuffles()),
    "batch sampler": lambda rows: DataLoader(DATA, batch_sampler=BatchSampler(RandomSampler(DATA), rows, False)),
    "torchdata": lambda rows: StatefulDataLoader(DATA, rows, shuffle=True),
    "two": lambda rows: [DataLoader(DATA, rows, shuffle=True), DataLoader(DATA, rows, shuffle=True)],
    "cycled": lambda rows: [DataLoader(DATA, rows), DataLoader(DATA[:6], rows, shuffle=True)],
    "distributed already": lambda rows: DataLoader(DATA, rows, sampler=DistributedSampler(DATA, world_size(), rank())),
}


class Records(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 3), []

    def training_step(self, batch):
        self.seen.append(torch.stack(batch, 1) if isinstance(batch, list) else batch)
        return self.layer(torch.rand(1 + rank(), 1)).mean()  # ranks' random states drift apart

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def seen(strategy, names, seed, everything):
    results = {}
    for name in names:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PL_GLOBAL_SEED", str(seed)) if everything else patch.delenv("PL_GLOBAL_SEED", raising=False)
            torch.manual_seed(seed + rank() + everything)
            module = Records()
            make_trainer(strategy, use_distributed_sampler=True).fit(module, LOADERS[name](6 // world_size()))
        results[name] = module.seen
    return results


def global_batches(group, strategy, names, seed=5, everything=True):
    results = group(seen, strategy, names, seed, everything)
    joined = {name: zip(*(result[name] for result in results), strict=True) for name in names}
    return {name: [torch.stack(parts, 1).flatten(0, 1).tolist() for parts in its] for name, its in joined.items()}


@pytest.mark.parametrize("everything", [True, False], ids=["seed_everything", "manual_seed"])
def test_every_kind_of_sampler_gives_the_same_batches_on_one_two_and_three_ranks(ranks, everything):
    one = global_batches(ranks(1), "stoke_single", list(LOADERS), everything=everything)
    for size in (2, 3):
        assert global_batches(ranks(size), "stoke_ddp", list(LOADERS), everything=everything) == one
    for name, batches in one.items():
        first, second = batches[: len(batches) // 2], batches[len(batches) // 2 :]
        assert (first == second) == (name in ("in order", "list")), name
        if name in ("shuffled", "generator", "own sampler", "batch sampler", "torchdata"):
            assert sorted(index for batch in first for index in batch) == DATA
    assert one["in order"][:4] == [DATA[start : start + 6] for start in range(0, 24, 6)]
    assert any(left != right for left, right in one["two"][0])
    assert len({tuple(short for _, short in batch) for batch in one["cycled"]}) > 4


def test_the_order_follows_the_seed_unless_the_loader_has_a_generator(ranks):
    first, second = (global_batches(ranks(2), "stoke_ddp", ["shuffled", "generator"], seed) for seed in (5, 6))
    assert first["shuffled"] != second["shuffled"]
    assert first["generator"] == second["generator"]


@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_the_order_is_the_same_under_every_strategy(ranks, strategy):
    names = ["in order", "shuffled"]
    assert global_batches(ranks(2), strategy, names) == global_batches(ranks(1), "stoke_single", names)


class Changes(Records):
    def on_train_epoch_end(self):
        loader = self.trainer.train_dataloader
        if isinstance(loader.dataset, list):
            loader.dataset.append(9)
        else:
            loader.sampler.weights = torch.tensor([0.0, 1.0])


def test_a_dataset_or_a_sampler_may_change_between_epochs():
    arguments = {"strategy": "stoke_single", "use_distributed_sampler": True}
    make_trainer(**arguments).fit(module := Changes(), DataLoader([0, 1], 4, shuffle=True))
    assert [sorted(batch.tolist()) for batch in module.seen] == [[0, 1], [0, 1, 9]]
    make_trainer(**arguments).fit(
        module := Changes(), DataLoader(range(2), 3, sampler=WeightedRandomSampler([1, 0], 3))
    )
    assert [batch.tolist() for batch in module.seen] == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("remainder", ["keep", "drop", "repeat"])
@pytest.mark.parametrize("count", [1, 5, 4096, 9001])
def test_shares_of_a_long_order_add_up_to_it(count, remainder):
    sampler = RandomSampler(DATA, replacement=True, num_samples=count)
    order, before = list(share_of(sampler, 0, 1, 7, "keep")), torch.get_rng_state()
    shares = [share_of(sampler, number, 3, 7, remainder) for number in range(3)]
    whole = {"keep": order, "drop": order[: count - count % 3], "repeat": (order * 3)[: count + -count % 3]}[remainder]
    assert [(len(share), list(share)) for share in shares] == [(len(whole[i::3]), whole[i::3]) for i in range(3)]
    assert torch.equal(before, torch.get_rng_state())
    assert count < 9001 or order[:4096] != order[4096:8192]


def test_an_endless_sampler_is_not_listed():
    assert next(iter(share_of(RandomSampler(DATA, replacement=True, num_samples=10**15), 0, 2, 7, "repeat"))) in DATA


class Data(L.LightningDataModule):
    def collate(self, rows):
        """As a spawned worker gets it."""
        assert isinstance(pickle.loads(pickle.dumps(self.collate)).__self__, Data)
        return torch.tensor(rows)

    def train_dataloader(self):
        return DataLoader(DATA, 12, collate_fn=self.collate)


def test_a_data_modules_method_can_be_sent_to_a_worker():
    make_trainer("stoke_single").fit(module := Records(), datamodule=Data())
    assert len(module.seen) == 4
