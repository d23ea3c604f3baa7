"""What each opt level and setting does to types, seen from inside a module."""

import copy
import inspect

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from stoke_lightning import StokeApexPrecision
from tests.support.oracle import Recipe, between, snapshot, train
from tests.support.training import STRATEGIES, Model, assert_matches, fit, make_trainer

F16, F32, F64 = torch.float16, torch.float32, torch.float64


class Probe(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.seen = {}

    def forward(self, inputs):
        rows, ids = inputs["nested"][0]
        self.seen.update(input=rows.dtype, ids=ids.dtype)
        hidden = self.linear(rows)
        self.seen.update(product=hidden.dtype, weight=self.linear.weight.dtype, batchnorm=self.norm.weight.dtype)
        return {"rows": [self.norm(hidden)]}

    def training_step(self, batch):
        output = self({"nested": [(batch, torch.arange(2))]})["rows"][0]
        self.seen.update(output=output.dtype, batch=batch.dtype, reported=self.dtype)
        return (output.float() - batch).square().mean()

    def on_train_end(self):
        self.seen["state"] = self.trainer.optimizers[0].state[self.linear.weight]["momentum_buffer"].dtype
        scaler = self.trainer.scaler
        self.seen["scale"] = None if scaler is None else "dynamic" if scaler.dynamic else scaler.get_scale()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def probe(strategy, precision):
    torch.manual_seed(0)
    model = Probe()
    make_trainer(strategy, precision, max_epochs=1).fit(model, DataLoader(torch.randn(64, 4), 8))
    return model.seen


COLUMNS = ("weight", "input", "product", "batchnorm", "state", "output", "scale")


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("stoke_apex_o0", (F32, F32, F32, F32, F32, F32, None)),
        ("stoke_apex", (F32, F32, F16, F32, F32, F16, "dynamic")),
        ("stoke_apex_O1", (F32, F32, F16, F32, F32, F16, "dynamic")),
        ("stoke_apex_O2", (F16, F16, F16, F32, F32, F32, "dynamic")),
        ("stoke_apex_o3", (F16, F16, F16, F16, F16, F32, 1.0)),
        ("stoke_amp", (F32, F32, F16, F32, F32, F16, "dynamic")),
        ("16-mixed", (F32, F32, F16, F32, F32, F16, "dynamic")),
        (StokeApexPrecision("O0", loss_scale="Dynamic"), (F32, F32, F32, F32, F32, F32, "dynamic")),
        (StokeApexPrecision("O1", cast_model_outputs="torch.float64"), (F32, F32, F16, F32, F32, F64, "dynamic")),
        (StokeApexPrecision("O2", keep_batchnorm_fp32="False"), (F16, F16, F16, F16, F32, F32, "dynamic")),
        (StokeApexPrecision("O2", master_weights=False, loss_scale="128.0"), (F16, F16, F16, F32, F16, F32, 128.0)),
        (StokeApexPrecision("O2", cast_model_outputs=F16), (F16, F16, F16, F32, F32, F16, "dynamic")),
        (StokeApexPrecision("o3", master_weights="True", keep_batchnorm_fp32=True), (F16, F16, F16, F32, F32, F32, 1)),
    ],
)
def test_levels_and_overrides(precision, expected):
    seen = probe("stoke_single", precision)
    assert tuple(seen[column] for column in COLUMNS) == expected
    assert (seen["ids"], seen["batch"], seen["reported"]) == (torch.int64, F32, seen["weight"])


def test_the_batch_keeps_its_type_under_lightnings_ddp(ranks):
    for seen in ranks(2)(probe, "ddp", "stoke_apex_o2"):
        assert (seen["batch"], seen["input"], seen["output"]) == (F32, F16, F32)


class Reductions(Model):
    def training_step(self, batch):
        ones = torch.ones(70_000, dtype=F16)
        results = ones.sum(), (ones * 12).exp()[0], (ones * 300).pow(2)[0], ones.softmax(0)[0]
        self.results = [(value.dtype, float(value)) for value in results]
        self.normalised = nn.functional.layer_norm(ones, ones.shape).dtype
        return super().training_step(batch)


def test_o1_runs_sensitive_operations_in_fp32_on_cpu_and_only_while_it_runs():
    model = Reductions()
    make_trainer("stoke_single", "stoke_apex", max_steps=1).fit(model)
    assert {dtype for dtype, _ in model.results} | {model.normalised} == {F32}
    assert [value for _, value in model.results] == pytest.approx([70_000, 162_754.79, 90_000, 1 / 70_000], rel=1e-4)
    with torch.autocast("cpu", F16):
        assert torch.ones(3, dtype=F16).exp().dtype == F16


