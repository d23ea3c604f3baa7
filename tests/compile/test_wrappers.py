"""`torch.compile`. The `aot_eager` backend traces forward and backward as the default does, with no C++ compiler."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

from stoke_lightning.callbacks import WeightEMA
from stoke_lightning.modules.names import with_plain_keys
from tests.support.oracle import Recipe, snapshot, train
from tests.support.training import STRATEGIES, Model, assert_identical, assert_matches, make_trainer

RECIPE = Recipe("AdamW", accumulate=2, batches=4)


def compiled(module):
    return torch.compile(module, backend="aot_eager")


class Part(Model):
    def __init__(self, recipe=RECIPE):
        super().__init__(recipe)
        self.net.hidden = compiled(self.net.hidden)


def build(kind):
    """The module to train, and the one that has its weights."""
    module = (Part if kind == "part" else Model)(RECIPE)
    if kind == "network":
        module.net = compiled(module.net)
    return compiled(module) if kind == "whole" else module, module


def switch(strategy, first, second, path):
    """One epoch as `first`, and one as `second`."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters["stats"]
    before = counters["unique_graphs"]
    trainer = make_trainer(strategy, None, RECIPE, max_epochs=1, callbacks=[WeightEMA(0.5)], limit_val_batches=0)
    trainer.fit(build(first)[0])
    trainer.save_checkpoint(path)
    given, module = build(second)
    make_trainer(strategy, None, RECIPE, callbacks=[ema := WeightEMA(0.5)]).fit(given, ckpt_path=path)
    assert counters["unique_graphs"] > before
    assert ema.updates == 4
    module.load_state_dict(ema.averaged_state_dict(module) | module.state_dict())
    return dict(with_plain_keys(snapshot(module.net)))


def slow(*values):
    return pytest.param(*values, marks=(pytest.mark.slow, pytest.mark.always))


@pytest.mark.parametrize(
    ("strategy", "first", "second"),
    [
        pytest.param("stoke_ddp", "part", "whole", marks=pytest.mark.always),
        pytest.param("stoke_fsdp", "plain", "network", marks=pytest.mark.always),
        *(slow(strategy, "part", "whole") for strategy in STRATEGIES if strategy != "stoke_ddp"),
        *(slow(strategy, "plain", "network") for strategy in ("stoke_single", "stoke_ddp")),
    ],
)
def test_compiling_changes_neither_the_weights_nor_the_checkpoint(run, strategy, first, second, tmp_path):
    assert_matches(train(RECIPE), run(switch, strategy, first, second, tmp_path / "a.ckpt"))
    saved = torch.load(tmp_path / "a.ckpt")
    assert list(saved["state_dict"]) == list(Model().state_dict())
    assert "_orig_mod" not in repr([saved["stoke"]["optimizer_parameters"], saved["stoke"]["weight_ema"]])


def test_load_from_checkpoint_fills_a_compiled_part_and_a_stock_file_loses_its_prefix(tmp_path):
    for strategy in ("stoke_single", "auto"):
        trainer = make_trainer(strategy, max_epochs=0)
        trainer.fit(source := Part())
        torch.nn.init.normal_(source.net.hidden._orig_mod[0].weight)
        trainer.save_checkpoint(path := tmp_path / f"{strategy}.ckpt")
        assert_identical(snapshot(source), snapshot(Part.load_from_checkpoint(path)))
        make_trainer("stoke_single").validate(plain := Model(), ckpt_path=path, verbose=False)
        assert_identical(source.net.hidden._orig_mod[0].weight, plain.net.hidden[0].weight)
    assert "load_state_dict" not in vars(Part)


def test_lightnings_average_of_a_compiled_part_resumes(tmp_path):
    def fit(epochs, path=None):
        callbacks = [WeightAveraging(), ModelCheckpoint(tmp_path, str(epochs))]
        trainer = make_trainer("stoke_single", max_epochs=epochs, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(module := Part(), ckpt_path=path)
        return snapshot(module)

    fit(1)
    assert list(torch.load(tmp_path / "1.ckpt")["state_dict"]) == list(Model().state_dict())
    assert_identical(fit(2, tmp_path / "1.ckpt"), fit(2))
