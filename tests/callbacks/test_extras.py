from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from stoke_lightning.callbacks import CheckpointExtras
from tests.support.ranks import rank
from tests.support.training import Model, make_trainer


def save(strategy, extras, path):
    trainer = make_trainer(strategy, max_epochs=1, callbacks=[CheckpointExtras(extras)])
    trainer.fit(Model())
    trainer.save_checkpoint(path)


def load(strategy, path):
    received = []
    callback = CheckpointExtras({}, on_load=received.append)
    make_trainer(strategy, callbacks=[callback]).validate(Model(), ckpt_path=path, verbose=False)
    assert received == [callback.loaded]
    return callback.loaded


EXTRAS = {
    "text": "é",
    3: [None, True, 2**70, 1e-3, 1j, b"x", (), {"a"}],
    "torch": {"size": torch.Size([2]), "type": torch.half, "device": torch.device("cpu"), "one": torch.ones(())},
}


def make_extras():
    return EXTRAS if rank() == 0 else {"from": "another rank"}


@pytest.mark.parametrize("extras", [EXTRAS, make_extras])
@pytest.mark.parametrize("writer", ["stoke_oss_sddp", "ddp"])
def test_extras_come_back_on_every_rank(run, writer, extras, tmp_path):
    run(save, writer, extras, tmp_path / "a.ckpt")
    assert run(load, "stoke_ddp", tmp_path / "a.ckpt") == [EXTRAS, EXTRAS]


@pytest.mark.parametrize(
    "value", [Path("a"), np.float64(1), np.ones(2), Namespace(), defaultdict(int), len, b"", 2**3000], ids=type
)
def test_extras_that_could_not_be_loaded_safely_are_refused_when_given(value):
    with pytest.raises(TypeError, match=r"extras\['a'\]\[1\] is an? .*weights_only=True"):
        CheckpointExtras({"a": [0, value]})


def test_a_functions_result_is_refused_before_the_first_step():
    trainer = make_trainer("stoke_single", callbacks=[CheckpointExtras(lambda: {"where": Path("a")})])
    with pytest.raises(TypeError, match=r"extras\['where'\] is a pathlib"):
        trainer.fit(Model())
    assert trainer.global_step == 0


def test_a_function_may_need_what_training_produces(tmp_path):
    model = Model()
    trainer = make_trainer("stoke_single", callbacks=[CheckpointExtras(lambda: {"rate": 6 / model.global_step})])
    trainer.fit(model)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert load("stoke_single", tmp_path / "a.ckpt") == {"rate": 0.5}


def test_extras_that_go_bad_later_do_not_cost_the_checkpoint(tmp_path):
    extras = {"good": 1}
    trainer = make_trainer("stoke_single", max_epochs=1, callbacks=[CheckpointExtras(extras)])
    trainer.fit(Model())
    extras.update(good=2, bad=Path("a"))
    with pytest.warns(UserWarning, match="without the extra 'bad'"):
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert load("stoke_single", tmp_path / "a.ckpt") == {"good": 2}
