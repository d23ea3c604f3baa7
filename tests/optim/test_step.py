"""The shared step under automatic optimization."""

import math

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stoke_lightning as stoke
from stoke_lightning.callbacks import StatusReport, WeightEMA
from tests.support.models.variations import Unfreezes, unfreeze
from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot, train
from tests.support.ranks import rank, world_size
from tests.support.training import (
    DISTRIBUTED,
    SHARDED_TENSORS,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    fit,
    make_trainer,
    pairs,
    tolerance,
    whole_snapshot,
)


class TwoSlopes(L.LightningModule):
    """Two weights with the gradients 3 and 4."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return (3 * self.first.float() + 4 * self.second.float()).sum()

    def on_before_optimizer_step(self, optimizer):
        self.held = [value for p in self.parameters() if p.grad is not None for value in p.grad.tolist()]
        self.norm = float(stoke.grad_norm(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def clip_two_slopes(strategy, precision):
    model = TwoSlopes()
    make_trainer(strategy, precision, max_epochs=1, gradient_clip_val=1.0).fit(model, DataLoader([0]))
    return model.held, model.norm, [model.first.item(), model.second.item()]


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clip_uses_the_norm_of_all_shards(run, strategy, precision):
    results = run(clip_two_slopes, strategy, precision)
    for gradients, norm, weights in results:
        assert gradients == pytest.approx([3, 4])
        assert norm == pytest.approx(5)
        assert weights == pytest.approx([-0.6, -0.8])


class Overflows(Model):
    """The last rank's gradient of one parameter is infinite in step 2."""

    def on_train_start(self):
        self.history = []

        def poison(grad):
            return grad * math.inf if self.global_step == 2 and rank() == world_size() - 1 else grad

        self.net.head.bias.register_hook(poison)

    def on_train_batch_end(self, *_):
        average = self.trainer.callbacks[0]
        self.history.append(
            {
                "weights": whole_snapshot(self.net),
                "average": average.averaged_state_dict(self),
                "updates": average.updates,
                "scheduler": self.lr_schedulers().last_epoch,
                "scale": self.trainer.scaler.get_scale(),
            }
        )


def fit_with_overflow(strategy, precision, recipe):
    model, status = Overflows(recipe), StatusReport(ranks=[])
    make_trainer(strategy, precision, recipe, callbacks=[WeightEMA(0.5), status]).fit(model)
    return model.history, snapshot(model.net), status.status


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize(
    "recipe",
    [Recipe(one_cycle=True), *(Recipe("AdamW", {"fused": fused}, one_cycle=True, clip=1) for fused in (None, True))],
)
@pytest.mark.parametrize(
    ("strategy", "precision"), pairs(["ddp", *STRATEGIES], ["stoke_amp", "stoke_apex_o2"], also=["stoke_apex"])
)
def test_overflow_on_one_rank_skips_the_step_on_all(run, strategy, precision, recipe):
    results = run(fit_with_overflow, strategy, precision, recipe)
    for history, _, status in results:
        before, skipped, after = history[1:4]
        assert_identical(before["weights"], skipped["weights"])
        assert_identical(before["average"], skipped["average"])
        assert [(entry["scheduler"], entry["updates"], entry["scale"]) for entry in (before, skipped, after)] == [
            (2, 2, 1024),
            (2, 2, 512),
            (3, 3, 512),
        ]
        assert (status["optimizer_steps"], status["skipped_steps"]) == (11, 1)
    assert_matches(train(recipe, skip={2}), [weights for _, weights, _ in results], precision)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_static_scale_skips_an_overflow_too(run, strategy):
    recipe = Recipe(one_cycle=True)
    results = run(fit_with_overflow, strategy, stoke.StokeApexPrecision("O2", loss_scale="128.0"), recipe)
    assert {entry["scale"] for entry in results[0][0]} == {128}
    assert_matches(train(recipe, skip={2}), [weights for _, weights, _ in results], "stoke_apex_o2")


class Watched(Model):
    def on_train_start(self):
        self.rates, self.norms, self.early_norms = [], [], []

    def on_after_backward(self):
        self.early_norms.append(float(stoke.grad_norm(self)))

    def on_before_optimizer_step(self, optimizer):
        self.rates.append([group["lr"] for group in optimizer.param_groups])
        self.norms.append([float(stoke.grad_norm(self)), float(stoke.grad_norm(self, math.inf))])


def watch(strategy, precision, recipe):
    model, average = Watched(recipe), WeightEMA(use_for=[])
    trainer = make_trainer(strategy, precision, recipe, callbacks=[average])
    trainer.fit(model)
    schedulers = trainer.lr_scheduler_configs
    return {
        "rates": model.rates,
        "norms": model.norms,
        "early_norms": model.early_norms,
        "counts": (len(model.rates), schedulers[0].scheduler.last_epoch, average.updates),
        "weights": snapshot(model.net),
    }


