import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from stoke_lightning.callbacks import WeightEMA
from tests.support.callbacks.weight_ema import averaged, loss_with, net_state
from tests.support.oracle import Net, Recipe, snapshot, train
from tests.support.training import (
    SHARDED,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    make_trainer,
    pairs,
    tolerance,
)


class Records(Model):
    def on_train_end(self):
        parts = self.trainer.callbacks[0]._parts
        self.share = sum(p.numel() for p in parts.values() if p is not None) / sum(s.shape.numel() for s in parts)

    def on_validation_end(self):
        self.validated = [*getattr(self, "validated", []), float(self.trainer.callback_metrics["val_loss"])]


def fit_with_average(strategy, precision, recipe, callback, **arguments):
    model = Records(recipe)
    trainer = make_trainer(strategy, precision, recipe, callbacks=[callback], num_sanity_val_steps=0, **arguments)
    trainer.fit(model)
    live, during = snapshot(model.net), model.validated
    later = [call(model, verbose=False)[0].popitem()[1] for call in (trainer.validate, trainer.test)]
    assert_identical(live, snapshot(model.net))
    average = net_state(callback.averaged_state_dict(model))
    return {"live": live, "average": average, "share": model.share, "during": during, "later": later}


@pytest.mark.parametrize(
    ("strategy", "precision"),
    pairs(["auto", "ddp", *STRATEGIES], [None, "stoke_apex_o2"], also=["stoke_apex", "stoke_apex_o3"]),
)
def test_the_average_is_the_references_and_is_what_validation_sees(run, strategy, precision):
    recipe = Recipe(batches=5, epochs=1)
    results = run(fit_with_average, strategy, precision, recipe, WeightEMA(0.9), val_check_interval=2)
    reference = train(recipe)
    expected = averaged(reference, [0, 0.9, 0.9, 0.9, 0.9])
    assert_matches(reference, [result["live"] for result in results], precision)
    assert_matches(expected, [result["average"] for result in results], precision)
    at_step_4 = averaged(train(Recipe(batches=5, epochs=1), skip={4}), [0, 0.9, 0.9, 0.9]).end
    for result in results:
        assert result["share"] == pytest.approx(0.5 if strategy in SHARDED else 1, abs=0.05)
        assert result["during"][1] == pytest.approx(loss_with(at_step_4), rel=tolerance(precision))
        # `validate` runs on the average, and `test` on the live weights.
        losses = [loss_with(expected.end), loss_with(reference.end)]
        assert result["later"] == pytest.approx(losses, rel=tolerance(precision))
        assert losses[0] != pytest.approx(losses[1], rel=2 * tolerance(precision)), "the two must be told apart"


def test_the_average_agrees_with_torchs():
    recipe = Recipe()
    net = Net()
    torchs = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7))
    for weights in train(recipe).weights:
        net.load_state_dict(weights)
        torchs.update_parameters(net)
    found = fit_with_average("stoke_single", None, recipe, WeightEMA(0.7))["average"]
    torch.testing.assert_close(found, snapshot(torchs.module))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_before_its_start_step_the_live_weights_are_validated(run, strategy):
    callback = WeightEMA(0.9, start_step=10, use_for=["validate", "test"])
    result = run(fit_with_average, strategy, None, Recipe(), callback, val_check_interval=3)[0]
    reference = train(Recipe())
    expected = averaged(reference, [0, 0.9, 0.9])
    states = [reference.weights[2], reference.weights[5], reference.weights[8], expected.end]
    assert result["during"] == pytest.approx([loss_with(state) for state in states], rel=1e-4)
    assert result["later"] == pytest.approx([loss_with(expected.end)] * 2, rel=1e-4)


def test_warm_up_raises_the_decay_in_a_line():
    recipe = Recipe(epochs=1)
    result = fit_with_average("stoke_single", None, recipe, WeightEMA(0.8, warmup_steps=4))
    assert_matches(averaged(train(recipe), [0, 0.2, 0.4, 0.6, 0.8, 0.8]), [result["average"]])


