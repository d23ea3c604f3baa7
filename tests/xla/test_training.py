"""`stoke_xla` reaches the oracle's weights and numbers, on one device and on two."""

import copy
import math
import pickle
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

import stoke_lightning as stoke
from tests.support.oracle import FP32, Net, Recipe, between, global_batches, loss_of, snapshot, train
from tests.support.runs.xla import Hooks, fit, xla_trainer
from tests.support.training import Model, assert_identical, assert_matches

CLIPPED_ADAMW = Recipe("AdamW", batches=8, accumulate=2, clip=0.5, one_cycle=True)


@pytest.mark.parametrize(
    ("precision", "recipe"),
    [
        (None, Recipe()),
        (None, CLIPPED_ADAMW),
        ("stoke_apex_o0", Recipe(batches=7, accumulate=2, batchnorm=True, clip=0.02, clip_by="value")),
        ("64-true", Recipe(clip=0.05, clip_by=math.inf)),
        ("stoke_bf16", Recipe()),
        ("bf16-mixed", Recipe("AdamW", clip=0.5)),
    ],
)
def test_the_oracles_weights(xla, precision, recipe):
    dtype = torch.float64 if precision == "64-true" else torch.float32
    reference = train(recipe, dtype)
    for state in xla(fit, precision, recipe, limit_val_batches=0):
        assert_matches(reference, [state], precision)
        assert state["head.weight"].dtype == dtype
        assert "bf16" not in str(precision) or reference.overall_error(state) > FP32, "bf16 must have been used"


