"""What the user's code sees and does on a mesh is what it would in one process."""

import copy
import gc
import random

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

import stoke_lightning as stoke
from stoke_lightning.callbacks import RateProfiler, Sparsity, WeightCompression, WeightEMA
from tests.support.models.decoders import PLAN, WORDS, Block, Case, Decoder, mean_loss, samples, token_losses
from tests.support.oracle import between, snapshot
from tests.support.ranks import rank
from tests.support.runs.mesh import (
    BOTH,
    CONTEXT,
    DATA_CONTEXT,
    DATA_TENSOR,
    MESHED,
    TENSOR,
    Grid,
    LanguageModel,
    fit_on,
    trainer_on,
)
from tests.support.training import assert_identical, assert_matches, held_of

CASE = Case()


def penalised(net, batch):
    return mean_loss(net, batch) + sum(param.square().sum() for param in net.parameters()) / 100


def edit_gradients(net):
    net.blocks[0].down.weight.grad[:, 20:30] = 0
    net.blocks[1].qkv.weight.grad.mul_(net.blocks[1].qkv.weight.grad.abs().max() * 3)


@torch.no_grad()
def edit_weights(net):
    net.blocks[1].out.weight[3:5, 10:20] = 0.1
    net.blocks[0].qkv.bias.copy_(net.blocks[0].qkv.bias.flip(0))


class Edits(LanguageModel):
    def training_step(self, batch):
        return penalised(self.net, batch)

    def on_before_optimizer_step(self, optimizer):
        edit_gradients(self.net)

    def on_train_batch_end(self, *_):
        edit_weights(self.net)


@pytest.mark.parametrize("strategy", MESHED)
def test_a_penalty_and_edits_of_gradients_and_weights(ranks, strategy):
    reference = CASE.reference(penalised, edit_gradients, edit_weights)
    assert_matches(reference, ranks(4)(fit_on, strategy, BOTH, CASE, model=Edits))


def with_gradient_penalty(net, batch):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        loss = mean_loss(net, batch)
    weights = net.embedding.weight, net.blocks[0].down.weight
    return loss + sum(
        grad.square().sum() for grad in torch.autograd.grad(loss, weights[: net.count], create_graph=True)
    )


class SecondOrder(LanguageModel):
    def training_step(self, batch):
        return with_gradient_penalty(self.net, batch)


@pytest.mark.all_variants_only
@pytest.mark.parametrize(("grid", "count"), [(TENSOR, 2), (CONTEXT, 1)], ids=str)
def test_second_derivatives(ranks, grid, count, monkeypatch):
    """Under context parallelism, `autograd.grad` gives a block's weight only this rank's share of its gradient."""
    monkeypatch.setattr(Decoder, "count", count, raising=False)
    assert_matches(CASE.reference(with_gradient_penalty), ranks(2)(fit_second_order, grid, count))


def fit_second_order(grid, count):
    module = SecondOrder(CASE, grid)
    module.net.count = count
    trainer_on("stoke_fsdp", grid, CASE).fit(module)
    return snapshot(module.net)


class ByHand(LanguageModel):
    def __init__(self, case, grid):
        super().__init__(case, grid)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(mean_loss(self.net, batch) / 2)
        self.manual_backward(mean_loss(self.net, batch) / 2)
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.all_variants_only
@pytest.mark.parametrize("strategy", MESHED)
def test_manual_optimization(ranks, strategy):
    assert_matches(CASE.reference(), ranks(4)(fit_on, strategy, BOTH, CASE, model=ByHand))


def generate(net):
    return net.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False).tolist()


class Generates(LanguageModel):
    texts = ()

    def training_step(self, batch):
        if rank() == 1:
            self.texts += (generate(self.net),)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        self.texts += (generate(self.net),)


def fit_and_generate(strategy):
    module = Generates(Case("llama"), BOTH)
    trainer_on(strategy, BOTH, module.case).fit(module)
    return module.texts, snapshot(module.net)


