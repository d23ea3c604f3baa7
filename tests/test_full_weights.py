"""`full_weights`, under every strategy."""

import copy
import pickle

import pytest
import torch

from stoke_lightning import full_weights
from stoke_lightning.callbacks import WeightEMA
from tests.support.callbacks.weight_ema import averaged
from tests.support.oracle import Net, Recipe, global_batches, snapshot, train
from tests.support.ranks import rank
from tests.support.training import STRATEGIES, Model, assert_identical, assert_matches, fit, make_trainer


class Looks(Model):
    """In the middle of a window, where gradients wait, and in the middle of validation."""

    def look(self, key, **arguments):
        with full_weights(self.net, **arguments):
            assert self.dtype == torch.float32 and self.net.head.weight is self.net.embedding.weight
            vars(self).setdefault("seen", {})[key] = snapshot(self.net)
            if rank() == 0:  # alone, and as a plain fp32 module
                twin, batch = Net(), global_batches(1)[0][:2]
                twin.load_state_dict(self.net.state_dict())
                for same in (self.net, copy.deepcopy(self.net), pickle.loads(pickle.dumps(self.net))):
                    assert torch.equal(same(*batch), twin(*batch))

    def on_after_backward(self):
        if self.global_step == 5:
            self.look("master")
            self.look("average", ema=True)

    def validation_step(self, batch):
        self.look("validation")
        super().validation_step(batch)


def look(strategy, precision):
    recipe = Recipe(accumulate=2)
    model = Looks(recipe)
    make_trainer(strategy, precision, recipe, callbacks=[WeightEMA(0.5)]).fit(model)
    with full_weights(model, ema=True):
        after = snapshot(model.net)
    return model.seen["master"], model.seen["average"], model.seen["validation"], after, snapshot(model.net)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_shows_the_masters_or_the_average_and_leaves_training_alone(run, strategy, precision):
    masters, averages, validated, after, final = zip(*run(look, strategy, precision), strict=True)
    reference, early = train(Recipe(accumulate=2)), train(Recipe(accumulate=2), skip={5})
    assert_matches(early, masters, precision)
    assert_matches(averaged(early, [0] + [0.5] * 4), averages, precision)
    assert_matches(averaged(reference, [0] + [0.5] * 5), after, precision)
    assert_identical(*validated, *after)
    assert_matches(reference, final, precision)
    assert not torch.equal(masters[0]["head.bias"], masters[0]["head.bias"].half().float())


def shrink(net, optimizer, batch):
    if batch == 3:
        for param in (net.hidden[0].weight, net.hidden[0].bias, net.head.weight):
            param.data[0] *= 0.5


class Edits(Model):
    def on_train_batch_start(self, *_):
        with full_weights(self), full_weights(self.net):
            shrink(self.net, None, self.global_step)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_changes_are_kept(run, strategy, precision):
    assert_matches(train(Recipe(), before_batch=shrink), run(fit, strategy, precision, model=Edits), precision)


def test_without_a_run_it_changes_nothing_and_has_no_average():
    model = Model()
    with full_weights(model):
        assert_identical(snapshot(model.net), snapshot(Net()))
    with pytest.raises(ValueError, match="WeightEMA"), full_weights(model, ema=True):
        pass