class Checkpointed(Model):
    """Recomputes several modules, and the operations between them, from inside the model's `forward`."""

    def __init__(self, recipe):
        super().__init__(recipe)
        net = self.net

        def middle(hidden):
            return net.hidden[2](net.hidden[0](net.norm(hidden) + net.shift).tanh())

        net.forward = lambda tokens, features: net.head(
            checkpoint(middle, net.embedding(tokens) + net.features(features), use_reentrant=False)
        )


@pytest.mark.parametrize("precision", ["stoke_apex", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_activation_checkpointing_replays_the_same_casts(run, strategy, precision):
    assert_matches(train(Recipe()), run(fit, strategy, precision, model=Checkpointed), precision)


class CopiesItself(Model):
    def on_train_start(self):
        self.signature = list(inspect.signature(self.net.forward).parameters)
        twin = copy.deepcopy(self.net)
        nn.init.zeros_(twin.embedding.weight)
        self.twin_output = twin(torch.tensor([1]), torch.ones(1, 7))[0] - twin.head.bias


def test_a_cast_module_can_be_inspected_and_copied():
    model = CopiesItself()
    make_trainer("stoke_single", "stoke_apex_o2", max_steps=1).fit(model)
    assert model.signature == ["tokens", "features"]
    assert not model.twin_output.any(), "the copy must run on its own weights"


class Creeps(L.LightningModule):
    """A weight of 1.0 that gains 1e-4 a step, which is below fp16's resolution there."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return -self.weight.float().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def creep(strategy, precision, path, settings=None):
    whole, resumed, loader = Creeps(), Creeps(), DataLoader(range(4))
    make_trainer(strategy, precision, settings=settings, max_epochs=5).fit(whole, loader)
    # After 4 steps all progress is in the master alone.
    saver = L.pytorch.callbacks.LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint(path))
    make_trainer(strategy, precision, settings=settings, max_epochs=1, callbacks=[saver]).fit(Creeps(), loader)
    make_trainer(strategy, precision, settings=settings, max_epochs=5).fit(resumed, loader, ckpt_path=path)
    return whole.weight.item(), resumed.weight.item()


@pytest.mark.parametrize("strategy", ["auto", "ddp", *STRATEGIES])
def test_masters_keep_small_updates_across_a_resume(run, strategy, tmp_path):
    for whole, resumed in run(creep, strategy, "stoke_apex_o2", tmp_path / "creep.ckpt"):
        assert whole == resumed == pytest.approx(1.002, abs=2e-6)


@pytest.mark.parametrize("strategy", ["stoke_oss", "stoke_oss_sddp"])
def test_fp16_broadcasts_keep_small_updates(run, strategy, tmp_path):
    for whole, resumed in run(creep, strategy, None, tmp_path / "creep.ckpt", {"broadcast_fp16": True}):
        assert whole == resumed == pytest.approx(1.002, abs=2e-6)


class Segments(L.LightningModule):
    """The class weights of its pixels add up to more than fp16 holds."""

    def __init__(self, loss_in_forward):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.criterion = nn.Conv1d(2, 3, 1), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0]))
        self.pixels, self.labels = torch.randn(1, 2, 100_000), torch.ones(1, 100_000, dtype=torch.long)
        self.loss_in_forward = loss_in_forward

    def forward(self, pixels):
        return self.criterion(self.layer(pixels), self.labels)

    def training_step(self, batch):
        loss = (self if self.loss_in_forward else self.forward_directly)(self.pixels)
        self.loss = loss.item()
        return loss

    forward_directly = forward

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("loss_in_forward", [True, False])
def test_a_loss_module_with_a_buffer_stays_in_fp32(loss_in_forward):
    model = Segments(loss_in_forward)
    expected = model(model.pixels).item()
    make_trainer("stoke_single", "stoke_apex_o2", max_epochs=1).fit(model, DataLoader([0]))
    assert model.loss == pytest.approx(expected, rel=1e-2)


def test_a_buffer_beyond_fp16s_range_is_named():
    model = Model()
    model.net.register_buffer("limit", torch.tensor(1e5))
    with pytest.warns(UserWarning, match="'limit' of Net has values that are infinite"):
        make_trainer("stoke_single", "stoke_apex_o3", max_steps=1).fit(model)
    assert model.net.limit == 1e5


class Recurrent(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(3, 5)

    def training_step(self, batch):
        return (self.lstm(batch)[0].float() - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


@pytest.mark.parametrize("precision", ["stoke_amp", "stoke_apex", "stoke_apex_o2"])
def test_an_lstm_trains_in_fp16_on_cpu(precision):
    plain, model, batch = Recurrent(), Recurrent(), torch.linspace(-1, 1, 24).view(4, 2, 3)
    start = snapshot(plain)
    plain.training_step(batch).backward()
    plain.configure_optimizers().step()
    make_trainer("stoke_single", precision, max_epochs=1).fit(model, DataLoader([batch], batch_size=None))
    assert_matches(between(start, snapshot(plain)), [snapshot(model)], precision)
