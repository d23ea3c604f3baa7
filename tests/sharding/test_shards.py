"""The shard view: what ranks hold."""

import pytest
import torch
from torch import nn

from tests.support.training import DISTRIBUTED, SHARDED, SHARDED_WEIGHTS, Model, held_of, make_trainer


class Deep(Model):
    def __init__(self):
        super().__init__()
        self.net.hidden.extend(nn.Linear(13, 13) for _ in range(20))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad])

    def on_before_optimizer_step(self, optimizer):
        self.gradients = sum(held_of(p.grad).numel() for p in self.parameters() if p.grad is not None)

    def on_train_end(self):
        self.weights = sum(held_of(p).numel() for p in self.parameters() if p.requires_grad)
        state = self.trainer.optimizers[0].state
        self.moments = sum(held_of(entry["exp_avg"]).numel() for entry in state.values())
        self.moment_types = {entry["exp_avg"].dtype for entry in state.values()}
        view = self.trainer.strategy.engine.view
        self.masters = sum(shard.master.numel() for shard in view if shard.master is not None and shard.trains)


def shares_held(strategy, precision):
    model = Deep()
    make_trainer(strategy, precision, max_steps=2).fit(model)
    assert model.moment_types == {torch.float32}
    total = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return model.masters / total, model.moments / total, model.gradients / total, model.weights / total


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_a_rank_holds_its_share_of_masters_state_gradients_and_weights(ranks, strategy, size, precision):
    state = 1 / size if strategy in SHARDED else 1
    expected = (state, state, 1 if strategy == "stoke_oss" else state, 1 / size if strategy in SHARDED_WEIGHTS else 1)
    for shares in ranks(size)(shares_held, strategy, precision):
        assert shares == pytest.approx(expected, abs=0.02)
