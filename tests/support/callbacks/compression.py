"""A run with compressed weights, and its plain loop."""

import pytest
import torch

import stoke_lightning as stoke
from stoke_lightning.callbacks import WeightCompression
from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot
from tests.support.training import Model, assert_identical, assert_matches, make_trainer

RECIPE = Recipe(batches=4, accumulate=2, clip=0.5)
# Blocks of 10 straddle rows and ranks. The head is tied.
PLAN = {"hidden.0.weight": ("int4", 10), "hidden.2.weight": ("int4", 10), "embedding.weight": ("fp8_e4m3", 13)}


def compressors():
    return [WeightCompression("INT4", "*hidden*weight", block_size="10"), WeightCompression("fp8_e4m3", "*head.weight")]


def low(weight, format, size):
    blocks = []
    for block in weight.detach().flatten().split(size):
        if format.startswith("int"):
            scale = block.abs().max() / (2 ** (int(format[3:]) - 1) - 1)
            blocks.append((block / scale).round() * scale)
        else:
            dtype = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}[format]
            scale = block.abs().max() / torch.finfo(dtype).max
            blocks.append((block / scale).to(dtype).float() * scale)
    return torch.cat(blocks).view(weight.shape)


def through(net, plan):
    """The net as a function, on low-bit weights whose gradients go to the real ones."""
    params = dict(net.named_parameters())
    used = {name: low(params[name], *how) + (params[name] - params[name].detach()) for name, how in plan.items()}
    return lambda *args: torch.func.functional_call(net, used, args)


def plain():
    net = Net()
    start, optimizer = snapshot(net), RECIPE.make_optimizer(net)
    for index, batch in enumerate(global_batches(4) * 2):
        (loss_of(through(net, PLAN), batch) / 2).backward()
        if index % 2:
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    validated = loss_of(through(net, PLAN), global_batches(1)[0]).item()
    return between(start, snapshot(net)), validated


class LooksInValidation(Model):
    def on_validation_epoch_start(self):
        with stoke.full_weights(self):
            self.seen = snapshot(self.net)
        if self.path:
            self.trainer.save_checkpoint(self.path)


def compress(strategy, precision=None, path=None, resume=None, **arguments):
    model, callbacks = LooksInValidation(RECIPE, seed=5 if resume else 0), compressors()
    model.path = path
    trainer = make_trainer(strategy, precision, RECIPE, callbacks=callbacks, **arguments)
    trainer.fit(model, ckpt_path=resume)
    losses = [float(trainer.callback_metrics["val_loss"]), trainer.test(model, verbose=False)[0]["test_loss"]]
    return snapshot(model.net), model.seen, losses, callbacks[0].compressed_state_dict(model)


def assert_as_plain(results):
    reference, loss = plain()
    assert_matches(reference, [state for state, *_ in results])
    for state, seen, losses, compressed in results:
        assert_identical(state, seen)
        assert losses == pytest.approx([loss, loss], rel=1e-5)
        torch.testing.assert_close(compressed["net.hidden.0.weight"], low(reference.end["hidden.0.weight"], "int4", 10))
