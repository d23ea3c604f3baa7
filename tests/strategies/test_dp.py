"""`stoke_dp` splits each batch, and a module cannot tell from its results."""

from collections import UserDict, namedtuple
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stoke_lightning.engines.dp.batches import join, part_sizes, split
from tests.support.models import tokens as weights
from tests.support.models.uneven import ROWS, Reports, Tokens, Uneven, uneven_batches
from tests.support.oracle import Net, Recipe, distance, global_batches, loss_of, snapshot, train
from tests.support.runs.one_process import SHORT, on_two
from tests.support.training import Model, assert_matches, make_trainer

CPU = torch.device("cpu")


def fit(model, precision=None, recipe=SHORT, settings=None, **arguments):
    on_two("stoke_dp", precision, recipe, settings, **{"limit_val_batches": 0, **arguments}).fit(model)
    return [snapshot(model.net)]


@pytest.mark.parametrize(
    ("precision", "dtype"), [(None, torch.float32), ("stoke_bf16", torch.bfloat16), ("stoke_apex_o2", torch.float16)]
)
def test_each_part_runs_on_weights_of_its_own(precision, dtype):
    model, seen = Model(SHORT), []

    def see(layer, args, output):
        tied = layer.weight is model.net.embedding.weight
        seen.append((len(output), output.dtype, tied, layer.weight is original, layer.weight.data_ptr() == memory()))

    original, memory = model.net.head.weight, lambda: original.data_ptr()
    model.net.head.register_forward_hook(see)
    fit(model, precision, max_steps=1)
    assert seen == [(6, dtype, True, True, True), (6, dtype, True, False, False)]


@pytest.mark.parametrize(("devices", "expected"), [(2, [4, 3, 1, 6, 6, 1, 1, 3, 2]), (3, [3, 2, 2, 1, 4, 4, 4, 1, 1])])
def test_batches_that_do_not_divide_or_are_smaller_than_the_number_of_devices(devices, expected):
    net, recipe = Net(), replace(SHORT, accumulate=2)
    reference, optimizer = replace(train(recipe), end=None), recipe.make_optimizer(net)
    for index, batch in enumerate(uneven_batches(), start=1):
        (loss_of(net, batch) / 2).backward()
        if index % 2 == 0 or index == len(ROWS):
            optimizer.step()
            optimizer.zero_grad()
    model, rows = Uneven(recipe), []
    model.net.register_forward_hook(lambda _, args, output: rows.append(len(output)))
    assert_matches(replace(reference, end=snapshot(net)), fit(model, recipe=recipe, devices=devices))
    assert rows[: len(expected)] == expected


@pytest.mark.parametrize(("precision", "as_number"), [(None, False), (None, True), ("stoke_apex_o2", False)])
def test_loss_weights(precision, as_number):
    model = Tokens(weights.RECIPE)
    if as_number:
        model.as_weight = int
    assert_matches(weights.plain(weights.RECIPE), fit(model, precision, weights.RECIPE), precision)


def test_logs_metrics_and_outputs_are_those_of_one_device():
    results = []
    for trainer in (make_trainer("stoke_single", None, SHORT, num_sanity_val_steps=0), on_two("stoke_dp", devices=3)):
        trainer.fit(model := Reports())
        results.append((model.rows, trainer.callback_metrics, trainer.predict(model)))
    assert (results[1][1]["train_rows_epoch"], len(results[1][1])) == (sum(ROWS), 30)
    torch.testing.assert_close(*results)


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    values: torch.Tensor
    names: list


