"""The reference: one plain PyTorch process. It uses neither Lightning nor the package."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

GLOBAL_BATCH = 12
FP32, HALF = 1e-4, 1e-2
# Of a tensor's size: fp32 cannot resolve less, however little training has moved it.
RESOLUTION = 2.0**-22


class Net(nn.Module):
    """Odd sizes, a tied weight, a frozen one and a buffer."""

    def __init__(self, batchnorm=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(11, 13)
        self.features = nn.Linear(7, 13, bias=not batchnorm)  # before BatchNorm, a bias's gradient is only noise
        self.norm = nn.BatchNorm1d(13) if batchnorm else nn.LayerNorm(13)
        self.hidden = nn.Sequential(nn.Linear(13, 17), nn.Tanh(), nn.Linear(17, 13))
        self.head = nn.Linear(13, 11)
        self.head.weight = self.embedding.weight
        self.hidden[0].bias.requires_grad_(False)
        self.register_buffer("shift", torch.randn(13) / 7)
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, tokens, features):
        return self.head(self.hidden(self.norm(self.embedding(tokens) + self.features(features)) + self.shift))


def loss_of(net, batch):
    tokens, features, labels = batch
    logits = net(tokens, features)
    return nn.functional.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


def global_batches(count, equal_parts=False):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(11, (count, GLOBAL_BATCH), generator=generator)
    features = torch.randn(count, GLOBAL_BATCH, 7, generator=generator)
    if equal_parts:
        rows = torch.arange(GLOBAL_BATCH) // 3
        tokens, features = tokens[:, rows], features[:, rows]
    return list(zip(tokens, features, (tokens + (features[..., 0] > 0)) % 11, strict=True))


@dataclass(frozen=True)
class Recipe:
    optimizer: str = "SGD"
    options: dict = field(default_factory=dict)
    batches: int = 6
    epochs: int = 2
    accumulate: int = 1
    clip: float | None = None
    clip_by: str | float = 2.0  # "value", or the order of a norm
    one_cycle: bool = False
    batchnorm: bool = False
    equal_parts: bool = False  # of each batch, when it is dealt out to three ranks

    def make_optimizer(self, net):
        # Two groups, out of the model's order.
        params = [p for p in net.parameters() if p.requires_grad][::-1]
        groups = [
            {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0},
            {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.05},
        ]
        defaults = {"lr": 0.1, "momentum": 0.9} if self.optimizer == "SGD" else {"lr": 0.02}
        if self.optimizer == "AdamW":
            # At the default of 1e-8, rounding flips the sign of one tiny gradient into a full-sized update, and a plain
            # bf16 autocast loop ends 2e-2 from the fp32 one. This value also leaves Adam some sense of scale.
            # With the default second beta, fp16 moments underflow, and two plain fp16 loops end as far apart.
            defaults.update(eps=1e-3, betas=(0.9, 0.95))
        return getattr(torch.optim, self.optimizer)(groups, **{**defaults, **self.options})

    def make_scheduler(self, optimizer, steps):
        peaks = [group["lr"] * factor for group, factor in zip(optimizer.param_groups, (1.0, 2.0), strict=True)]
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=steps, div_factor=3)


@dataclass
class Reference:
    start: dict
    end: dict
    optimizer: dict
    # For each batch:
    losses: list
    # For each step that was taken:
    weights: list
    rates: list
    gradients: list
    # `again(**arguments)` runs the same loop with other values of `train`'s `dtype`, `autocast`, `masters`, `parts`.
    again: Callable | None = None

    def overall_error(self, state):
        """The distance from the reference over all tensors, as a share of the distance that training moved them."""
        return distance(state, self.end) / distance(self.start, self.end)

    def errors(self, state):
        """The same for each tensor by itself. It is infinite where an integer or one that did not move differs."""
        assert list(state) == list(self.end)
        noise = RESOLUTION * distance(self.start, self.end)
        return {key: _share(self.start[key], end, state[key], noise) for key, end in self.end.items()}

    def error(self, state):
        """The largest of them all."""
        return max(self.overall_error(state), *self.errors(state).values())


def _share(start, end, found, noise):
    if found.shape != end.shape:
        return math.inf
    if not _is_inexact(end):
        return 0.0 if torch.equal(found, end) else math.inf
    if torch.equal(start, end) and torch.equal(found.to(end.dtype), end):  # a half-precision loop rounds all it has
        return 0.0
    beyond, moved = apart(found, end) - RESOLUTION * apart(end, torch.zeros(())), apart(start, end)
    # Where the true gradient is 0, as for a bias in front of a softmax, rounding alone moves a tensor.
    if beyond <= 0 or (0 < moved <= noise and beyond <= noise):
        return 0.0
    return beyond / moved if moved and math.isfinite(beyond) else math.inf


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def apart(first, second):
    return float((first.to(torch.promote_types(first.dtype, torch.float64)) - second).norm())


def distance(first, second):
    assert list(first) == list(second)
    return math.hypot(*(apart(first[key], second[key]) for key in first if _is_inexact(first[key])))


def between(start, end, again=None):
    """The reference of a run that `train` has not made."""
    return Reference(start, end, {}, [], [], [], [], again)


def snapshot(module):
    return {key: value.detach().cpu().clone() for key, value in module.state_dict().items()}


def clip_by_norm(grads, limit, order):
    """As `clip_grad_norm_`, which would round its factor to the type of half-precision gradients."""
    norm = torch.cat([grad.double().flatten() for grad in grads]).norm(order)
    for grad in grads:
        grad.copy_(grad.double() * min(limit / (norm + 1e-6), 1))


def train(recipe, dtype=torch.float32, skip=(), net=None, before_batch=None, autocast=None, parts=1, masters=None):
    """`skip` lists the steps, counted from 0, whose gradients are thrown away.

    `parts` splits each batch and averages the gradients of the parts. That is the same maths, but rounds differently,
    which matters when the weights themselves are in half precision. `masters` is a type that the fp32 weights are cast
    to for each pass.
    """
    same = {"dtype": dtype, "skip": skip, "before_batch": before_batch, "autocast": autocast, "parts": parts}
    again = partial(_train_a_copy, recipe, copy.deepcopy(net), **same)
    net = (net or Net(recipe.batchnorm)).to(dtype)
    optimizer = recipe.make_optimizer(net)
    windows = math.ceil(recipe.batches / recipe.accumulate)
    scheduler = recipe.make_scheduler(optimizer, windows * recipe.epochs) if recipe.one_cycle else None
    result = Reference(snapshot(net), {}, {}, [], [], [], [], again)
    step, totals = 0, [{} for _ in range(parts)]
    for _ in range(recipe.epochs):
        for index, (tokens, features, labels) in enumerate(global_batches(recipe.batches, recipe.equal_parts), start=1):
            if before_batch:
                before_batch(net, optimizer, len(result.losses))
            params = [p for p in net.parameters() if p.requires_grad]
            result.losses.append(0.0)
            for part, total in enumerate(totals):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    rows = [column[part::parts] for column in (tokens, features.to(masters or dtype), labels)]
                    loss = loss_of(partial(_call_cast, net, masters) if masters else net, rows)
                result.losses[-1] += loss.item() / parts
                for param, grad in zip(params, torch.autograd.grad(loss / recipe.accumulate, params), strict=True):
                    total[param] = total.get(param, 0) + grad
            if index % recipe.accumulate and index < recipe.batches:
                continue
            for param in totals[0]:
                param.grad = sum(total[param] / parts for total in totals)
            totals = [{} for _ in range(parts)]
            if step not in skip:
                result.gradients.append([p.grad.clone() for p in net.parameters() if p.grad is not None])
                if recipe.clip and recipe.clip_by == "value":
                    nn.utils.clip_grad_value_(net.parameters(), recipe.clip)
                elif recipe.clip and dtype.itemsize > 2:
                    nn.utils.clip_grad_norm_(params, recipe.clip, recipe.clip_by)
                elif recipe.clip:
                    clip_by_norm([p.grad for p in params], recipe.clip, recipe.clip_by)
                result.rates.append([group["lr"] for group in optimizer.param_groups])
                optimizer.step()
                result.weights.append(snapshot(net))
                if scheduler:
                    scheduler.step()
            optimizer.zero_grad()
            step += 1
    result.end, result.optimizer = snapshot(net), optimizer.state_dict()
    return result


def _call_cast(net, dtype, *inputs):
    stays = tuple(f"{name}." for name, layer in net.named_modules() if isinstance(layer, nn.BatchNorm1d))
    tensors = (*net.named_parameters(), *net.named_buffers())
    return torch.func.functional_call(
        net, {key: t.to(dtype) for key, t in tensors if not key.startswith(stays)}, inputs
    )


def _train_a_copy(recipe, net, **arguments):
    if recipe.batchnorm:  # parts would change the statistics, and not only the rounding
        arguments["parts"] = 1
    return train(recipe, net=copy.deepcopy(net), **arguments)
