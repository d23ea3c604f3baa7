"""Modules as people write them, and their comparison with one process under Lightning's own strategy."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import FP32, GLOBAL_BATCH, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import make_trainer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out, self.gain = nn.Linear(5, 7), nn.Linear(7, 5), nn.Parameter(torch.tensor(0.8))

    def encode(self, rows):
        return self.fc(rows).tanh()

    def forward(self, rows):
        return rows + self.out(self.encode(rows)) * self.gain


class Small(nn.Module):
    """Odd sizes and 0-d parameters, in the root and in blocks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.blocks = nn.Linear(3, 5), nn.ModuleList(Block() for _ in range(3))
        self.head, self.scale = nn.Linear(5, 1), nn.Parameter(torch.tensor(0.1))

    def forward(self, rows):
        hidden = self.first(rows)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden) * self.scale.exp()


def batches(count):
    rows = torch.randn(count, GLOBAL_BATCH, 3, generator=torch.Generator().manual_seed(2))
    return DataLoader([batch[rank() :: world_size()] for batch in rows], batch_size=None)


PROBE = torch.linspace(-1, 1, 6).view(2, 3)


class User(L.LightningModule):
    """What a subclass passes to `see` must be the same as in one process, on each rank that gets there."""

    # Arguments of the Trainer.
    arguments = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.net, self.seen = Small(), {}

    def see(self, name, value):
        self.seen[name, self.global_step, sum(key[0] == name for key in self.seen)] = value

    def loss(self, rows, net=None):
        return ((net or self.net)(rows) - rows.prod(1, keepdim=True) - 1).square().mean()

    def training_step(self, rows):
        return self.loss(rows)

    def train_dataloader(self):
        return batches(4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.9, weight_decay=0.01)


def fit_user(strategy, kind, precision=None, settings=None, ckpt_path=None, **arguments):
    """The weights before and after, and what the module has seen."""
    module = kind()
    start = snapshot(module)
    arguments = {"num_sanity_val_steps": 0, **module.arguments, **arguments}
    make_trainer(strategy, precision, settings=settings, **arguments).fit(module, ckpt_path=ckpt_path)
    return start, snapshot(module), {key: _on_host(value) for key, value in module.seen.items()}


def _on_host(value):
    if isinstance(value, dict):
        return {key: _on_host(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    assert not torch.is_tensor(value) or type(value) in (torch.Tensor, nn.Parameter)
    return value.detach().cpu() if torch.is_tensor(value) else value


def assert_as_in_one_process(results, reference, tolerance=FP32):
    """Each tensor, as a share of the distance that training has moved it."""
    start, end, seen = reference
    assert results[0][2].keys() == seen.keys()
    for _, state, its_seen in results:
        assert state.keys() == end.keys()
        for key, value in end.items():
            before = start.get(key, torch.zeros_like(value)).double()
            allowed = tolerance * (value - before).norm() + 2**-22 * value.double().norm()  # and fp32's own rounding
            assert (state[key].double() - value).norm() <= allowed, key
        for key, value in its_seen.items():
            torch.testing.assert_close(value, seen[key], rtol=tolerance, atol=tolerance / 10, msg=f"{key}: {{}}".format)
