"""A fit on the accelerator of tests/gpu."""

from tests.support.gpu import GPUs
from tests.support.oracle import snapshot
from tests.support.ranks import world_size
from tests.support.training import (
    CLASSES,
    Model,
    make_trainer,
)


def fit_on_gpu(strategy, precision, recipe, callbacks=(), path=None, settings=None, model=Model):
    model = model(recipe)
    trainer = make_trainer(strategy, precision, recipe, settings, accelerator=GPUs(), callbacks=list(callbacks))
    assert isinstance(trainer.strategy, CLASSES[strategy]) and trainer.world_size == world_size()
    trainer.fit(model, ckpt_path=path)
    return snapshot(model.net)
