"""The callbacks that only look. Each value is held against a plain loop on the whole batch."""

import copy
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torchmetrics import MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall

from stoke_lightning.callbacks import (
    CheckLoss,
    ComputeNorm,
    DumpActivations,
    Listener,
    LogOptimizerParamGroup,
    LogSparsity,
    ModelEvalMetrics,
)
from tests.support.callbacks.watching import (
    RECIPE,
    GoesBad,
    assert_watched,
    go_bad,
    norm,
    plain_values,
    watch,
    watchers,
)
from tests.support.models import gan as manual
from tests.support.models.two_optimizers import Gan
from tests.support.operations import CountsOperations
from tests.support.oracle import Net, Recipe, global_batches, snapshot, train
from tests.support.ranks import rank, world_size
from tests.support.training import SHARDED, Model, assert_identical, fit, make_trainer

ENGINES = ["auto", "ddp", "stoke_ddp", "stoke_horovod", *SHARDED]


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [*((s, None) for s in ENGINES), *((s, "stoke_apex_o2") for s in SHARDED), ("stoke_ddp", "stoke_amp")],
)
def test_values_are_those_of_the_whole_model_and_batch(run, strategy, precision, tmp_path):
    assert_watched(run(watch, strategy, precision, tmp_path), tmp_path, precision)


def count(strategy, folder):
    counts = []
    for callbacks in ([], [*watchers(folder, 3), LogSparsity(3)]):
        counter = CountsOperations()
        fit(strategy, "stoke_amp", Recipe("AdamW", epochs=1), callbacks=[counter, *callbacks], limit_val_batches=0)
        counts.append(counter.per_batch)
    return counts[1] - counts[0]


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_other_steps_have_no_more_collectives_or_reads(run, strategy, tmp_path):
    for added in run(count, strategy, tmp_path):
        assert [bool(row.any()) for row in added] == [False, False, True] * 2


