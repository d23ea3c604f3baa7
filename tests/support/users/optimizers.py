"""Optimizers that are not elementwise, or not torch's own."""

from functools import cache

import torch

from tests.support.oracle import FP32, HALF
from tests.support.users.modules import PROBE, User, batches, fit_user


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
