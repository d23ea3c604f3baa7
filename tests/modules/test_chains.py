"""Default units for blocks that lie in a `ModuleDict`."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stoke_lightning.engines.units.choice import choose_blocks
from tests.support.models.matrices import Block
from tests.support.oracle import between, global_batches, snapshot
from tests.support.ranks import rank
from tests.support.training import SHARDED_WEIGHTS, assert_matches, make_trainer, my_batches


class Numbered(nn.Module):
    def __init__(self, member=lambda: Block(7, 9)):
        super().__init__()
        self.layers = nn.ModuleDict({str(index): member() for index in range(3)})


class Titan(Numbered):
    def forward(self, rows):
        for layer in self.layers.values():
            rows = layer(rows)
        return rows


class Residual(Numbered):
    @torch.enable_grad()
    def forward(self, rows):
        with torch.autocast("cpu", enabled=False):
            for _, (_, layer) in enumerate(self.layers.items()):
                rows = rows + checkpoint(layer, rows, use_reentrant=False)
        return rows


class ByKey(Numbered):
    def forward(self, rows, key):
        return self.layers[key](rows)


class Skipping(Numbered):
    def forward(self, rows, key):
        for name, layer in self.layers.items():
            if name != key:
                continue
            rows = layer(rows)
        return rows


class Choosing(Numbered):
    def forward(self, rows, key):
        for name, layer in self.layers.items():
            if name == key:
                rows = layer(rows)
        return rows


class Heads(Numbered):
    def forward(self, rows, key):
        results = {}
        for name, layer in self.layers.items():
            results[name] = layer(rows)
        return results[key]


class Towers(ByKey):
    def __init__(self):
        super().__init__(Titan)


class Branching(Numbered):
    def forward(self, rows, key):
        if key == "0":
            for layer in self.layers.values():
                rows = layer(rows)
        return rows


ALTERNATIVES = [ByKey, Skipping, Choosing, Heads, Towers, Branching]


@pytest.mark.parametrize("kind", [Titan, Residual])
def test_members_that_all_run_in_turn_are_units(kind):
    net = kind()
    assert choose_blocks(net, None) == [*net.layers.values()]


@pytest.mark.parametrize("kind", ALTERNATIVES)
def test_numbered_alternatives_are_not(kind):
    assert choose_blocks(kind(), None) == []


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.choices = Titan(), nn.ModuleDict({kind.__name__: kind() for kind in ALTERNATIVES})

    def loss(self, rows, part):
        rows = self.trunk(rows)
        return sum(choice(rows, str(part)) for choice in self.choices.values()).square().mean()

    def training_step(self, batch):
        self.units = [unit.name for unit in self.trainer.strategy.engine.units]
        return self.loss(batch[1], rank())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def fit(strategy):
    make_trainer(strategy, max_epochs=1).fit(model := Model(), my_batches(3))
    return snapshot(model), model.units


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_a_dict_of_layers_beside_alternatives_that_ranks_call_differently(run, strategy):
    plain = Model()
    start, optimizer = snapshot(plain), plain.configure_optimizers()
    for _, rows, _ in global_batches(3):
        (sum(plain.loss(rows[part::2], part) for part in range(2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    states, units = zip(*run(fit, strategy), strict=True)
    assert units[0] == ["", "trunk.layers.0", "trunk.layers.1", "trunk.layers.2"]
    assert_matches(between(start, snapshot(plain)), states)
