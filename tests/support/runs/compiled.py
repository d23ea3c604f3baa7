"""A model of equal blocks for the oracle's loop, and what `torch.compile` does in a run."""

from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch._dynamo.utils import counters

from tests.support.oracle import Recipe, snapshot
from tests.support.training import Model, make_trainer

# A matrix that is thinner is never gathered in half precision.
WIDTH = 64
# The second epoch follows a validation, and the ranks pool what they have seen of autocast after steps 1, 2, 4 and 8.
RECIPE = Recipe(options={"lr": 0.03}, batches=5)
AOT_EAGER = {"backend": "aot_eager"}


class Block(nn.Module):
    """Its buffer stays fp32 beside half-precision weights, and meets one in a product."""

    def __init__(self, hidden=WIDTH + 1):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.register_buffer("shift", torch.randn(hidden) / 7)

    def forward(self, rows):
        hidden = self.up(self.norm(rows)).tanh() + self.shift
        return rows + nn.functional.linear(hidden, self.down.weight, self.down.bias).to(rows.dtype) / 4


class Tower(nn.Module):
    """It has more blocks than torch compiles one function for."""

    def __init__(self, depth=12, block=lambda _: Block()):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.features = nn.Embedding(11, WIDTH), nn.Linear(7, WIDTH)
        self.blocks = nn.ModuleList(block(number) for number in range(depth))
        self.head = nn.Linear(WIDTH, 11)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens, features):
        rows = self.embedding(tokens) + self.features(features)
        for block in self.blocks:
            rows = block(rows)
        return self.head(rows)


def model_of(net, recipe=RECIPE, cls=Model):
    model = cls(recipe)
    model.net = net
    return model


class Graphs(L.Callback):
    """Counts the graphs that are compiled in each training batch, and from then to the next one."""

    def __init__(self):
        torch.compiler.reset()
        counters.clear()
        self.in_batches, self._before = [], 0

    @property
    def total(self):
        return counters["stats"]["unique_graphs"]

    @property
    def breaks(self):
        return [*counters["graph_break"], *counters["unimplemented"]]

    def on_train_batch_start(self, *_):
        self._before = self.total

    def on_train_batch_end(self, *_):
        self.in_batches.append(self.total - self._before)


@dataclass
class Compiled:
    weights: dict
    in_batches: list
    total: int
    breaks: list


def fit_compiled(strategy, precision=None, settings=None, net=Tower, recipe=RECIPE, callbacks=(), **arguments):
    model, graphs = model_of(net(), recipe), Graphs()
    settings = {"compile": True, **(settings or {})} if isinstance(strategy, str) else None
    make_trainer(strategy, precision, recipe, settings, callbacks=[graphs, *callbacks], **arguments).fit(model)
    return Compiled(snapshot(model.net), graphs.in_batches, graphs.total, graphs.breaks)
