"""Optimizers that need whole tensors, or all of them, under strategies that shard."""

import copy
from functools import cache

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.oracle import FP32, HALF
from tests.support.ranks import rank
from tests.support.training import SHARDED, assert_identical, make_trainer
from tests.support.users import PROBE, User, assert_as_in_one_process, batches, fit_user


class Own(torch.optim.Optimizer):
    """A subclass supplies `update`, which gets the parameters that have a gradient."""

    def __init__(self, params, lr=0.03):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            self.update([p for p in group["params"] if p.grad is not None], group, loss)
        return loss

    def momentum(self, param):
        state = self.state[param]
        if not state:
            state["momentum"] = torch.zeros_like(param)
        return state["momentum"].mul_(0.9).add_(param.grad)


class TrustRatio(Own):
    def update(self, params, group, loss):
        for param in params:
            norms = param.norm(), param.grad.norm()
            param.add_(self.momentum(param), alpha=-group["lr"] * float(norms[0] / norms[1]) if norms[1] > 0 else 0)


class PoolsOverAllParameters(Own):
    def update(self, params, group, loss):
        total = torch.stack([p.grad.square().sum() for p in params]).sum().sqrt()
        group["agreement"] = sum(torch.dot(p.grad.flatten(), p.flatten()).item() for p in params)
        for param in params:
            if param.ndim > 1:
                param.grad.sub_(param.grad.mean(1, keepdim=True) / 2)
            param.sub_(self.momentum(param) * (group["lr"] * (loss + group["agreement"] ** 2).tanh() / (total + 1)))


class Orthogonalises(Own):
    def update(self, params, group, loss):
        for param in params:
            update = self.momentum(param)
            if param.ndim == 2:
                update = update / (update.norm() + 1e-7)
                for _ in range(2):
                    update = 1.5 * update - 0.5 * update @ update.T @ update
                self.state[param]["gram"] = self.state[param].get("gram", 0) + param.grad.T @ param.grad
                update = update / (1 + self.state[param]["gram"].trace())
            param.add_(update, alpha=-group["lr"])


class ScheduleFree(Own):
    def update(self, params, group, loss):
        for param in params:
            state = self.state[param]
            if not state:
                state["z"] = param.detach().clone()
            param.lerp_(state["z"], 0.3).add_(param.grad, alpha=-group["lr"] / 2)
            state["z"].sub_(param.grad, alpha=group["lr"])

    @torch.no_grad()
    def switch(self, weight):
        for param, state in self.state.items():
            param.lerp_(state["z"].to(param.device), weight)


class SharpnessAware(Own):
    """It moves the weights and clears the gradients, and then calls the closure again."""

    @torch.no_grad()
    def step(self, closure=None):
        closure = torch.enable_grad()(closure)
        loss, params = closure(), self.param_groups[0]["params"]
        norm = torch.stack([p.grad.norm() for p in params]).norm()
        before = [p.data.clone() for p in params]
        for param in params:
            param.add_(param.grad * (0.05 / norm))
        self.zero_grad()
        closure()
        for param, old in zip(params, before, strict=True):
            param.data = old
            param.sub_(self.momentum(param), alpha=0.03)
        return loss


OPTIMIZERS = {
    **{kind.__name__: kind for kind in (TrustRatio, PoolsOverAllParameters, Orthogonalises, SharpnessAware)},
    "ScheduleFree": ScheduleFree,
    "Muon": lambda params: torch.optim.Muon([p for p in params if p.ndim == 2], lr=0.02),
    "Adafactor": lambda params: torch.optim.Adafactor(params, lr=0.03),
    "LBFGS": lambda params: torch.optim.LBFGS(params, lr=0.1, max_iter=2),
}


class Optimizes(User):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def configure_optimizers(self):
        return OPTIMIZERS[self.name](list(self.parameters()))

    def val_dataloader(self):
        return batches(1)

    def on_validation_start(self):
        if self.name == "ScheduleFree":
            self.optimizers().optimizer.switch(1 - 1 / 0.9)

    def validation_step(self, rows):
        if self.current_epoch == 1:
            self.seen["output"] = self.net(PROBE.to(self.device))

    def on_validation_epoch_end(self):
        if self.name == "ScheduleFree":
            self.optimizers().optimizer.switch(1 - 0.9)


def fit_with(strategy, name, **arguments):
    return fit_user(strategy, lambda: Optimizes(name), **arguments)


