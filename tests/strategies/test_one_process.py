"""What `stoke_dp` and `stoke_pipe` have in common, on two CPU devices of this process."""

import math
import sys
import threading
from dataclasses import replace
from itertools import product

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, TensorDataset

import stoke_lightning as stoke
from stoke_lightning import callbacks
from stoke_lightning.registry import LIGHTNING_PRECISIONS
from tests.support.logs import printed
from tests.support.oracle import GLOBAL_BATCH, Net, Recipe, distance, global_batches, loss_of, snapshot, train
from tests.support.runs.checkpoints import RECIPE, all_callbacks
from tests.support.runs.matrix import PRECISIONS, WEIGHT_TYPES
from tests.support.runs.one_process import BOTH, SHORT, on_two
from tests.support.snippets import run_page
from tests.support.training import Model, assert_identical, assert_matches, assert_plain, make_trainer, tolerance

RECIPES = {
    "sgd": SHORT,
    "adamw-clip": Recipe("AdamW", epochs=1, clip=0.5),
    "accumulate": Recipe(batches=5, epochs=1, accumulate=2, clip=0.5, one_cycle=True),
}
# One of each pair of names for the same thing is enough.
ALL_PRECISIONS = [name for name in (*LIGHTNING_PRECISIONS, *PRECISIONS) if "mixed" not in name and name != "stoke_apex"]


class EvenRowsFirst(Model):
    """So that the halves of a batch are the oracle's parts."""

    def train_dataloader(self):
        batches = global_batches(self.recipe.batches)
        return DataLoader([[torch.cat([column[::2], column[1::2]]) for column in batch] for batch in batches], None)


def fit_with(strategy, precision, recipe):
    """With half-precision weights and no masters, the reference must round the same sums."""
    dtype, net, whole_step = WEIGHT_TYPES.get(precision, torch.float32), Net(), strategy == "stoke_dp"
    model = (EvenRowsFirst if whole_step else Model)(recipe)
    on_two(strategy, precision, recipe, limit_val_batches=0).fit(model)
    if dtype.itemsize == 2 and not whole_step:
        forward = net.hidden.forward
        net.hidden.forward = lambda values: torch.cat([forward(chunk) for chunk in values.chunk(2)])
    return train(recipe, dtype, net=net, parts=2 if dtype.itemsize == 2 and whole_step else 1), snapshot(model.net)


@pytest.mark.parametrize(
    ("precision", "recipe"),
    [*product(ALL_PRECISIONS, ["sgd", "adamw-clip"]), *product([None, "stoke_amp", "stoke_apex_o2"], ["accumulate"])],
)
@pytest.mark.parametrize("strategy", BOTH)
def test_every_precision(strategy, precision, recipe):
    reference, state = fit_with(strategy, precision, RECIPES[recipe])
    assert_matches(reference, [state], precision)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", BOTH)
def test_every_call_leaves_the_module_plain(strategy, precision):
    threads = set(threading.enumerate())
    model, net, batch = Model(SHORT), Net(), global_batches(1)[0]
    keys, trainer = list(model.state_dict()), on_two(strategy, precision)
    for call in (trainer.validate, trainer.test):  # first, so that inference mode comes before any training
        (loss,) = call(model, verbose=False)[0].values()
        assert loss == pytest.approx(loss_of(net, batch).item(), rel=tolerance(precision))
        assert_plain(model)
    trainer.fit(model)
    assert_plain(model)
    assert_matches(train(SHORT, net=net), [snapshot(model.net)], precision)
    (found,), expected = trainer.predict(model), net(*batch[:2]).detach()
    assert (found - expected).norm() < tolerance(precision) * expected.norm()
    assert_plain(model)
    assert list(model.state_dict()) == keys and not any(map(callable, vars(model).values()))
    for thread in set(threading.enumerate()) - threads:
        thread.join(5)
        assert not thread.is_alive()


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", BOTH)
def test_an_exception_in_the_second_half_of_a_batch_leaves_the_module_plain(strategy, precision):
    model, calls = Model(SHORT), []
    params = [id(param) for param in model.parameters()]

    def fail(*_):
        calls.append(None)
        if len(calls) == 2:
            raise ZeroDivisionError

    with model.net.hidden[2].register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        on_two(strategy, precision).fit(model)
    assert_plain(model)
    assert [id(param) for param in model.parameters()] == params
    assert_identical(snapshot(model.net), snapshot(Net()))


