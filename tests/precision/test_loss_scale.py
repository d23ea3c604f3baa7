import math

import pytest
from lightning.pytorch.loggers import CSVLogger

from stoke_lightning import StokeAMPPrecision, StokeApexPrecision, StokeDeepSpeedPrecision
from tests.support.logs import logged
from tests.support.oracle import Recipe
from tests.support.training import Model, make_trainer


class Overflows(Model):
    def __init__(self, steps):
        super().__init__(Recipe(epochs=1))
        self.steps, self.scales = steps, []

    def training_step(self, batch, index):
        # Small enough for any scale here not to overflow by itself.
        return super().training_step(batch) * (math.inf if index in self.steps else 1e-6)

    def on_train_batch_end(self, *_):
        self.scales.append(self.trainer.scaler.get_scale())


@pytest.mark.parametrize(
    ("precision", "overflows", "scales"),
    [
        (StokeAMPPrecision(), {1}, [65536, 32768, 32768, 32768, 32768, 32768]),
        (StokeAMPPrecision(init_scale=8, growth_interval=2, growth_factor=4), {2}, [8, 32, 16, 16, 64, 64]),
        (StokeAMPPrecision(init_scale="64", backoff_factor="2.5e-1", min_scale=2), {0, 1, 2}, [16, 4, 2, 2, 2, 2]),
        (StokeAMPPrecision(init_scale=8, growth_interval=1, max_scale=40), (), [16, 32, 40, 40, 40, 40]),
        (StokeAMPPrecision(static_scale=8), {1}, [8] * 6),
        (StokeApexPrecision(min_loss_scale=2**14), {0, 1, 2}, [32768, 16384, 16384, 16384, 16384, 16384]),
        (StokeApexPrecision(max_loss_scale=256), {3}, [256, 256, 256, 128, 128, 128]),
        (StokeDeepSpeedPrecision(initial_scale_power=3, min_loss_scale=2), {0, 1, 2}, [4, 2, 2, 2, 2, 2]),
        (StokeDeepSpeedPrecision(initial_scale_power=3, hysteresis=2), {0, 2, 3}, [8, 8, 4, 2, 2, 2]),
        (
            StokeDeepSpeedPrecision(initial_scale_power=3, hysteresis=2, loss_scale_window=2),
            {0, 3, 4},
            [8, 8, 16, 16, 8, 8],
        ),
        (StokeDeepSpeedPrecision(loss_scale="1e2"), {1}, [100] * 6),
    ],
)
def test_the_scale_follows_its_settings(precision, overflows, scales):
    model = Overflows(overflows)
    make_trainer("stoke_single", precision, model.recipe).fit(model)
    assert model.scales == scales
    assert all(param.isfinite().all() for param in model.parameters())


def test_apex_defaults():
    scaler = StokeApexPrecision().scaler
    assert (scaler.get_scale(), scaler.growth_interval, scaler.max_scale) == (2**16, 2000, 2**24)


@pytest.mark.parametrize("precision", [StokeAMPPrecision, StokeApexPrecision])
def test_the_scale_is_logged_when_asked(precision, tmp_path):
    model, logger = Overflows({2}), CSVLogger(tmp_path)
    make_trainer("stoke_single", precision(log_scale=True), model.recipe, logger=logger, log_every_n_steps=2).fit(model)
    assert logged(logger.log_dir, "loss_scale") == {1: 65536, 3: 32768, 5: 32768}
