"""Each sample counts once."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import MulticlassAUROC

from tests.support.models.counts import Counts
from tests.support.ranks import rank, world_size
from tests.support.training import SHARDED_WEIGHTS, STRATEGIES, make_trainer


def evaluate(strategy, sizes, settings=None):
    module = Counts(sizes)
    trainer = make_trainer(strategy, settings=settings, use_distributed_sampler=True)
    trainer.fit(module)
    during_fit = {name: float(value) for name, value in trainer.callback_metrics.items()}
    tested = trainer.test(module, verbose=False)
    return during_fit, tested, module.all_values, trainer.predict(module)


def check(results, sizes):
    values = [[10.0 * number + index for index in range(size)] for number, size in enumerate(sizes)]
    for during_fit, tested, all_values, _ in results:
        assert all_values == [value for its in values for value in its]
        for number, (its, row) in enumerate(zip(values, tested, strict=True)):
            mean, suffix = sum(its) / len(its), f"/dataloader_idx_{number}" * (len(sizes) > 1)
            expected = {"metric": mean, "mean_epoch": mean, "plain": mean, "count": len(its), "least": its[0]}
            expected = {name + suffix: value for name, value in expected.items()} | {"total": sum(sizes)}
            assert row == pytest.approx(expected)
            assert {name: during_fit[name] for name in expected} == pytest.approx(expected)
    for number, its in enumerate(values):
        batches = [batch for *_, given in results for batch in (given[number] if len(sizes) > 1 else given)]
        assert sorted(value for batch in batches for value in batch) == its


@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric .* was called before")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_sample_counts_once_also_where_a_rank_gets_none(run, strategy):
    check(run(evaluate, strategy, (1, 5, 1)), (1, 5, 1))


@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric .* was called before")
@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_a_rank_without_batches_keeps_serving_the_others_all_gathers(run, strategy):
    check(run(evaluate, strategy, (5, 1), {"gather_weights": False}), (5, 1))


@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric .* was called before")
@pytest.mark.parametrize(("strategy", "size"), [("stoke_ddp", 5), ("stoke_ddp", 1), ("stoke_fsdp", 2)])
def test_one_loader_on_three_ranks(ranks, strategy, size):
    check(ranks(3)(evaluate, strategy, (size,)), (size,))


class Ranked(Counts):
    """That metric keeps lists of tensors, of two types and shapes."""

    def __init__(self):
        super().__init__([1])
        self.auroc = MulticlassAUROC(2)

    def validation_step(self, batch):
        self.auroc.update(torch.tensor([[0.9, 0.1], [0.4, 0.6], [0.3, 0.7]]), torch.tensor([0, 1, 0]))
        self.log("auroc", self.auroc)

    def on_validation_epoch_end(self):
        pass


def validate(strategy, model, *args, **arguments):
    return make_trainer(strategy, use_distributed_sampler=True, **arguments).validate(model(*args), verbose=False)[0]


@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric .* was called before")
def test_a_metric_of_lists_on_a_rank_without_samples(run):
    assert run(validate, "stoke_ddp", Ranked) == [{"auroc": 0.5}] * 2


def test_a_share_of_the_batches_is_that_of_the_longest_rank(run):
    assert [row["count"] for row in run(validate, "stoke_ddp", Counts, [19], 1, limit_val_batches=0.1)] == [2, 2]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(5.0) if rank() == 1 else ())


def validate_a_stream(strategy):
    return make_trainer(strategy).validate(Counts([5]), DataLoader(Stream(), 2), verbose=False)[0]


@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric .* was called before")
def test_a_stream_that_is_empty_on_rank_zero(run):
    for row in run(validate_a_stream, "stoke_fsdp"):
        assert (row["metric"], row["plain"], row["count"]) == (2, 2, 5)


class Gathers(L.LightningModule):
    """Lightning's own docs teach both ways."""

    def __init__(self, samples, rows):
        super().__init__()
        self.layer, self.loader = torch.nn.Linear(1, 1), DataLoader(torch.arange(samples) * 1.0, rows)
        self.outputs, self.in_steps = [torch.empty(0)], []

    def val_dataloader(self):
        return self.loader

    def validation_step(self, batch):
        self.outputs.append(batch)
        self.layer(batch[:, None])
        self.in_steps += self.all_gather({"rows": batch[:, None].expand(-1, 2)})["rows"].view(-1, 2)[:, 0].tolist()
        self.layer(batch[:, None])

    def on_validation_epoch_end(self):
        self.at_end = self.all_gather(torch.cat(self.outputs))


def gather(strategy, samples, rows, settings=None):
    module = Gathers(samples, rows)
    make_trainer(strategy, settings=settings, use_distributed_sampler=True).validate(module, verbose=False)
    return sorted(module.in_steps), sorted(module.at_end.flatten().tolist()), module.at_end.shape


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
@pytest.mark.parametrize(("size", "samples", "rows"), [(2, 7, 1), (2, 7, 4), (2, 1, 2), (3, 7, 2), (2, 19, 1)])
def test_all_gather_counts_each_sample_once_on_uneven_ranks(ranks, strategy, size, samples, rows):
    results = ranks(size)(gather, strategy, samples, rows)
    assert results[0][0] == list(range(samples))
    assert all(result[1:] == (list(range(samples)), (1, samples)) for result in results)


def test_all_gather_of_equal_shapes_has_a_row_for_each_rank(run):
    assert run(gather, "stoke_ddp", 8, 2)[1] == (list(range(8)), list(range(8)), (2, 4))
    assert run(gather, "stoke_ddp", 5, 2, {"pad_evaluation": True})[1] == (*[[0, 0, 1, 2, 3, 4]] * 2, (2, 3))


def gather_wrongly(strategy, how, message):
    module = Gathers(8, 2)
    steps = {
        "alone": lambda batch: rank() or module.all_gather(batch),
        "other columns": lambda batch: module.all_gather(batch[:, None].expand(-1, 2 + rank())),
    }
    module.validation_step = steps[how]
    with pytest.raises(RuntimeError, match=message):
        make_trainer(strategy, use_distributed_sampler=True).validate(module)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("alone", "Collective mismatch.*`all_gather` in batch 1.*2 batches without"),
        ("other columns", "more than their rows"),
    ],
)
def test_an_all_gather_that_cannot_be_joined_is_an_error_on_every_rank(run, how, message):
    run(gather_wrongly, "stoke_ddp", how, message)


def written_indices(strategy):
    class Writer(L.pytorch.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.written = predictions, batch_indices[0]

    make_trainer(strategy, use_distributed_sampler=True, callbacks=[writer := Writer("epoch")]).predict(Counts([5]))
    assert [index for batch in writer.written[1] for index in batch] == list(range(rank(), 5, world_size()))
    return writer.written


def test_a_prediction_writer_gets_the_indices(run):
    for predictions, indices in run(written_indices, "stoke_ddp"):
        assert predictions == indices