@pytest.mark.parametrize("strategy", BOTH)
def test_the_reporting_callbacks(strategy, tmp_path):
    recipe = Recipe(batches=4, epochs=1, accumulate=2)
    ema, average, count = callbacks.WeightEMA(0.5), callbacks.EMALoss(0.5, ranks=[]), callbacks.ParameterCount(ranks=[])
    status, extras = callbacks.StatusReport(ranks=[]), callbacks.CheckpointExtras({"run": "a"})
    reports = [callbacks.SyncedLoss(per="batch", every_n=1), average, ema, extras, count, status]
    trainer, model, reference = on_two(strategy, None, recipe, callbacks=reports), Model(recipe), train(recipe)
    with printed() as lines:
        trainer.fit(model)
    assert [float(line.split()[-1]) for line in lines] == pytest.approx(reference.losses, rel=1e-3)
    weights = [1 / 8, 1 / 8, 1 / 4, 1 / 2]
    assert average.values["loss"] == pytest.approx(sum(map(math.prod, zip(weights, reference.losses, strict=True))))
    mean = {f"net.{key}": (first + reference.end[key]) / 2 for key, first in reference.weights[0].items()}
    assert distance(ema.averaged_state_dict(model), mean) < 1e-5
    assert count.total == sum(param.numel() for param in Net().parameters())
    expected = {"strategy": strategy, "effective_batch_size": 24, "backward_steps": 4, "optimizer_steps": 2}
    assert {key: status.status[key] for key in expected} == expected
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt", weights_only=True)["stoke"]["extras"] == {"run": "a"}


@pytest.mark.parametrize("strategy", BOTH)
def test_other_callbacks_see_and_do_what_they_do_on_one_device(strategy):
    class Sees(callbacks.StokeCallback):
        def on_after_forward(self, trainer, module, outputs, batch):
            seen.append((len(batch[0]), float(outputs.detach())))

    results = []
    for name in ("stoke_single", strategy):
        seen, flops = [], callbacks.FlopUtilization(peak_flops=1e9, every_n_steps=1, warmup_batches=1, ranks=[])
        watching = [callbacks.Listener("net.hidden.*", 1), callbacks.ComputeNorm(1), callbacks.CheckLoss(), Sees()]
        changing = [callbacks.Sparsity(0.5, params="net.hidden.0.weight"), callbacks.WeightCompression("int8")]
        arguments = {"callbacks": [*watching, *changing, flops], "limit_val_batches": 0}
        trainer = (on_two if name == strategy else make_trainer)(name, None, SHORT, **arguments)
        trainer.fit(model := Model(SHORT))
        values = {key: value for key, value in trainer.callback_metrics.items() if "net." in key}
        assert {"net.hidden.2/std", "grad_norm/net.hidden.2"} <= set(values)
        assert flops.flops_per_sample > 0
        results.append((snapshot(model.net), values, seen, flops.flops_per_sample))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


