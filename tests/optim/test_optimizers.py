"""Optimizers that are not torch's own, or that change during a run."""

import pytest
import torch

from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot, train
from tests.support.training import (
    OSS,
    SHARDED_TENSORS,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    fit,
    make_trainer,
)


class Wrapper(torch.optim.Optimizer):
    """Shares its groups with an inner optimizer, as Lookahead and LARS wrappers do."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Wrapped(Model):
    def configure_optimizers(self):
        return Wrapper(super().configure_optimizers())


class Replaces(Model):
    """In its first epoch it takes a new optimizer, whose groups list their parameters in reverse."""

    replaced = False

    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.replaced = True
            self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        for group in optimizer.param_groups if self.replaced else ():
            group["params"].reverse()
        return optimizer


def stop_and_resume(strategy, precision, model, path):
    trainer = make_trainer(strategy, precision, max_epochs=1)
    trainer.fit(model())
    trainer.save_checkpoint(path)
    resumed = model()
    make_trainer(strategy, precision).fit(resumed, ckpt_path=path)
    return snapshot(resumed.net)


@pytest.mark.parametrize("model", [Wrapped, Replaces])
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_wrapped_and_replaced_optimizers_save_and_resume(run, strategy, precision, model, tmp_path):
    assert_matches(train(Recipe()), run(stop_and_resume, strategy, precision, model, tmp_path / "a.ckpt"), precision)


class ScalesByLoss(torch.optim.SGD):
    def step(self, closure=None):
        loss = closure()
        self.param_groups[0]["lr"] = 0.1 * loss.item()
        super().step()
        return loss


class ReadsTheLoss(Model):
    def configure_optimizers(self):
        return ScalesByLoss(self.parameters(), lr=0.1)


def test_an_optimizer_that_reads_the_loss_gets_that_of_all_ranks(run):
    net = Net()
    start, optimizer = snapshot(net), ScalesByLoss(net.parameters(), lr=0.1)
    for batch in global_batches(6) * 2:
        optimizer.zero_grad()
        loss = loss_of(net, batch)
        loss.backward()
        optimizer.step(lambda loss=loss: loss)
    assert_matches(between(start, snapshot(net)), run(fit, "stoke_ddp", model=ReadsTheLoss))


class AssignsGradients(Model):
    def on_before_optimizer_step(self, optimizer):
        for param in self.parameters():
            if param.grad is not None:
                param.grad = torch.nan_to_num(param.grad).to(param.dtype)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_assigned_in_the_weights_type_reach_the_masters(run, strategy):
    assert_matches(train(Recipe()), run(fit, strategy, "stoke_apex_o2", model=AssignsGradients), "stoke_apex_o2")


class Complex(Model):
    def __init__(self, recipe=None):
        super().__init__(recipe)
        self.net.phase = torch.nn.Parameter(torch.tensor([1 + 2j]))

    def training_step(self, batch):
        return self.net.phase.abs().square().sum() + 0 * super().training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_ddp", *OSS, "stoke_horovod"])
def test_complex_parameters_under_loss_scaling(run, strategy):
    for state in run(fit, strategy, "stoke_amp", model=Complex, max_steps=2):
        torch.testing.assert_close(state["phase"], torch.tensor([0.25 + 0.5j]))


def refuse_complex(strategy):
    with pytest.raises(ValueError, match=r"complex.*Use strategy='stoke_oss_sddp'"):
        fit(strategy, model=Complex)


@pytest.mark.parametrize("strategy", [*SHARDED_TENSORS, "stoke_deepspeed"])
def test_complex_parameters_are_refused_where_the_engine_has_no_such_type(run, strategy):
    run(refuse_complex, strategy)


class SharesMemory(Model):
    def __init__(self):
        super().__init__()
        self.net.hidden[2].weight.data = self.net.hidden[0].weight.data.T


def refuse_shared_memory(strategy, precision):
    model = SharesMemory()
    with pytest.raises(ValueError, match=r"'net.hidden.0.weight' and 'net.hidden.2.weight' share memory"):
        make_trainer(strategy, precision).fit(model)
    return snapshot(model.net)


@pytest.mark.parametrize(
    ("strategy", "precision"),
    [*((s, None) for s in ("stoke_oss_sddp", *SHARDED_TENSORS)), ("stoke_single", "stoke_apex_o2")],
)
def test_parameters_tied_only_by_memory_are_refused_where_they_would_be_untied(run, strategy, precision):
    assert_identical(snapshot(SharesMemory().net), *run(refuse_shared_memory, strategy, precision))
