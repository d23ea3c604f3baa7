"""Weight-decay groups and tied names."""

import pytest
import torch

from stoke_lightning.optim.param_groups import duplicate_params_map, group_optimizer_params
from tests.support.oracle import Net, Recipe, train
from tests.support.training import Model, assert_matches, fit

TIED = {"embedding.weight", "head.weight"}


def names(net, groups):
    known = {param: name for name, param in net.named_parameters()}
    return [(group["weight_decay"], [known[param] for param in group["params"]]) for group in groups]


@pytest.mark.parametrize("given", [lambda net: net, Net.named_parameters, lambda net: dict(net.named_parameters())])
def test_groups_hold_each_trainable_parameter_once_in_the_models_order(given):
    net = Net()
    assert names(net, group_optimizer_params(given(net), ["*.bias", "norm.*"], "1e-2")) == [
        (0.01, ["embedding.weight", "features.weight", "hidden.0.weight", "hidden.2.weight"]),
        (0.0, ["features.bias", "norm.weight", "norm.bias", "hidden.2.bias", "head.bias"]),
    ]


@pytest.mark.parametrize("name", sorted(TIED))
def test_either_name_exempts_a_tied_weight(name):
    net = Net()
    (_, decaying), exempt = names(net, group_optimizer_params(net, name, 0.1))
    assert exempt == (0.0, ["embedding.weight"]) and "embedding.weight" not in decaying


def test_a_frozen_parameter_may_be_named_and_is_grouped_only_on_request():
    net = Net()
    assert [rate for rate, _ in names(net, group_optimizer_params(net, "hidden.0.bias", 0.1))] == [0.1]
    groups = group_optimizer_params(net, "hidden.0.bias", 0.1, include_frozen="true")
    assert names(net, groups)[1] == (0.0, ["hidden.0.bias"])


def test_names_are_those_of_the_uncompiled_model():
    net = Net()
    net.head = torch.compile(net.head, backend="eager")
    assert group_optimizer_params(net, "head.bias", 0.1)[1]["params"][0] is net.head.bias
    assert duplicate_params_map(net) == dict.fromkeys(TIED, TIED)


def test_bad_input():
    with pytest.raises(ValueError, match=r"'bias' in `no_decay_layers` matches nothing.*head\.weight, head\.bias"):
        group_optimizer_params(Net(), ["norm.*", "bias"], 0.1)
    with pytest.raises(TypeError, match="named_parameters"):
        group_optimizer_params(Net().parameters(), "*.bias", 0.1)
    with pytest.raises(ValueError, match=r"weight_decay_rate=-0\.1"):
        group_optimizer_params(Net(), "*.bias", -0.1)
    with pytest.raises(ValueError, match="are frozen"):
        group_optimizer_params(Net().requires_grad_(False), "*.bias", 0.1)
    with pytest.raises(TypeError, match="takes a module"):
        duplicate_params_map(Net().state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_duplicates_include_buffers_and_modules_that_are_used_twice(device):
    with torch.device(device):
        norm = torch.nn.BatchNorm1d(2, track_running_stats=False)
        net = torch.nn.Sequential(norm, torch.nn.Linear(2, 2), norm)
        net.register_buffer("mask", torch.ones(2))
        net[1].register_buffer("mask", net.mask)
    sets = [{"0.weight", "2.weight"}, {"0.bias", "2.bias"}, {"mask", "1.mask"}]
    assert duplicate_params_map(net) == {name: tied for tied in sets for name in tied}
    assert duplicate_params_map(net[1]) == {}


class Grouped(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(group_optimizer_params(self.net, ["*.bias", "norm.*"], 0.05), lr=0.1, momentum=0.9)

    def on_train_batch_end(self, *_):
        assert duplicate_params_map(self.net) == dict.fromkeys(TIED, TIED)


def test_the_groups_train_a_sharded_model_as_the_oracles_own_do(run):
    assert_matches(train(Recipe()), run(fit, "stoke_fsdp", model=Grouped))
