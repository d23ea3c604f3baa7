import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.oracle import Recipe, train
from tests.support.training import STRATEGIES, Model, assert_matches, fit, make_trainer


def kernel_used(strategy, options, settings):
    fused, trainer = set(), make_trainer(strategy, settings=settings, max_steps=2)
    with register_optimizer_step_post_hook(lambda optimizer, *_: fused.add(optimizer.param_groups[0]["fused"])):
        trainer.fit(Model(Recipe("AdamW", options)))
    return fused, trainer.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize(
    ("options", "settings", "during", "after"),
    [
        ({}, {}, True, None),
        ({}, {"fuse_optimizer": False}, None, None),
        ({"foreach": True}, {}, None, None),
        ({"fused": False}, {}, False, False),
    ],
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_adamw_is_fused_unless_the_user_chose(run, strategy, options, settings, during, after):
    assert run(kernel_used, strategy, options, settings)[0] == ({during}, after)


class TransposesAGradient(Model):
    def on_before_optimizer_step(self, optimizer):
        weight = self.net.features.weight
        weight.grad = weight.grad.T.contiguous().T


def test_a_gradient_in_another_layout():
    recipe = Recipe("AdamW")
    assert_matches(train(recipe), [fit("stoke_single", None, recipe, TransposesAGradient)])
