"""`stoke_pipe` runs a Sequential in stages, and reaches the weights of a plain call."""

import copy
import sys
import threading
from itertools import combinations, pairwise

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from stoke_lightning import StokePipeStrategy
from stoke_lightning.engines.pipe.layout import even_balance
from tests.support.oracle import between, distance, snapshot, train
from tests.support.runs.one_process import SHORT, on_two
from tests.support.training import Model, assert_matches

BATCHES = [torch.randn(rows, 5, generator=torch.Generator().manual_seed(rows)) for rows in (7, 1, 6)]


class Layers(L.LightningModule):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def training_step(self, batch):
        return (self.layers(batch) - batch.flip(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def fit(model, batches=BATCHES, devices=2, sync_batchnorm=False, **settings):
    on_two("stoke_pipe", None, SHORT, settings, devices=devices, sync_batchnorm=sync_batchnorm).fit(
        model, DataLoader(batches, None)
    )
    return snapshot(model)


def assert_as_a_plain_loop(model, batches=BATCHES, step=None, **settings):
    start, twin = snapshot(model), copy.deepcopy(model)
    optimizer = twin.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        (step or type(twin).training_step)(twin, batch).backward()
        optimizer.step()
    assert_matches(between(start, snapshot(twin)), [fit(model, batches, **settings)])


def linears(count):
    torch.manual_seed(0)
    return [nn.Linear(5, 5) for _ in range(count)]


@pytest.mark.parametrize(
    ("precision", "dtype"), [(None, torch.float32), ("stoke_bf16", torch.bfloat16), ("stoke_apex_o2", torch.float16)]
)
def test_chunks_flow_through_the_stages_threads_in_the_callers_modes(precision, dtype):
    model, seen = Model(SHORT), []

    def see(layer, args, output):
        assert threading.current_thread() is not threading.main_thread()
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        seen.append((list(model.net.hidden).index(layer), len(output), output.dtype, *modes))

    for layer in model.net.hidden:
        layer.register_forward_hook(see)
    settings = {"balance": "1, 2", "chunks": "3", "checkpoint": "never"}
    (trainer := on_two("stoke_pipe", precision, settings=settings, max_steps=1)).fit(model)
    trainer.test(model, verbose=False)
    # The first stage takes its next chunk while the second has the last one.
    order = [0, 0, 1, 2, 0, 1, 2, 1, 2]
    assert seen == [(layer, 4, dtype, training, not training) for training in (True, False) for layer in order]


@pytest.mark.parametrize(("checkpoint", "again"), [("always", 3), ("except_last", 2), ("never", 0)])
def test_checkpointing_runs_chunks_again_under_autocast(checkpoint, again):
    model, types = Model(SHORT), []
    model.net.hidden[0].register_forward_hook(lambda layer, args, output: types.append(output.dtype))
    settings = {"chunks": 3, "checkpoint": checkpoint, "balance": [2, 1]}
    on_two("stoke_pipe", "stoke_bf16", settings=settings, limit_val_batches=0).fit(model)
    assert types == [torch.bfloat16] * (3 + again) * SHORT.batches
    assert_matches(train(SHORT), [snapshot(model.net)], "stoke_bf16")


def test_dropout_draws_the_same_numbers_again():
    def fitted(checkpoint):
        first, second = linears(2)
        return fit(Layers(first, nn.Dropout(), second, nn.Dropout()), chunks=2, checkpoint=checkpoint)

    assert distance(fitted("always"), fitted("never")) < 1e-6


@pytest.mark.parametrize("checkpoint", ["except_last", "never"])
def test_ties_across_stages_and_layers_that_work_in_place_or_come_twice(checkpoint):
    (first, middle, last, outside), relu = linears(4), nn.LeakyReLU(0.3, inplace=True)
    last.weight, last.bias = first.weight, outside.bias
    model = Layers(first, relu, middle, relu, last)
    model.outside = outside
    assert_as_a_plain_loop(model, devices=3, balance=[1, 2, 2], chunks=3, checkpoint=checkpoint)
    assert last.weight is first.weight and last.bias is outside.bias


class Masks(nn.Linear):
    """The masks come first, and need no gradient."""

    def forward(self, data):
        signs, mask, values = data if isinstance(data, tuple) else (data > 0, (data > -1).float(), data)
        return signs, mask, super().forward(values) * mask + signs


def test_tuples_between_stages():
    class Last(Layers):
        def training_step(self, batch):
            return self.layers(batch)[-1].square().mean()

    assert_as_a_plain_loop(Last(Masks(5, 5), Masks(5, 5)), chunks=2, checkpoint="always")


def test_manual_optimization_with_a_gradient_penalty():
    def penalty(model, batch):
        (slope,) = torch.autograd.grad(model.layers(batch.requires_grad_()).sum(), batch, create_graph=True)
        return slope.square().mean() + Layers.training_step(model, batch)

    class Manual(Layers):
        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.manual_backward(penalty(self, batch))
            self.optimizers().step()

    model = Manual(linears(1)[0], nn.Tanh(), nn.Linear(5, 5))
    model.automatic_optimization = False
    assert_as_a_plain_loop(model, [batch.clone() for batch in BATCHES], penalty, chunks=2, checkpoint="always")


def test_batchnorm():
    def by_chunks(model, batch):
        return (torch.cat([model.layers(chunk) for chunk in batch.chunk(2)]) - batch.flip(1)).square().mean()

    def model():
        first, second = linears(2)
        return Layers(first, nn.BatchNorm1d(5), nn.utils.parametrizations.spectral_norm(second))

    assert_as_a_plain_loop(model(), BATCHES[::2], chunks=1, checkpoint="always", sync_batchnorm=True)
    with pytest.warns(UserWarning, match="statistics of each chunk.*chunks=1"):
        assert_as_a_plain_loop(model(), BATCHES[::2], by_chunks, chunks=2, checkpoint="always")
    with pytest.raises(ValueError, match=r"sync_batchnorm=True.*Pass chunks=1"):
        fit(model(), chunks=2, sync_batchnorm=True)


def test_the_automatic_balance_evens_out_the_parameters():
    trainer = on_two("stoke_pipe")
    trainer.fit(Layers(nn.Linear(5, 40), nn.Linear(40, 5), *linears(4)), DataLoader(BATCHES, None))
    assert trainer.strategy.layout.balance == [1, 5]
    costs = [9, 1, 1, 4, 7, 1, 2, 8]
    cuts = [(0, *edges, len(costs)) for edges in combinations(range(1, len(costs)), 2)]
    best = min(cuts, key=lambda edges: sum(sum(costs[start:stop]) ** 2 for start, stop in pairwise(edges)))
    assert even_balance(costs, 3) == [stop - start for start, stop in pairwise(best)]


def test_choosing_the_sequential():
    model = Layers(*linears(2), nn.Sequential(*linears(2)))
    model.other = nn.Sequential(*linears(2))
    with pytest.raises(ValueError, match=r"sequential=\.\.\..*: 'layers' \(3 layers\), 'other' \(2 layers\)\.$"):
        fit(model)
    with pytest.raises(ValueError, match=r"Did you mean 'layers'.*candidates are: 'layers'"):
        fit(model, sequential="layer")
    assert_as_a_plain_loop(model, sequential="layers.2")
    with pytest.warns(UserWarning, match="did not call 'other'"):
        fit(model, sequential="other")


def test_a_copy_made_during_the_run_uses_its_own_weights():
    def look(trainer, module):
        twin = copy.deepcopy(module.net.hidden)
        nn.init.zeros_(twin[2].weight)
        outputs.append(twin(torch.ones(1, 13))[0] - twin[2].bias)

    outputs = []
    on_two("stoke_pipe", callbacks=[LambdaCallback(on_train_start=look)], max_steps=1).fit(Model(SHORT))
    assert not outputs[0].any()


class Gives(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


@pytest.mark.parametrize(
    ("layers", "settings", "message"),
    [
        ([nn.Tanh(), nn.Tanh()], {}, "needs an `nn.Sequential` that has parameters"),
        (linears(1), {}, "1 layers, too few for 2 devices"),
        (linears(3), {"balance": [1, 1]}, "adds up to 2, and 'layers' has 3"),
        (linears(3), {"balance": [1, 1, 1]}, "for 3 devices.*devices=2"),
        (linears(1) * 2, {}, "'layers.0' would run in two stages"),
        ([Gives(lambda x: [x]), *linears(1)], {}, "the output of layer 0 of 'layers' is: list"),
        ([Gives(torch.fft.fft), *linears(1)], {}, "complex tensors"),
        ([*linears(1), Gives(torch.mean)], {}, "returns a scalar"),
        *(([], {"balance": value}, "balance=.* is not valid") for value in (2, [], [0, 2], "1;1")),
        ([], {"chunks": 0}, "from 1 up"),
        ([], {"checkpoint": True}, "'always', 'except_last', 'never'"),
    ],
)
def test_refusals(layers, settings, message):
    model = Layers(*layers)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, **settings)
    assert "forward" not in vars(model.layers)


def test_skippable_layers_are_refused():
    from fairscale.nn.pipe.skip import skippable

    model = Layers(skippable(stash=["skip"])(nn.Linear)(5, 5), *linears(1))
    with pytest.raises(ValueError, match=r"`skippable`.*in a tuple"):
        fit(model)


def test_without_fairscale(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)  # how Python marks a module as absent
    with pytest.raises(ModuleNotFoundError, match=r"'stoke_pipe' needs fairscale.*pip install"):
        StokePipeStrategy()