def test_nested_batches_are_split_and_joined():
    rows, names = torch.arange(3.0), ["a", "b", "c"]
    batch = UserDict(
        sample=Sample(rows, names),
        pair=Pair(rows.long(), np.arange(3)),
        columns=[rows, rows + 1, rows + 2],  # as many as there are rows
        references=[["x"], ["y", "z"], []],
        task="copy",
        factor=torch.tensor(0.1),
    )
    sizes = part_sizes(batch, 2)
    parts = split(batch, sizes, [CPU, CPU])
    assert (sizes, parts[1]["sample"].names, parts[1]["references"], parts[1]["task"]) == ([2, 1], ["c"], [[]], "copy")
    assert [column.tolist() for column in (*parts[1]["columns"], *parts[1]["pair"])] == [[2], [3], [4], [2], [2]]
    assert repr(joined := join(parts, sizes, sizes, CPU, "step")) == repr(batch) and type(joined) is UserDict


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4), "edges": torch.ones(2, 9)}, r"batch\['x'\] has 4, batch\['edges'\] has 2.*'stoke_ddp'"),
        (["text", "more text"], "this one has none"),
        ([torch.ones(4), nn.Identity()], r"cannot split batch\[1\], which is a Identity"),
    ],
)
def test_batches_that_cannot_be_split(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        part_sizes(batch, 2)


@pytest.mark.parametrize("values", [(3, 4), (torch.ones(1, 2), torch.ones(1, 3)), (torch.ones(1), None)])
def test_results_that_cannot_be_joined(values):
    with pytest.raises(ValueError, match=r"cannot join step\['n'\]"):
        join([{"n": value} for value in values], [1, 1], [1, 1], CPU, "step")


class Indirect(Model):
    """It reaches its layers through a closure, a hook and activation checkpointing, and counts its steps."""

    def __init__(self, reentrant):
        super().__init__(SHORT)
        self.reentrant, self.steps, self.used = reentrant, 0, []
        self.call = lambda *inputs: self.net(*inputs)
        self.net.head.register_forward_hook(lambda head, *_: self.used.append(head.weight is self.original[0]))
        self.original = [self.net.head.weight]

    def training_step(self, batch, index):
        self.steps += 1
        assert self.steps == index + 1
        logits = checkpoint(self.call, batch[0], batch[1].requires_grad_(), use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(logits, batch[2])


@pytest.mark.parametrize(("precision", "reentrant"), [(None, True), ("stoke_apex_o2", False), ("stoke_bf16", False)])
def test_closures_and_activation_checkpointing_find_the_replica(precision, reentrant):
    model = Indirect(reentrant)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        assert_matches(train(SHORT), fit(model, precision), precision)
    assert model.used == [True, False, True, False] * SHORT.batches  # forward, then again in backward


def test_hooks_on_parameters_see_every_part():
    net, model = Net(), Model(SHORT)
    for its in (net, model.net):
        its.features.weight.register_hook(lambda grad: grad * 5)
    assert_matches(train(SHORT, net=net), fit(model))


def test_a_loss_that_is_kept_does_not_keep_the_copied_weights():
    model, used = Model(SHORT), []
    model.net.head.register_forward_hook(lambda head, *_: used.append(head.weight))  # as the loss's graph holds it
    fit(model, max_steps=1)
    assert [weight.numel() for weight in used] == [11 * 13, 0]


def test_batchnorm_takes_each_parts_statistics_and_keeps_the_firsts():
    recipe, net = Recipe(batches=1, epochs=1, batchnorm=True), Net(batchnorm=True)
    optimizer, (batch,) = recipe.make_optimizer(net), global_batches(1)
    (loss_of(net, [column[6:] for column in batch]) / 2).backward()
    net.norm.reset_running_stats()
    (loss_of(net, [column[:6] for column in batch]) / 2).backward()
    optimizer.step()
    assert distance(*fit(model := Model(recipe), recipe=recipe), snapshot(net)) < 1e-6
    assert model.net.norm.num_batches_tracked == 1


def test_a_sum_in_an_attribute_gets_a_warning():
    class Sums(Model):
        total = 0

        def training_step(self, batch):
            self.total += batch[2].sum()
            return super().training_step(batch)

    with pytest.warns(UserWarning, match=r"sets the attributes \['total'\].*first part"):
        fit(Sums(SHORT))


class SkipsAHalf(Model):
    def training_step(self, batch, index):
        skips = index == 1 and batch[1].equal(global_batches(SHORT.batches)[1][1][6:])
        return None if skips else super().training_step(batch)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_part_that_returns_none():
    assert_matches(train(SHORT, skip=[1]), fit(SkipsAHalf(SHORT), settings={"allow_skipped_batches": True}))
    with pytest.raises(RuntimeError, match="allow_skipped_batches=True"):
        fit(SkipsAHalf(SHORT))


def test_refusals():
    class Iterates(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    manual, scripted = Model(SHORT), Model(SHORT)
    manual.automatic_optimization = False
    scripted.net.features = torch.jit.script(scripted.net.features)
    for model, message in [(manual, "manual optimization"), (Iterates(), "dataloader_iter"), (scripted, "TorchScript")]:
        with pytest.raises(ValueError, match=f"{message}.*'stoke_ddp'"):
            fit(model)
    with pytest.raises(ValueError, match=r"sync_batchnorm=True.*'stoke_ddp'"):
        on_two("stoke_dp", sync_batchnorm=True)