@pytest.mark.all_variants_only
@pytest.mark.parametrize("strategy", MESHED)
def test_generate_on_one_rank_and_on_all(ranks, strategy):
    texts = [generate(Case("llama").make_net())]
    reference = Case("llama").reference(after_step=lambda net: texts.append(generate(net)))
    found, states = zip(*ranks(4)(fit_and_generate, strategy), strict=True)
    assert found == ((texts[-1],), tuple(texts), (texts[-1],), (texts[-1],))
    assert_matches(reference, states)


def held_and_left(strategy):
    module, held = LanguageModel(CASE, TENSOR), []

    def look(*_):
        weight = module.net.blocks[0].down.weight
        held.append((weight.shape, held_of(weight).numel(), held_of(weight.grad).numel()))

    trainer_on(strategy, TENSOR, CASE, callbacks=[LambdaCallback(on_after_backward=look)]).fit(module)
    for inner, fresh in zip(module.net.modules(), Decoder().modules(), strict=True):
        assert vars(inner).keys() == vars(fresh).keys() and not inner._forward_hooks
    assert all(type(param) is nn.Parameter for param in module.parameters())
    assert module.net.head.weight is module.net.embedding.weight
    assert_identical(snapshot(module), snapshot(copy.deepcopy(module)))
    if rank() == 1:
        mean_loss(module.net, next(iter(module.train_dataloader()))).backward()
    return held[-1]


@pytest.mark.all_variants_only
@pytest.mark.parametrize("strategy", MESHED)
def test_a_rank_holds_its_slice_and_the_module_ends_up_plain(ranks, strategy):
    assert ranks(2)(held_and_left, strategy) == [((32, 48), 32 * 24, 32 * 24)] * 2


def garbage_of_the_first_step():
    found = []

    def look(*_):
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        found.append(sum(isinstance(each, torch.Tensor) for each in gc.garbage))
        gc.set_debug(0)
        gc.garbage.clear()

    hooks = LambdaCallback(on_train_batch_start=lambda *_: (gc.collect(), gc.disable()), on_train_batch_end=look)
    try:
        fit_on("stoke_ddp", BOTH, Case(steps=1), callbacks=[hooks])
    finally:
        gc.enable()
    return found


@pytest.mark.all_variants_only
def test_the_trial_of_a_block_frees_its_tensors_at_once(ranks):
    assert ranks(4)(garbage_of_the_first_step) == [[0]] * 4


# Data and random numbers


class Dropping(LanguageModel):
    def __init__(self, case, grid):
        super().__init__(case, grid)
        self.net, self.seen, self.masks = Decoder(lambda: Block(dropout=0.5)), [], []
        self.net.blocks[0].dropout.register_forward_hook(lambda _, __, output: self.masks.append(output[:, :5] == 0))

    def train_dataloader(self):
        return DataLoader(Augmented(), self.rows)

    def training_step(self, batch):
        self.seen.append(torch.cat([batch["input_ids"].flatten(), self.net(**batch).detach().flatten(), torch.rand(1)]))
        return mean_loss(self.net, batch)

    def on_train_batch_end(self, *_):
        torch.rand(rank())

    on_train_batch_start = on_train_batch_end


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return samples(12)[index] | {"input_ids": torch.tensor(random.SystemRandom().choices(range(WORDS), k=11))}


def fit_with_dropout(grid):
    module = Dropping(CASE, grid)
    trainer_on("stoke_ddp", grid, CASE).fit(module)
    return torch.stack(module.seen), torch.stack(module.masks)


@pytest.mark.parametrize("grid", [TENSOR, CONTEXT], ids=str)
def test_a_group_agrees_on_its_batch_and_its_dropout(ranks, grid):
    (seen, masks), (others_seen, others_masks) = ranks(2)(fit_with_dropout, grid)
    assert torch.equal(seen, others_seen)
    assert torch.equal(masks, others_masks) == (grid is TENSOR)  # parts of a sequence have their own
    assert 0.4 < masks.float().mean() < 0.6 and len(masks.unique(dim=0)) == len(masks) == 6


