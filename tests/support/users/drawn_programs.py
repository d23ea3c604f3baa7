"""Programs on parameters and gradients that are drawn from a seed."""

import copy
import pickle
import random

import torch

from tests.support.ranks import rank
from tests.support.users.modules import User, batches, fit_user

HOOKS = [
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_batch_end", "on_validation_epoch_end"),
    *("on_validation_end", "on_train_epoch_end", "on_train_end"),
]
# There autograd has saved the weights, so plain PyTorch allows a write only through `.data`.
BEFORE_BACKWARD = ("within_a_block", "after_the_forward", "on_before_zero_grad", "on_before_backward")


def ramp(like):
    return torch.linspace(-0.2, 0.3, like.numel(), device=like.device).view(like.shape)


VIEWS = [
    *[lambda t: t] * 5,
    lambda t: t.detach(),
    lambda t: t.view(-1),
    lambda t: t.view(-1)[1::2] if t.numel() > 1 else t,
    lambda t: t[-1] if t.ndim else t[None],
    lambda t: t[..., :2] if t.ndim else t,
    lambda t: t.T if t.ndim == 2 else t.unsqueeze(0),
    lambda t: t.view(-1).chunk(2)[-1],
]
RESULTS = [
    lambda t, u: t.clone(),
    lambda t, u: t * 0.5 + u,
    lambda t, u: (t - u).abs().add_(1).sqrt(),
    lambda t, u: torch.where(t > 0.0123, t, u),
    lambda t, u: torch.zeros_like(t).add_(u, alpha=0.3),
    lambda t, u: t.double().mul_(2).float(),
    lambda t, u: t + ramp(t),
    lambda t, u: t / (1 + u.norm()),
    lambda t, u: copy.deepcopy(t.detach()),
    lambda t, u: torch._foreach_mul([t, u], [0.5, 2.0])[1],
    lambda t, u: t.flip(-1) if t.ndim else -t,
]
READS = [
    *(torch.sum, torch.mean, torch.max, torch.min, torch.norm, torch.clone, torch.numel),
    lambda t: t.tolist(),
    lambda t: torch.linalg.vector_norm(t, float("inf")),
    lambda t: t.abs().norm(1),
    lambda t: t.amin(tuple(range(t.ndim)), keepdim=True),
    lambda t: t.sum(-1),
    lambda t: (bool(t.isfinite().all()), bool((t > 0.3123).any()), int((t > 0.0123).sum())),
    lambda t: torch.stack(torch._foreach_norm([t, 2 * t])),
    lambda t: t.reshape(-1) @ ramp(t).view(-1),
    lambda t: torch.from_numpy(t.detach().cpu().numpy().copy()),
    lambda t: pickle.loads(pickle.dumps(t.detach().clone())),
    lambda t: t.reshape(-1).sort().values,
]
WRITES = [
    lambda t, u: t.mul_(0.9),
    lambda t, u: t.clamp_(-0.3, 0.4),
    lambda t, u: t.lerp_(u.clone(), 0.1),
    lambda t, u: t.add_(ramp(t), alpha=0.1),
    lambda t, u: t.copy_(u.clone() * 0.5 + 0.1),
    lambda t, u: t.fill_(0.1),
    lambda t, u: t.div_(1 + t.norm()),
    lambda t, u: t.masked_fill_(ramp(t) > 0.1, 0.05),
    lambda t, u: t.__setitem__(ramp(t) < 0, 0.2),
    lambda t, u: torch.tanh(t, out=t),
    lambda t, u: torch._foreach_add_([t], [u.clone()], alpha=-0.1),
]


class Draws(User):
    def __init__(self, seed):
        super().__init__()
        self.random, self.kept, self.count = random.Random(seed), {}, 0
        self.net.blocks[1].register_forward_pre_hook(lambda *_: self.run_program("within_a_block"))
        # With no code between backward and the step, ranks do not wait for each other there.
        for hook in HOOKS[:4] + HOOKS[8:] if seed % 2 else HOOKS:
            setattr(self, hook, lambda *_, hook=hook: self.run_program(hook))
        self.reads_old_gradients = not seed % 2

    def val_dataloader(self):
        return batches(1)

    def training_step(self, rows):
        self.run_program("before_the_forward")
        loss = self.loss(rows)
        self.run_program("after_the_forward")
        return loss

    def validation_step(self, rows):
        self.see("output", self.net(torch.ones(1, 3, device=self.device)).clone())

    def operand(self, name, hook, writes, alone=False):
        draw, owner = self.random, self.net.get_submodule(name.rpartition(".")[0])
        param = self.net.get_parameter(name) if draw.random() < 0.5 else dict(self.net.named_parameters())[name]
        choices = [param.data] if writes and hook in BEFORE_BACKWARD else [param.data, param]
        is_racy = alone and not self.reads_old_gradients and hook not in HOOKS
        if owner._parameters[name.rpartition(".")[2]].grad is not None and not is_racy:
            choices += [param.grad, param.grad.data]
        return draw.choice(choices + ([self.kept[name]] if name in self.kept else []))

    @torch.no_grad()
    def run_program(self, hook):
        draw = self.random
        for _ in range(draw.randrange(3)):
            self.count += 1
            name, view = draw.choice([name for name, _ in self.net.named_parameters()]), draw.choice(VIEWS)
            action = draw.choice(["read", "read alone", "keep", "write"])
            first, second = (self.operand(name, hook, action == "write", action == "read alone") for _ in range(2))
            result, read, write, computes = *map(draw.choice, (RESULTS, READS, WRITES)), draw.random() < 0.5
            if action == "write":
                write(view(first), view(second))
            elif action == "keep":
                with torch.inference_mode(False), torch.no_grad():
                    self.kept[name] = result(first, second).clamp(-1, 1)
            elif action == "read" or rank() == 0:
                found = read(result(view(first), view(second)) if computes else view(first))
                self.seen[self.count, hook, name] = found


def fit_drawn(strategy, seed):
    return fit_user(strategy, lambda: Draws(seed))