class SavesWhileValidating(Model):
    def on_validation_epoch_end(self):
        if self.global_step == 6:
            self.trainer.save_checkpoint(self.path)


def save_while_validating(strategy, path):
    model = SavesWhileValidating()
    model.path = path
    make_trainer(strategy, "stoke_apex_o2", max_epochs=1, callbacks=[WeightEMA(0.9)]).fit(model)
    return snapshot(model.net)


def resume(strategy, path):
    model, callback = Model(seed=3), WeightEMA(0.9)
    make_trainer(strategy, callbacks=[callback]).fit(model, ckpt_path=path)
    return net_state(callback.averaged_state_dict(model))


def test_a_checkpoint_holds_live_weights_and_an_average_that_resumes_anywhere(ranks, tmp_path):
    path = tmp_path / "a.ckpt"
    live = ranks(2)(save_while_validating, "stoke_oss_sddp", path)[0]
    assert_identical(live, net_state(torch.load(path)["state_dict"]))
    assert_matches(averaged(train(Recipe()), [0] + [0.9] * 11), ranks(3)(resume, "stoke_oss", path), "stoke_apex_o2")


class FailsInValidation(Model):
    def on_validation_epoch_end(self):
        if self.global_step:
            raise ZeroDivisionError


def fail_in_validation(strategy):
    model = FailsInValidation()
    with pytest.raises(ZeroDivisionError):
        make_trainer(strategy, callbacks=[WeightEMA(0.9)]).fit(model)
    return snapshot(model.net)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_exception_in_validation_leaves_the_live_weights(run, strategy):
    assert_matches(train(Recipe(epochs=1)), run(fail_in_validation, strategy))


def test_exporting_before_any_update_is_an_error():
    with pytest.raises(RuntimeError, match="no average yet"):
        WeightEMA().averaged_state_dict(Model())


def validated(trainer, model, **arguments):
    return trainer.validate(model, verbose=False, **arguments)[0]["val_loss"]


def test_the_average_stands_in_only_for_the_weights_that_it_followed(tmp_path):
    callback, files = WeightEMA(0.9), ModelCheckpoint(tmp_path, "{epoch}", save_weights_only=True, save_top_k=-1)
    model, trainer = Model(), make_trainer("stoke_single", callbacks=[callback, files], enable_checkpointing=True)
    trainer.fit(model)
    reference = train(Recipe())
    average = averaged(reference, [0] + [0.9] * 11)
    assert validated(trainer, Model(seed=5)) == pytest.approx(loss_with(snapshot(Net(seed=5))))
    assert validated(trainer, model) == pytest.approx(loss_with(average.end))
    assert validated(trainer, model, ckpt_path=tmp_path / "epoch=0.ckpt") == pytest.approx(
        loss_with(reference.weights[5])
    )
    assert_matches(average, [net_state(callback.averaged_state_dict(torch.compile(model, backend="eager")))])

    other = Model()
    make_trainer("stoke_single", callbacks=[callback]).fit(other)
    assert_matches(average, [net_state(callback.averaged_state_dict(other))])


def test_the_best_checkpoint_is_validated_on_its_own_average(tmp_path):
    best = ModelCheckpoint(tmp_path, monitor="val_loss", mode="max")
    trainer = make_trainer("stoke_single", callbacks=[WeightEMA(0.9), best], enable_checkpointing=True, max_epochs=3)
    model = Model()
    trainer.fit(model)
    assert "epoch=0" in best.best_model_path
    assert validated(trainer, model, ckpt_path="best") == pytest.approx(float(best.best_model_score))


def test_two_averages_are_refused_and_a_forgotten_one_is_named(tmp_path):
    with pytest.raises(RuntimeError, match="more than one stateful callback of type `WeightEMA`"):
        make_trainer("stoke_single", callbacks=[WeightEMA(0.9), WeightEMA(0.99)])
    save_while_validating("stoke_single", tmp_path / "a.ckpt")
    with pytest.warns(UserWarning, match="add the following callbacks.*WeightEMA"):
        make_trainer("stoke_single").fit(Model(), ckpt_path=tmp_path / "a.ckpt")