@cache
def in_one_process(name):
    return fit_with("auto", name)


def tolerance(name):
    return HALF if name == "Muon" else FP32  # it orthogonalises in bf16


def fit_and_save(strategy, name, folder):
    saves = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    return fit_with(strategy, name, callbacks=[saves], enable_checkpointing=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("strategy", SHARDED)
def test_it_trains_as_in_one_process_and_resumes_anywhere(run, strategy, name, tmp_path):
    reference, path = in_one_process(name), tmp_path / "epoch=0.ckpt"
    assert_as_in_one_process(run(fit_and_save, strategy, name, tmp_path), reference, tolerance(name))
    assert_as_in_one_process([fit_with("auto", name, ckpt_path=path)], reference, tolerance(name))
    other = "stoke_oss_sddp" if strategy == "stoke_fsdp" else "stoke_fsdp"
    assert_as_in_one_process(run(fit_with, other, name, ckpt_path=path), reference, tolerance(name))


def work_and_state(strategy):
    """The products of real bf16 matrices that this rank computes, and the elements of state that it holds."""
    module = Optimizes("Muon")
    trainer = make_trainer(strategy, max_steps=3, limit_val_batches=0)
    products = []

    def addmm(*args, **kwargs):
        products.append(args[0].dtype == torch.bfloat16)
        return torch.mm(args[1], args[2]) * kwargs.get("alpha", 1) + args[0] * kwargs.get("beta", 1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm", addmm, "CPU")
        trainer.fit(module)
    buffers = [state["momentum_buffer"] for state in trainer.optimizers[0].state.values()]
    return sum(products), sum((b.value.local if hasattr(b, "value") else b).numel() for b in buffers)


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_ranks_share_muons_work_and_state(ranks, strategy):
    (alone,), shared = ranks(1)(work_and_state, "stoke_single"), ranks(2)(work_and_state, strategy)
    for total, parts in zip(alone, zip(*shared, strict=True), strict=True):
        assert sum(parts) == total
        assert 0 < max(parts) < 0.7 * total


class HooksItsOptimizer(User):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(self.look)
        return optimizer

    def look(self, optimizer, *_):
        weight = optimizer.param_groups[0]["params"][4]
        weight.data[0] = 0
        if rank() == 0:
            self.see("state", optimizer.state_dict()["state"][4]["momentum_buffer"].clone())


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp"])
def test_step_hooks_see_whole_weights_and_state(run, strategy):
    assert_as_in_one_process(run(fit_user, strategy, HooksItsOptimizer), fit_user("auto", HooksItsOptimizer))


class SharesOutItsWork(Own):
    """As the reference Muon does."""

    def update(self, params, group, loss):
        for pair in zip(params[4:6], params[9:11], strict=True):
            pair[rank()].sub_(pair[rank()].grad)
            torch.distributed.all_gather(list(pair), pair[rank()])


def share_out(strategy):
    module = User()
    module.configure_optimizers = lambda: SharesOutItsWork(module.parameters())
    with pytest.raises(RuntimeError, match=r"not run the same operations.*test_optimizers.py.*single device"):
        make_trainer(strategy).fit(module)
    return module.global_step


@pytest.mark.parametrize("strategy", ["stoke_oss", "stoke_fsdp"])
def test_an_optimizer_that_divides_its_work_among_ranks_is_stopped(run, strategy):
    assert run(share_out, strategy) == [0, 0]


@pytest.mark.parametrize("strategy", ["stoke_oss_sddp", "stoke_fsdp", "stoke_deepspeed_zero1"])
def test_it_steps_on_the_masters_of_half_precision_weights(run, strategy):
    results = run(fit_with, strategy, "Adafactor", precision="stoke_deepspeed_bf16", max_epochs=1)
    assert_as_in_one_process(
        results, run(fit_with, "stoke_ddp", "Adafactor", precision="stoke_deepspeed_bf16", max_epochs=1)[0], HALF
    )


class ReloadsItsState(User):
    def on_train_epoch_end(self):
        optimizer = self.trainer.optimizers[0]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"])
def test_loading_its_own_state_beside_half_precision_weights_changes_nothing(run, strategy):
    reloaded, plain = (run(fit_user, strategy, kind, "stoke_deepspeed_bf16") for kind in (ReloadsItsState, User))
    assert_identical(reloaded[0][1], plain[0][1])
