"""The shard view: what ranks hold, and that shared code also serves engines that cut tensors up."""

import pytest
import torch
from torch import nn

from stoke_lightning.checkpoint.optimizer import gather_optimizer_state, load_optimizer_state, parameter_names
from stoke_lightning.core.casting import Casting
from stoke_lightning.core.norms import grad_norm
from stoke_lightning.core.ranks import TorchRanks
from stoke_lightning.core.shards import Shard, ShardView, Span
from tests.support.training import DISTRIBUTED, Model, make_trainer


class Deep(Model):
    def __init__(self):
        super().__init__()
        self.net.hidden.extend(nn.Linear(13, 13) for _ in range(20))

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad])

    def on_before_optimizer_step(self, optimizer):
        self.gradients = sum(p.grad.numel() for p in self.parameters() if p.grad is not None)

    def on_train_end(self):
        state = self.trainer.optimizers[0].state
        self.moments = sum(entry["exp_avg"].numel() for entry in state.values())
        self.moment_types = {entry["exp_avg"].dtype for entry in state.values()}
        view = self.trainer.strategy.engine.view
        self.masters = sum(shard.master.numel() for shard in view if shard.master is not None and shard.trains)


def shares_held(strategy, precision):
    model = Deep()
    make_trainer(strategy, precision, max_steps=2).fit(model)
    assert model.moment_types == {torch.float32}
    total = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return model.masters / total, model.moments / total, model.gradients / total


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_a_rank_holds_its_share_of_masters_state_and_gradients(ranks, strategy, size, precision):
    expected = {"stoke_ddp": (1, 1, 1), "stoke_oss": (1 / size, 1 / size, 1), "stoke_oss_sddp": (1 / size,) * 3}
    for shares in ranks(size)(shares_held, strategy, precision):
        assert shares == pytest.approx(expected[strategy], abs=0.02)


def make_params():
    torch.manual_seed(0)
    params = {name: nn.Parameter(torch.randn(shape)) for name, shape in {"a": (5, 2), "b": (2,), "c": (7,)}.items()}
    for param in params.values():
        param.grad = torch.randn_like(param)
    return params


def cut_into_flat_pieces(params):
    """A view such as an engine with flat shards gives. With 3 ranks, one holds nothing of `b`."""
    ranks, shards = TorchRanks(torch.device("cpu")), []
    for name, param in params.items():
        edges = [param.numel() * index // ranks.size for index in range(ranks.size + 1)]
        spans = tuple(Span(r, edges[r], edges[r + 1]) for r in range(ranks.size) if edges[r] < edges[r + 1])
        part = slice(edges[ranks.rank], edges[ranks.rank + 1])
        piece = nn.Parameter(param.detach().flatten()[part].clone())
        piece.grad = param.grad.flatten()[part].clone()
        master = piece if piece.numel() else None
        shards.append(Shard(name, param.shape, param.dtype, param, piece, master, spans, part.start, trains=True))
    return ShardView(shards, ranks, Casting(), whole_gradients=False)


def resume_on_flat_pieces(weights, saved):
    params = make_params()
    for name, param in params.items():
        param.data = weights[name]
    view = cut_into_flat_pieces(params)
    optimizer = torch.optim.AdamW(params.values(), lr=0.1)
    load_optimizer_state(view, optimizer, saved, parameter_names(view, optimizer))
    with view.on_masters(optimizer):
        optimizer.step()
    weights = {shard.name: view.gather(shard, shard.master, shard.dtype) for shard in view}
    return weights, gather_optimizer_state(view, optimizer), grad_norm(view, list(view), 2.0)


def test_load_step_norm_and_gather_on_tensors_that_are_cut_up(ranks):
    params = make_params()
    optimizer = torch.optim.AdamW(params.values(), lr=0.1)
    optimizer.step()
    results = ranks(3)(resume_on_flat_pieces, {n: p.detach() for n, p in params.items()}, optimizer.state_dict())
    optimizer.step()
    for weights, _, norm in results:
        torch.testing.assert_close(weights, {name: param.detach() for name, param in params.items()})
        torch.testing.assert_close(norm, torch.cat([param.grad.flatten() for param in params.values()]).norm())
    torch.testing.assert_close(results[0][1]["state"], optimizer.state_dict()["state"])