class Reporting(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.accuracy = MulticlassAccuracy(11, average="micro", validate_args=False)

    def training_step(self, batch):
        loss = loss_of(self.net, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        super().validation_step(batch)
        self.accuracy.update(self.net(*batch[:2]), batch[2])
        self.log("accuracy", self.accuracy)


def _fit_and_count(devices, recipe):
    from torch_xla.debug import metrics

    def note(*_):
        graphs.append(metrics.counter_value("CachedCompile") or 0)
        compilations.append(metrics.counter_value("UncachedCompile") or 0)

    graphs, compilations, module = [], [], Reporting(recipe)
    metrics.clear_all()
    trainer = xla_trainer(devices, None, recipe, callbacks=[Hooks(on_train_batch_end=note)], inference_mode=True)
    trainer.fit(module)
    numbers = {key: float(value) for key, value in trainer.callback_metrics.items()}
    (logits,) = xla_trainer(devices).predict(module)
    fallbacks = {name for name in metrics.counter_names() if name.startswith("aten::")}
    return numbers, logits, graphs, compilations, fallbacks


def test_logged_numbers_are_right_and_later_epochs_compile_nothing(xla):
    recipe = replace(CLIPPED_ADAMW, batches=4, epochs=4, options={"lr": 0.03})  # rates that no other test has compiled
    reference, net, (batch,) = train(recipe), Net(), global_batches(1)
    net.load_state_dict(reference.end)
    for numbers, logits, graphs, compilations, fallbacks in xla(_fit_and_count, recipe):
        assert numbers["val_loss"] == pytest.approx(loss_of(net, batch).item(), rel=1e-5)
        assert numbers["loss_epoch"] == pytest.approx(sum(reference.losses[-4:]) / 4, rel=1e-5)
        assert numbers["accuracy"] == pytest.approx((net(*batch[:2]).argmax(1) == batch[2]).float().mean().item())
        torch.testing.assert_close(logits, net(*batch[:2]))
        assert 0 < compilations[8] == compilations[-1], compilations
        assert all(before < after for before, after in pairwise(graphs[8:])), "a cut each batch"
        assert fallbacks <= {"aten::_local_scalar_dense"}, "nothing but `item` runs on the host"


class Uneven(Model):
    """Five rows do not divide by two, and one row leaves a device without any."""

    def train_dataloader(self):
        sizes = zip(global_batches(4), (12, 5, 1, 5), strict=True)
        return DataLoader([[column[:size] for column in batch] for batch, size in sizes], batch_size=None)

    def training_step(self, batch):
        self.logits = self.net(*batch[:2])
        return nn.functional.cross_entropy(self.logits, batch[2])


def _fit_unevenly(devices):
    from torch_xla.distributed.spmd import XLAShardedTensor

    def note(trainer, module, outputs, batch, index):
        if index == 0:
            parts.extend(XLAShardedTensor(tensor).local_shards for tensor in (batch[1], module.logits.detach()))

    parts = []
    with pytest.warns(match="rows in the batch does not divide among 2 devices"):
        state = fit(
            devices, None, Recipe(epochs=1), Uneven, limit_val_batches=0, callbacks=[Hooks(on_train_batch_end=note)]
        )
    return state, [{shard.shard_device: shard.data for shard in shards} for shards in parts]


def test_each_device_computes_its_rows_and_any_batch_size_is_right(xla):
    plain = Uneven()
    start, optimizer = snapshot(plain.net), plain.configure_optimizers()
    first = next(iter(plain.train_dataloader()))
    wanted = first[1], plain.net(*first[:2]).detach()
    for batch in plain.train_dataloader():
        optimizer.zero_grad()
        plain.training_step(batch).backward()
        optimizer.step()
    ((state, parts),) = xla(_fit_unevenly, devices=[2])
    assert_matches(between(start, snapshot(plain.net)), [state])
    for by_device, whole in zip(parts, wanted, strict=True):
        torch.testing.assert_close(by_device, {"CPU:0": whole[:6], "CPU:1": whole[6:]})


class Manual(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        optimizer.step()


class Weighted(Model):
    """Each window is one of the oracle's batches, in parts of 4 and 8 rows."""

    def train_dataloader(self):
        cuts = slice(4), slice(4, None)
        return DataLoader([[c[cut] for c in batch] for batch in global_batches(6) for cut in cuts], batch_size=None)

    def training_step(self, batch):
        return {"loss": loss_of(self.net, batch), "loss_weight": (batch[2] >= 0).sum()}


@pytest.mark.parametrize(("model", "window"), [(Manual, 1), (Weighted, 2)])
def test_manual_optimization_and_loss_weights(xla, model, window):
    for state in xla(fit, model=model, accumulate_grad_batches=window, limit_val_batches=0):
        assert_matches(train(Recipe()), [state])


def _fit_twice(devices):
    def fail(trainer, module, outputs, batch, index):
        with stoke.full_weights(module, device="cpu"):
            during.append(snapshot(module.net))
        raise KeyError("the user's")

    module, during, hooked = Model(), [], []
    before, batch_norm = [*module.parameters(), *module.buffers()], nn.functional.batch_norm
    module.net.head.bias.register_hook(lambda grad: hooked.append(grad.device.type))
    loss_of(module.net, global_batches(1)[0]).backward()
    with pytest.raises(KeyError):
        xla_trainer(devices, limit_val_batches=0, callbacks=[Hooks(on_train_batch_end=fail)]).fit(module)
    assert_identical(during[0], snapshot(module.net))
    assert {tensor.device.type for tensor in before} == {"cpu"}
    module.load_state_dict(Model().state_dict())
    trainer = xla_trainer(devices, limit_val_batches=0)
    trainer.fit(module)

    assert all(old is new for old, new in zip(before, [*module.parameters(), *module.buffers()], strict=True))
    assert module.net.head.weight is module.net.embedding.weight
    moments = [state["momentum_buffer"] for state in trainer.optimizers[0].state.values()]
    assert {tensor.device.type for tensor in (*before, *moments, module)} == {"cpu"}
    assert all(param.grad is None for param in module.parameters())
    assert hooked == ["cpu", *["xla"] * 13]
    assert nn.functional.batch_norm is batch_norm
    return snapshot(pickle.loads(pickle.dumps(copy.deepcopy(module.net))))


def test_the_module_is_plain_and_on_the_cpu_after_a_failure_and_after_a_fit(xla):
    for state in xla(_fit_twice):
        assert_matches(train(Recipe()), [state])


class Layers(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.norm = nn.InstanceNorm1d(1, track_running_stats=True)
        self.frozen = nn.BatchNorm1d(7).eval()
        self.frozen.running_mean += 0.5
        self.frozen.running_var += 2
        self.scale = nn.Parameter(torch.ones(12, 7))

    def training_step(self, batch):
        self.norm(batch[1][:, None])
        self.kept = checkpoint(nn.functional.dropout, self.scale * 1, use_reentrant=False)
        return self.kept.sum() + self.frozen(batch[1]).sin().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def _one_step_of_layers(devices):
    module = Layers(None)
    xla_trainer(devices, max_steps=1, limit_val_batches=0).fit(module)
    return snapshot(module), module.kept.detach().cpu()


def test_instance_norm_frozen_batchnorm_and_recomputed_dropout(xla):
    plain = Layers(None)
    plain.training_step(global_batches(6)[0]).backward()
    plain.configure_optimizers().step()
    for state, kept in xla(_one_step_of_layers):
        assert set(kept.unique().tolist()) == {0, 2}
        # Backward must see the mask that forward drew.
        torch.testing.assert_close(state, snapshot(plain) | {"scale": 1 - kept})


def in_bf16(recipe):
    return Model(recipe).bfloat16()


def test_a_half_precision_module_becomes_fp32_with_its_frozen_weights(xla):
    for state in xla(fit, None, None, in_bf16, limit_val_batches=0):
        assert_matches(train(Recipe(), net=Net().bfloat16().float()), [state])