class Samples(Model):
    def train_dataloader(self):
        columns = map(torch.cat, zip(*global_batches(RECIPE.batches), strict=True))
        return DataLoader(TensorDataset(*columns), GLOBAL_BATCH // self.trainer.world_size)


def stop_or_resume(strategy, path):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 2

    build, stops = on_two if strategy in BOTH else make_trainer, LambdaCallback(on_train_batch_end=stop)
    trainer = build(strategy, None, RECIPE, callbacks=[*all_callbacks(), stops], use_distributed_sampler=True)
    if path.exists():
        trainer.fit(model := Samples(RECIPE, seed=5), ckpt_path=path)
        return snapshot(model.net)
    trainer.fit(Samples(RECIPE))
    assert trainer.global_step == 2
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("strategy", BOTH)
def test_checkpoints_go_to_and_from_ddp_in_mid_epoch(ranks, strategy, tmp_path):
    stop_or_resume(strategy, tmp_path / "here.ckpt")
    assert_matches(train(RECIPE), ranks(2)(stop_or_resume, "stoke_ddp", tmp_path / "here.ckpt"))
    ranks(2)(stop_or_resume, "stoke_ddp", tmp_path / "ddp.ckpt")
    assert_matches(train(RECIPE), [stop_or_resume(strategy, tmp_path / "ddp.ckpt")])


@pytest.mark.parametrize("strategy", BOTH)
def test_a_resumed_run_draws_the_same_dropout(strategy, tmp_path):
    def fitted(path=None, **arguments):
        model = Model(SHORT)
        model.net.hidden[1] = torch.nn.Dropout()
        (trainer := on_two(strategy, **arguments)).fit(model, ckpt_path=path)
        return trainer, snapshot(model)

    fitted(max_steps=2)[0].save_checkpoint(tmp_path / "a.ckpt")
    assert_identical(fitted()[1], fitted(tmp_path / "a.ckpt")[1])


class Overflows(Model):
    def training_step(self, batch, index):
        last_row = (batch[1] == global_batches(SHORT.batches)[1][1][-1]).all(1).any()
        return super().training_step(batch) * (torch.inf if last_row else 1)


@pytest.mark.parametrize("strategy", BOTH)
def test_an_overflow_in_the_last_rows_skips_the_step(strategy):
    recipe = replace(SHORT, optimizer="AdamW")
    (trainer := on_two(strategy, "stoke_amp", recipe)).fit(model := Overflows(recipe))
    assert_matches(train(recipe, skip=[1]), [snapshot(model.net)], "stoke_amp")
    assert trainer.scaler.get_scale() == 512


@pytest.mark.parametrize("strategy", BOTH)
def test_full_weights_in_the_middle_of_a_run(strategy):
    def look(trainer, module):
        with stoke.full_weights(module):
            found.append(module.net(*batch[:2]))

    found, batch, net = [], global_batches(1)[0], Net()
    on_two(strategy, "stoke_apex_o2", callbacks=[LambdaCallback(on_train_start=look)]).fit(model := Model(SHORT))
    assert_identical(found[0], net(*batch[:2]))
    assert_matches(train(SHORT), [snapshot(model.net)], "stoke_apex_o2")


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("StokeDPStrategy", 'allow_skipped_batches: "True"', {"allow_skipped_batches": True}),
        (
            "StokePipeStrategy",
            'sequential: net.hidden, balance: [1, 2], chunks: "3", checkpoint: Always',
            {"sequential": "net.hidden", "balance": [1, 2], "chunks": 3, "checkpoint": "always"},
        ),
    ],
)
def test_from_yaml(name, arguments, expected, tmp_path, monkeypatch):
    class Short(Model):
        def __init__(self):
            super().__init__(SHORT)

    (tmp_path / "run.yaml").write_text(f"""
trainer:
  strategy: {{class_path: stoke_lightning.{name}, init_args: {{clip_norm_type: inf, {arguments}}}}}
  accelerator: cpu
  devices: 2
  max_epochs: 1
  barebones: true
  limit_val_batches: 0
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", str(tmp_path / "run.yaml")])
    cli = LightningCLI(Short, run=False, seed_everything_default=False, save_config_callback=None)
    assert {key: getattr(cli.trainer.strategy, key) for key in expected} == expected
    assert cli.trainer.strategy.step_options.clip_norm_type == math.inf
    cli.trainer.fit(cli.model)
    assert_matches(train(SHORT), [snapshot(cli.model.net)])


@pytest.mark.parametrize("strategy", BOTH)
def test_several_nodes_are_refused(strategy):
    with pytest.raises(ValueError, match=f"'{strategy}' runs in one process.*num_nodes=2"):
        L.Trainer(strategy=strategy, accelerator="cpu", devices=2, num_nodes=2, logger=False)


def test_the_docs_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/one-process.md", __name__="page")
    assert names["trainer"].strategy.layout.balance == [2, 3] and names["trainer"].global_step == 4