def fit_beside_a_function(data):
    module = LanguageModel(CASE, TENSOR)
    module.on_before_batch_transfer = lambda batch, _: batch[0]
    module.train_dataloader = lambda: DataLoader(data, 4, collate_fn=lambda rows: (default_collate(rows), lambda: 0))
    trainer_on("stoke_ddp", TENSOR, CASE).fit(module)
    return snapshot(module.net)


@pytest.mark.all_variants_only
def test_a_batch_that_cannot_be_pickled(ranks):
    assert_matches(CASE.reference(), ranks(2)(fit_beside_a_function, CASE.data()))
    with pytest.raises(pytest.fail.Exception, match="cannot be pickled for the others"):
        ranks(2)(fit_beside_a_function, Augmented())


class DrawsAlone(Dropping):
    def training_step(self, batch):
        torch.rand(rank())
        return mean_loss(self.net, batch)


def draw_alone(grid):
    trainer = trainer_on("stoke_ddp", grid, CASE)
    with pytest.raises(RuntimeError, match=r"drew different dropout masks.*fork_rng"):
        trainer.fit(DrawsAlone(CASE, grid))
    return trainer.global_step


@pytest.mark.all_variants_only
@pytest.mark.parametrize("grid", [TENSOR, CONTEXT], ids=str)
def test_dropout_that_differs_within_a_group_stops_the_run(ranks, grid):
    assert ranks(2)(draw_alone, grid) == [1, 1]


class Stream(IterableDataset):
    def __init__(self, rank=0, num_replicas=1):
        self.part = slice(rank, None, num_replicas)

    def __iter__(self):
        return iter(CASE.data()[self.part])


def fit_from(source):
    module = LanguageModel(CASE, DATA_CONTEXT)
    module.train_dataloader = {
        "stream": lambda: DataLoader(Stream(), 2),
        "own split": lambda: DataLoader(Stream(**module.trainer.distributed_sampler_kwargs), 2),
        "own sampler": lambda: DataLoader(CASE.data(), 2, sampler=DistributedSampler(CASE.data(), shuffle=False)),
        "by global rank": lambda: DataLoader(Stream(rank(), 4), 2),
    }[source]
    trainer = trainer_on("stoke_fsdp", DATA_CONTEXT, CASE)
    if source == "by global rank":
        with pytest.raises(RuntimeError, match=r"different training batches.*distributed_sampler_kwargs"):
            trainer.fit(module)
    else:
        trainer.fit(module)
    return snapshot(module.net)


@pytest.mark.all_variants_only
@pytest.mark.parametrize("source", ["stream", "own split", "own sampler"])
def test_each_sample_goes_to_one_group(ranks, source):
    assert_matches(CASE.reference(), ranks(4)(fit_from, source))


@pytest.mark.all_variants_only
def test_data_that_is_split_within_a_group_is_refused(ranks):
    assert_identical(snapshot(CASE.make_net()), *ranks(4)(fit_from, "by global rank"))


# Logs, metrics and callbacks