@pytest.mark.parametrize("precision", [None, "stoke_apex"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_hooks_scheduler_and_average_run_once_a_window(run, strategy, precision):
    for result in run(watch, strategy, precision, Recipe(batches=8, accumulate=4, epochs=1, one_cycle=True)):
        assert result["counts"] == (2, 2, 2)


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_rank_sees_the_references_rates_and_norms(run, strategy, precision):
    recipe = Recipe(batches=9, accumulate=2, one_cycle=True, clip=0.3)
    reference = train(recipe)
    whole = [torch.cat([grad.flatten() for grad in grads]) for grads in reference.gradients]
    norms = torch.tensor([[grad.norm(), grad.abs().max()] for grad in whole])
    results = run(watch, strategy, precision, recipe)
    for result in results:
        assert result["rates"] == reference.rates
        torch.testing.assert_close(torch.tensor(result["norms"]), norms, rtol=tolerance(precision), atol=0)
        assert result["early_norms"][1] == pytest.approx(float(norms[0, 0]), rel=tolerance(precision))
    # Asking for the norm in the middle of a window reduces early, which must not change the result.
    assert_matches(reference, [result["weights"] for result in results], precision)


class EditsInPlace(Model):
    """Halves a gradient before the step, and clamps and decays weights after it, as users' code does."""

    def on_before_optimizer_step(self, optimizer):
        if self.net.head.bias.grad is not None:
            self.net.head.bias.grad.mul_(0.5)

    def on_train_batch_start(self, *_):
        edit_weights(self.net)


def edit_weights(net, *_):
    net.features.weight.data.clamp_(-0.125, 0.125)
    net.hidden[0].bias.data.mul_(0.9)  # frozen
    net.hidden[2].weight.data = net.hidden[2].weight.data.clone()  # as `RNN.flatten_parameters` does


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_edits_of_gradients_and_weights_reach_the_masters(run, strategy, precision):
    net = Net()
    net.head.bias.register_hook(lambda grad: grad * 0.5)
    reference = train(Recipe(), net=net, before_batch=edit_weights)
    assert_matches(reference, run(fit, strategy, precision, model=EditsInPlace), precision)


@pytest.mark.filterwarnings("ignore:.* parameters were unfrozen")
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_unfreezing_and_freezing_during_a_fit(run, strategy, precision):
    recipe = Recipe(accumulate=2)
    reference = train(recipe, before_batch=unfreeze)
    assert_matches(reference, run(fit, strategy, precision, recipe, model=Unfreezes), precision)


def lbfgs(net):
    params = [p for p in net.parameters() if p.requires_grad]
    return torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")


class UsesLBFGS(Model):
    def configure_optimizers(self):
        return lbfgs(self.net)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_ddp", "stoke_horovod"])
def test_lbfgs_follows_the_loss_of_all_ranks(run, strategy):
    net = Net().double()
    optimizer = lbfgs(net)
    for batch in [(tokens, features.double(), labels) for tokens, features, labels in global_batches(3)]:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(net, batch)
            loss.backward()
            return loss

        optimizer.step(closure)
    for state in run(fit, strategy, "64-true", Recipe(batches=3, epochs=1), model=UsesLBFGS):
        torch.testing.assert_close(state, snapshot(net))


class UsesMuon(Model):
    def configure_optimizers(self):
        return torch.optim.Muon([param for param in self.parameters() if param.dim() == 2], lr=0.02)


@pytest.mark.parametrize("strategy", [strategy for strategy in STRATEGIES if strategy not in SHARDED_TENSORS])
def test_muon_gets_whole_tensors(run, strategy):
    """It orthogonalises in bf16, so it is held to that precision."""
    optimizer = (module := UsesMuon()).configure_optimizers()
    start = snapshot(module.net)
    for batch in global_batches(3):
        optimizer.zero_grad()
        loss_of(module.net, batch).backward()
        optimizer.step()
    states = run(fit, strategy, None, Recipe(batches=3, epochs=1), model=UsesMuon)
    assert_matches(between(start, snapshot(module.net)), states, "stoke_bf16")


class StrayParameter(Model):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), nn.Parameter(torch.zeros(5))], lr=0.1)


def refused(strategy, precision, model, message):
    module = model()
    with pytest.raises(ValueError, match=message):
        make_trainer(strategy, precision).fit(module)
    assert module.trainer.global_step == 0
    return snapshot(module.net)


@pytest.mark.parametrize(
    ("strategy", "precision", "model", "message"),
    [
        ("stoke_single", "stoke_amp", UsesLBFGS, "LBFGS evaluates the loss.*stoke_bf16"),
        *((strategy, None, StrayParameter, r"shape \(5,\).*Register it") for strategy in DISTRIBUTED),
    ],
)
def test_optimizers_that_cannot_keep_the_promise_are_refused(run, strategy, precision, model, message):
    assert_identical(snapshot(Net()), *run(refused, strategy, precision, model, message))


def test_adam_on_fp16_weights_warns_of_its_eps():
    with pytest.warns(UserWarning, match="eps=1e-08, which is 0 in fp16.*stoke_apex_o2"):
        fit("stoke_single", "stoke_apex_o3", Recipe("AdamW", {"eps": 1e-8}, batches=1, epochs=1))
