"""Modules with two optimizers, for callbacks that follow each step."""

import lightning as L
import torch

from tests.support.models import gan as manual
from tests.support.oracle import Recipe
from tests.support.training import Model, make_trainer


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.gan = False, manual.make_gan()

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), (manual.generator_loss, manual.critic_loss), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss(self.gan, batch[1]))
            self.clip_gradients(optimizer, 1e-6, "norm")
            optimizer.step()

    def configure_optimizers(self):
        return manual.make_optimizers(self.gan)

    def train_dataloader(self):
        return Model(Recipe(batches=1)).train_dataloader()


class StepsTwo(Model):
    """One backward. With `clips`, both optimizers clip before either steps. With `plain`, the second is unwrapped."""

    def __init__(self, clips, plain):
        super().__init__(Recipe(batches=3))
        self.automatic_optimization, self.clips, self.plain = False, clips, plain

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net.features, self.net.hidden)]

    def training_step(self, batch):
        first, second = self.optimizers()
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        for optimizer in (first, second) if self.clips else ():
            self.clip_gradients(optimizer, 1e9, "norm")
        first.step()
        (second.optimizer if self.plain else second).step()


def step_two(callbacks, clips=False, plain=False):
    make_trainer("stoke_single", callbacks=callbacks).fit(StepsTwo(clips, plain))