class Logs(LanguageModel):
    def __init__(self, case, grid):
        super().__init__(case, grid)
        self.tokens, self.firsts, self.judged = (
            torchmetrics.SumMetric(),
            torchmetrics.CatMetric(),
            torchmetrics.SumMetric(),
        )
        self.noted = []

    def training_step(self, batch):
        count = token_losses(self.net, batch)[1].float()
        self.log("count", count, on_step=True, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("first", batch["input_ids"][:, 0].float().mean(), on_step=False, on_epoch=True, batch_size=self.rows)
        self.tokens(count)
        self.log("tokens", self.tokens, on_step=False, on_epoch=True)
        self.firsts.update(batch["input_ids"][:, 0])
        gathered = self.all_gather(batch["input_ids"][:, 1])
        self.noted.append((sorted(gathered.flatten().tolist()), sorted(self.firsts.compute().tolist())))
        return super().training_step(batch)

    def on_train_batch_end(self, *_):
        self.noted.append(self.trainer.callback_metrics["count_step"].item())

    def validation_step(self, batch):
        losses, count = token_losses(self.net, batch)
        self.log("val_loss", losses.sum() / count, batch_size=int(count), sync_dist=True)
        self.judged.update(count)
        self.log("judged", self.judged)

    def val_dataloader(self):
        return DataLoader(samples(7), 1)


def fit_with_logs(strategy, grid):
    module, rate = Logs(CASE, grid), RateProfiler(warmup_batches=0)
    trainer = trainer_on(strategy, grid, CASE, callbacks=[rate], num_sanity_val_steps=0)
    trainer.fit(module)
    logged = {key: value.item() for key, value in trainer.callback_metrics.items() if "/" not in key}
    (again,) = trainer.validate(module, verbose=False)
    assert again["val_loss"] == pytest.approx(logged["val_loss"], rel=1e-5)
    return logged, module.noted, sorted(module.firsts.compute().tolist()), rate.total_count


@pytest.mark.parametrize("strategy", MESHED)
def test_logs_and_metrics_count_each_sample_once(ranks, strategy):
    logged, *others = fit_with_logs("stoke_single", Grid())
    assert others[-1] == 12
    for found, *its_others in ranks(4)(fit_with_logs, strategy, DATA_TENSOR):
        assert found == pytest.approx(logged, rel=1e-5) and its_others == others


class Collects(LanguageModel):
    """Its collections are fed by `update`, which shares one state among their members."""

    def __init__(self, case, grid):
        super().__init__(case, grid)
        self.scores = torchmetrics.MetricCollection({name: torchmetrics.StatScores("binary") for name in "ab"})
        self.judged, self.noted = torchmetrics.SumMetric(), []

    def training_step(self, batch):
        self.scores.update(*(batch["input_ids"][:, :2] % 2).T)
        self.noted.append({name: value.tolist() for name, value in self.scores.compute().items()})
        return super().training_step(batch)

    def validation_step(self, batch):
        self.judged.update(batch["attention_mask"].sum())

    def val_dataloader(self):
        return DataLoader(samples(4), 1)

    def on_train_epoch_end(self):
        self.noted.append(self.judged.compute().item())
        self.judged.reset()


def fit_collecting(strategy, grid):
    module = Collects(CASE, grid)
    trainer_on(strategy, grid, CASE, max_epochs=2, num_sanity_val_steps=0).fit(module)
    return module.noted


@pytest.mark.all_variants_only
def test_a_collection_and_a_reset_of_what_validation_has_counted(ranks):
    assert ranks(2)(fit_collecting, "stoke_ddp", TENSOR) == [fit_collecting("stoke_single", Grid())] * 2


CALLBACKS = {
    "ema": lambda: WeightEMA(decay=0.5),
    "sparsity": lambda: Sparsity(sparsity=0.5),
    "compression": lambda: WeightCompression(),
}


def fit_with_callback(strategy, grid, name):
    module, callback = LanguageModel(CASE, grid), CALLBACKS[name]()
    trainer_on(strategy, grid, CASE, callbacks=[callback]).fit(module)
    if name != "ema":
        return snapshot(module.net)
    with stoke.full_weights(module, ema=True):
        return snapshot(module.net)


@pytest.mark.all_variants_only
@pytest.mark.pairwise("none")
@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("strategy", MESHED)
def test_callbacks_that_work_on_weights(ranks, strategy, name):
    reference = between(snapshot(CASE.make_net()), fit_with_callback("stoke_single", Grid(), name))
    assert_matches(reference, ranks(2)(fit_with_callback, strategy, TENSOR, name))


def fit_with_batchnorm(strategy, grid):
    module = LanguageModel(CASE, grid)
    module.net.head = nn.Sequential(nn.BatchNorm1d(11), module.net.head)
    start, settings = snapshot(module.net), {"tensor_plan": PLAN} if grid.tensor > 1 else {}
    trainer_on(strategy, grid, CASE, settings=settings, sync_batchnorm=grid.size > 1).fit(module)
    return start, snapshot(module.net)


@pytest.mark.all_variants_only
def test_synchronised_batchnorm_counts_each_sample_once(ranks):
    states = [end for _, end in ranks(4)(fit_with_batchnorm, "stoke_ddp", DATA_TENSOR)]
    assert_matches(between(*fit_with_batchnorm("stoke_single", Grid())), states)