def test_values_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit("auto", None, RECIPE, logger=TensorBoardLogger(tmp_path, "", ""), callbacks=watchers(tmp_path, 2))
    events, steps = EventAccumulator(str(tmp_path)).Reload(), plain_values()[0]
    for key in steps[1]:
        found = {event.step: event.value for event in events.Scalars(key)}
        assert found == pytest.approx({step: values[key] for step, values in steps.items()}, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("fused", [None, True])
def test_norms_are_unscaled_under_lightnings_own_fp16(fused):
    recipe, norms = (
        Recipe("AdamW", {"fused": fused}, batches=1, epochs=1),
        ComputeNorm(1, norm_type=1, layers="*.hidden"),
    )
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
    fit("auto", None, recipe, callbacks=[norms], plugins=[plugin])
    grads = train(recipe).gradients[0]
    assert list(norms.values) == [f"{k}_norm/{name}" for k in ("weight", "grad") for name in ("net.hidden", "total")]
    assert norms.values["grad_norm/total"] == pytest.approx(sum(float(grad.abs().sum()) for grad in grads), rel=1e-2)


def watch_a_gan(strategy):
    callbacks = [ComputeNorm(1, layers=["gan.generator", "gan.critic"]), LogOptimizerParamGroup("momentum", 1)]
    make_trainer(strategy, "stoke_amp", max_epochs=1, callbacks=[*callbacks, CheckLoss()]).fit(Gan())
    return callbacks[0].values | callbacks[1].values


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_several_optimizers_that_clip_by_hand(run, strategy):
    gan, rows = manual.make_gan(), global_batches(1)[0][1]
    generator = norm(torch.autograd.grad(manual.generator_loss(gan, rows), list(gan.generator.parameters())))
    critic = norm(torch.autograd.grad(manual.critic_loss(gan, rows), list(gan.critic.parameters())))
    for values in run(watch_a_gan, strategy):
        found = [values[f"grad_norm/{name}"] for name in ("gan.generator", "gan.critic", "total")]
        assert found == pytest.approx([generator, critic, math.hypot(generator, critic)], rel=1e-2)
        assert (values["momentum/optimizer0/0"], values["momentum/optimizer1/0"]) == (0.9, 0.5)


class Copies(Model):
    def training_step(self, batch):
        self.twin = [copy.deepcopy(self.net)]
        return super().training_step(batch)


def test_a_copy_of_the_model_does_not_watch():
    make_trainer("auto", callbacks=[Listener("net.head", 1)], max_steps=1).fit(model := Copies())
    (hook,) = model.twin[0].head._forward_hooks.values()
    assert not hook.args and not hasattr(hook.func, "__self__")


class Recomputes(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        hidden = torch.compile(self.net.hidden, backend="aot_eager")
        self.net.hidden = Checkpointed(hidden)


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, rows):
        return torch.utils.checkpoint.checkpoint(self.inner, rows, use_reentrant=False)


def test_compiled_and_recomputed_outputs_count_once():
    listener = Listener(None, 2, statistics="count")
    fit("stoke_single", None, Recipe(batches=3, epochs=1), Recomputes, callbacks=[listener])
    widths = {"embedding": 13, "features": 13, "norm": 13, "head": 11}
    widths |= {"hidden.inner.0": 17, "hidden.inner.1": 17, "hidden.inner.2": 13}
    assert listener.values == {f"net.{name}/count": 12 * width for name, width in widths.items()}


def test_compiled_code_runs_again_once_several_watchers_have_seen_a_batch(tmp_path):
    model, ran_compiled = Model(Recipe(batches=4, epochs=1)), []

    def backend(graph, inputs):
        return lambda *args: ran_compiled.append(model.global_step) or graph(*args)

    torch.compiler.reset()
    model.net.hidden = torch.compile(model.net.hidden, backend=backend)
    callbacks = [Listener(None, 2), DumpActivations(None, tmp_path, every_n_steps=2)]
    make_trainer("stoke_single", None, model.recipe, callbacks=callbacks, limit_val_batches=0).fit(model)
    model.net.hidden(torch.ones(2, 13))
    assert ran_compiled == [0, 2, 4]


@pytest.mark.parametrize(
    ("strategy", "fault", "word"),
    [
        *((strategy, math.nan, "NaN") for strategy in ENGINES),
        ("stoke_ddp", -math.inf, "infinite (-inf)"),
        ("stoke_fsdp", "shape", "not a scalar (its shape is (2,))"),
    ],
)
def test_a_bad_loss_stops_every_rank_before_its_step(run, strategy, fault, word):
    results = run(go_bad, strategy, fault)
    assert set(results) == {(f"The loss is {word} on rank {len(results) - 1} at step 2 (epoch 0, batch 2).", 2, True)}


def test_a_late_check_names_the_first_bad_loss_and_saves_nothing_after_it(run, tmp_path):
    for message, step, _ in run(go_bad, "stoke_oss", math.nan, 100, tmp_path):
        assert (message, step) == ("The loss is NaN on rank 1 at step 2 (epoch 0, batch 2).", 4)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint_2.ckpt"]


class ThenFails(GoesBad):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3:
            raise KeyError("stop")


def fail_later(strategy, fault, folder):
    callbacks = [CheckLoss(100), ModelCheckpoint(folder, save_on_exception=True)]
    with pytest.raises(KeyError):
        make_trainer(strategy, callbacks=callbacks, enable_checkpointing=True).fit(model := ThenFails(fault))
    assert model.net.head.weight.shape == (11, 13)


@pytest.mark.filterwarnings("ignore:save_on_exception saves nothing")
@pytest.mark.parametrize(("fault", "saved"), [(math.nan, 0), (1.0, 1)])
def test_an_error_before_the_check_saves_only_good_weights(ranks, fault, saved, tmp_path):
    ranks(2)(fail_later, "stoke_fsdp", fault, tmp_path)
    assert len(list(tmp_path.iterdir())) == saved


class MeanOverNothing(Model):
    def training_step(self, batch):
        loss, weight = super().training_step(batch), torch.tensor(float(self.global_step != 1))
        return {"loss": loss * weight / weight, "loss_weight": weight}


def test_a_batch_without_weight_may_have_no_mean():
    state = fit("stoke_single", None, Recipe(epochs=1), MeanOverNothing, callbacks=[CheckLoss()])
    assert train(Recipe(epochs=1), skip=[1]).error(state) < 1e-4


class Measures(Model):
    def __init__(self):
        super().__init__(Recipe(batches=2))
        self.trained, self.best = MeanMetric(), MaxMetric()
        self.inner = nn.ModuleDict({"mean": MeanMetric(), "last_rank_only": MeanMetric()})
        self.several = MetricCollection(
            {"acc": MulticlassAccuracy(11, average="micro"), "recall": MulticlassRecall(11, average=None)}
        )

    def training_step(self, batch):
        self.trained.update(1.0)
        return super().training_step(batch)

    def validation_step(self, batch):
        self.inner["mean"].update(batch[1] + self.global_step)
        self.several.update(self.net(*batch[:2]), batch[2])
        if rank() == world_size() - 1:
            self.inner["last_rank_only"].update(7.0)

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.best.update(-self.global_step)


def measure(strategy):
    model, trainer = Measures(), make_trainer(strategy, callbacks=[ModelEvalMetrics()])
    trainer.fit(model)
    values = {key: float(value) for key, value in trainer.callback_metrics.items()}
    return values, trainer.test(model, verbose=False)[0], (model.trained.update_count, model.best.update_count)


@pytest.mark.filterwarnings("ignore:The ``compute`` method of metric .* was called before")
@pytest.mark.parametrize("strategy", ["auto", "ddp", "stoke_horovod", *SHARDED])
def test_the_metrics_that_evaluation_updates_are_logged_and_reset(run, strategy):
    net, (tokens, features, labels) = Net(), global_batches(1)[0]
    train(Recipe(batches=2), net=net)
    right = net(tokens, features).argmax(1) == labels
    expected = {"inner.mean": float(features.mean()) + 4, "inner.last_rank_only": 7}
    expected["several/acc"] = float(right.float().mean())
    expected |= {f"several/recall/{c}": float(right[labels == c].float().mean().nan_to_num()) for c in range(11)}
    for validated, tested, untouched in run(measure, strategy):
        assert validated == pytest.approx({f"val/{key}": value for key, value in expected.items()})
        assert tested == pytest.approx({f"test/{key}": value for key, value in expected.items()})
        assert untouched == (4, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ComputeNorm(layers="hidden"), r"'hidden' in `layers` matches nothing.*net\.hidden\.0"),
        (lambda: ComputeNorm(layers="*", per_layer=False), "no effect"),
        (lambda: Listener("*.grads"), r"matches nothing.*net\.head\.bias\.grad"),
        (lambda: Listener(statistics="median"), "'mean', 'std'"),
        (lambda: DumpActivations("*.weight"), r"`modules` matches nothing.*net\.norm"),
        (lambda: LogOptimizerParamGroup("learning_rate"), "'learning_rate'.*The keys are: .*lr, .*weight_decay"),
        (lambda: LogOptimizerParamGroup("params"), "has a number under 'params'"),
        (lambda: LogSparsity(params="x"), r"matches nothing.*net\.norm\.bias"),
        (ModelEvalMetrics, "no torchmetrics metric in Model"),
        (lambda: CheckLoss(0), "every_n_steps=0"),
    ],
)
def test_bad_settings_are_refused_before_the_first_step(make, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        make_trainer("stoke_single", callbacks=[make()]).fit(model)
    assert_identical(snapshot(model.net), snapshot(Net()))
