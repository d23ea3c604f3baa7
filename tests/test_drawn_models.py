"""Models and recipes that are drawn from a seed, against a plain loop. `DRAWS=100 make test` draws more."""

import os
import random

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import Reference, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import STRATEGIES, assert_matches, make_trainer

DRAWS = int(os.environ.get("DRAWS", 4))


class Draw:
    def __init__(self, seed):
        pick = random.Random(seed)
        torch.manual_seed(seed)
        width = pick.choice([1, 2, 3, 5, 8, 13])
        blocks = []
        for inner in [pick.choice([1, 2, 7, 16]) for _ in range(pick.randint(1, 4))]:
            blocks.append(nn.Sequential(nn.Linear(width, inner, pick.random() < 0.7), nn.Tanh()))
            blocks[-1].append(nn.Linear(inner, width, pick.random() < 0.7))
        first, last = nn.Linear(width, width), nn.Linear(width, width)
        if pick.random() < 0.5:
            last.weight = first.weight
        if pick.random() < 0.3:
            blocks.append(pick.choice(blocks))
        self.net = nn.Sequential(first, nn.Sequential(*blocks), last)
        for param in self.net.parameters():
            param.requires_grad_(param is last.bias or pick.random() < 0.75)
        params = [param for param in self.net.parameters() if param.requires_grad]
        pick.shuffle(params)
        count = pick.randint(1, min(3, len(params)))
        options = [{"lr": pick.choice([0.01, 0.03]), "weight_decay": pick.choice([0, 0.1])} for _ in range(count)]
        self.groups = [{"params": params[number::count], **its} for number, its in enumerate(options)]
        self.adam, self.weighted = pick.random() < 0.5, pick.random() < 0.4
        self.window, self.clip = pick.randint(1, 4), pick.choice([None, None, 0.05, 1.0])
        self.by_value = self.clip is not None and pick.random() < 0.3
        # For each of two ranks, its batches. They differ in number, and if they have weights, in size.
        self.batches = [
            [torch.randn(2, pick.randint(1, 5) if self.weighted else 3, width) for _ in range(pick.randint(2, 7))]
            for _ in range(2)
        ]
        self.joined = [torch.cat(pair, 1) for pair in zip(*self.batches, strict=False)]

    def optimizer(self):
        return torch.optim.AdamW(self.groups, eps=1e-3) if self.adam else torch.optim.SGD(self.groups, momentum=0.9)


def plain(seed):
    draw = Draw(seed)
    result, optimizer = Reference(snapshot(draw.net), {}, {}, [], [], [], []), draw.optimizer()
    for start in [*range(0, len(draw.joined), draw.window)] * 2:
        window = draw.joined[start : start + draw.window]
        inputs, targets = torch.cat(window, 1)
        optimizer.zero_grad()
        share = 1 if draw.weighted else len(window) / draw.window
        (nn.functional.mse_loss(draw.net(inputs), targets) * share).backward()
        if draw.clip:
            (nn.utils.clip_grad_value_ if draw.by_value else nn.utils.clip_grad_norm_)(draw.net.parameters(), draw.clip)
        optimizer.step()
    result.end = snapshot(draw.net)
    return result


class Drawn(L.LightningModule):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.net = draw, draw.net

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        return {"loss": loss, "loss_weight": batch.shape[1]} if self.draw.weighted else loss

    def configure_optimizers(self):
        return self.draw.optimizer()


def fit_drawn(strategy, seed):
    draw = Draw(seed)
    clipping = {"gradient_clip_val": draw.clip, "gradient_clip_algorithm": "value" if draw.by_value else None}
    batches = draw.joined if world_size() == 1 else draw.batches[rank()]
    make_trainer(strategy, accumulate_grad_batches=draw.window, **clipping).fit(Drawn(draw), DataLoader(batches, None))
    return snapshot(draw.net)


@pytest.mark.filterwarnings("ignore:Ranks have different numbers of batches")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_drawn_models_reach_the_plain_loops_weights(run, strategy):
    first = 1000 * STRATEGIES.index(strategy)
    for seed in range(first, first + DRAWS):
        print(f"seed {seed}")
        assert_matches(plain(seed), run(fit_drawn, strategy, seed))
