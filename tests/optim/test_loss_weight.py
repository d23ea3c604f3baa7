"""`loss_weight`, against a plain loop that takes one mean over all tokens of a window."""

from dataclasses import replace

import pytest
import torch

import stoke_lightning as stoke
from stoke_lightning.callbacks import EMALoss, SyncedLoss, WeightEMA
from tests.support.logs import printed
from tests.support.models.tokens import RECIPE, Tokens, masked_batches, masked_mean, plain
from tests.support.operations import CountsOperations
from tests.support.oracle import Net, Recipe, Reference, loss_of, snapshot, train
from tests.support.ranks import rank
from tests.support.training import STRATEGIES, Model, assert_identical, assert_matches, fit, make_trainer, pairs


def fit_tokens(strategy, precision, recipe, model=Tokens):
    module, ema = model(recipe), WeightEMA()
    callbacks = [SyncedLoss(every_n=1), EMALoss(0.5, per="window", every_n=100, ranks=[]), ema]
    with printed() as lines:
        make_trainer(strategy, precision, recipe, callbacks=callbacks).fit(module)
    losses = [float(line.split()[-1]) for line in lines]
    norms = [norm for norm in module.norms if norm]
    return snapshot(module.net), losses, callbacks[1].values["loss"], ema.updates, norms


@pytest.mark.parametrize(
    "recipe", [RECIPE, replace(RECIPE, optimizer="AdamW", clip=0.5)], ids=["SGD", "AdamW, clipped"]
)
@pytest.mark.parametrize(
    ("strategy", "precision"), [*pairs(STRATEGIES, [None, "stoke_apex_o2"], also=["stoke_amp"]), ("ddp", "stoke_amp")]
)
def test_the_step_and_the_reports_are_those_of_the_mean_over_all_tokens(run, strategy, precision, recipe):
    reference, results = plain(recipe), run(fit_tokens, strategy, precision, recipe)
    assert_matches(reference, [result[0] for result in results], precision)
    _, losses, average, updates, norms = results[0]
    close = {"rel": 1e-4 if precision is None else 2e-2, "abs": 1e-4}
    # A window without weight shows the last value again.
    assert list(dict.fromkeys(losses)) == pytest.approx(reference.losses, **close)
    assert norms == pytest.approx(reference.gradients, **close)
    expected = reference.losses[0]
    for loss in reference.losses[1:]:
        expected = (expected + loss) / 2
    assert (average, updates) == (pytest.approx(expected, **close), len(reference.losses))


class Looks(Tokens):
    """Prepares the gradients within the window, so that the next backward must undo that."""

    def on_after_backward(self):
        norm = stoke.grad_norm(self)
        self.trainer.precision_plugin.unscale_gradients(self.trainer.optimizers[0])
        torch.testing.assert_close(norm, stoke.grad_norm(self), rtol=2e-3, atol=0)


@pytest.mark.parametrize(("strategy", "precision"), [("stoke_single", None), ("stoke_oss", "stoke_amp")])
def test_looking_at_the_gradients_within_a_window_changes_nothing(run, strategy, precision):
    assert_matches(plain(RECIPE), run(fit, strategy, precision, RECIPE, Looks), precision)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_without_weights_a_short_window_takes_a_small_step(run, strategy):
    recipe = Recipe(batches=5, accumulate=4)
    assert_matches(train(recipe), run(fit, strategy, None, recipe))


class Normalised(Model):
    """Rank 1 counts for nothing, and its loss is 0 / 0."""

    def training_step(self, batch):
        count = torch.tensor(1.0 - rank())
        return {"loss": loss_of(self.net, batch) * count / count, "loss_weight": count}


def test_a_batch_of_weight_zero_passes_no_nan_through_synchronised_batchnorm(run):
    for state in run(fit, "stoke_ddp", None, Recipe(batchnorm=True), Normalised):
        assert all(tensor.isfinite().all() for tensor in state.values())


class Constant(Model):
    weight = 40_000

    def training_step(self, batch):
        return {"loss": loss_of(self.net, batch), "loss_weight": self.weight}


@pytest.mark.parametrize("precision", ["stoke_amp", "stoke_apex_o2"])
def test_large_weights_do_not_overflow_half_precision(run, precision):
    recipe = Recipe(accumulate=2)
    assert_matches(train(recipe), run(fit, "stoke_ddp", precision, recipe, Constant), precision)


class Searches(Tokens):
    def configure_optimizers(self):
        return torch.optim.LBFGS([p for p in self.net.parameters() if p.requires_grad], 0.3, max_iter=2)


def test_lbfgs_sees_the_weighted_mean(run):
    net = Net()
    reference = Reference(snapshot(net), {}, {}, [], [], [], [])
    optimizer = torch.optim.LBFGS([p for p in net.parameters() if p.requires_grad], 0.3, max_iter=2)
    for batch in (batch for batch in list(masked_batches())[:4] if batch[-1].any()):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := masked_mean(net, *batch)).backward()
            return loss

        optimizer.step(closure)
    reference.end = snapshot(net)
    assert_matches(reference, run(fit, "stoke_ddp", None, Recipe(epochs=1), Searches, limit_train_batches=4))


def stop_and_resume(strategy, path):
    first = make_trainer(strategy, "stoke_amp", RECIPE)
    first.fit_loop.epoch_loop.max_steps = 3
    first.fit(Tokens(replace(RECIPE, one_cycle=False)))
    first.save_checkpoint(path)
    resumed = Tokens(replace(RECIPE, one_cycle=False))
    make_trainer(strategy, "stoke_amp", RECIPE).fit(resumed, ckpt_path=path)
    return snapshot(resumed.net), fit(strategy, "stoke_amp", replace(RECIPE, one_cycle=False), Tokens)


def test_a_weighted_run_resumes_bit_for_bit(run, tmp_path):
    assert_identical(*run(stop_and_resume, "stoke_ddp", tmp_path / "a.ckpt")[0])


def count_operations(strategy, model):
    counter = CountsOperations()
    fit(strategy, None, Recipe("AdamW", accumulate=3, epochs=1, batches=9), model, callbacks=[counter])
    return counter.per_batch[3:6]


def test_weights_cost_one_collective_a_window(run):
    without, weighted = (run(count_operations, "stoke_ddp", model)[0] for model in (Model, Constant))
    assert (weighted - without)[:, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("weight", [-1, float("nan"), torch.tensor(torch.inf), torch.ones(3), "7", None])
def test_a_weight_that_is_no_count_is_refused(weight):
    with pytest.raises(ValueError, match="loss_weight must be one finite number"):
        fit("stoke_single", model=type("Bad", (Constant,), {"weight": weight}))


def test_a_batch_without_a_weight_among_weighted_ones_is_refused():
    class Sometimes(Constant):
        def training_step(self, batch):
            return loss_of(self.net, batch) if self.global_step == 2 else super().training_step(batch)

    with pytest.raises(ValueError, match="for every batch and on every rank"):
        fit("stoke_single", model=Sometimes)


def test_manual_optimization_refuses_a_weight():
    with pytest.raises(ValueError, match="no effect under manual optimization"):
        fit("stoke_single", model=type("Manual", (Constant,), {"automatic_optimization": False}))
