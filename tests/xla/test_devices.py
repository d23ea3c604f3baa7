"""Choosing devices and precisions, and what is refused."""

import sys

import lightning as L
import pytest
import torch
from lightning.fabric.accelerators import XLAAccelerator

import stoke_lightning as stoke
from stoke_lightning import registry
from tests.support.runs.xla import fit, xla_trainer
from tests.support.training import Model

LOADED_BY_IMPORTS = "torch_xla" in sys.modules  # at collection, before any Trainer exists


def _without_asking_the_cloud(devices):
    from torch_xla._internal import tpu

    def trip(*_):
        pytest.fail("this call would ask for a cloud's metadata")  # which no `except Exception` swallows

    with pytest.MonkeyPatch.context() as patch:
        # The only two ways there. The variables that keep torch-xla from asking stay set as well.
        patch.setattr(tpu, "get_tpu_env", trip)
        patch.setattr(tpu, "_get_metadata", trip)
        for accelerator in ("cpu", "auto"):
            XLAAccelerator.auto_device_count.cache_clear()
            XLAAccelerator.is_available.cache_clear()
            fit(devices, accelerator=accelerator, max_steps=1, limit_val_batches=0)
        with pytest.raises(ValueError, match=r"no TPU.*accelerator='cpu'"):
            xla_trainer(devices, accelerator="tpu")


def test_cpu_devices_need_no_metadata_server(xla):
    xla(_without_asking_the_cloud)


def _wrong_uses(devices):
    fit(devices, max_steps=1, limit_val_batches=0)
    with pytest.raises(RuntimeError, match=f"runs on {devices} CPU.*asks for {3 - devices} CPU.*new process"):
        fit(3 - devices)
    module = Model()
    module.net.head.weight = torch.nn.Parameter(module.net.embedding.weight.data)
    with pytest.raises(ValueError, match="share memory, and the move to XLA would untie them"):
        xla_trainer(devices).fit(module)

    assert L.Trainer(strategy="stoke_xla", logger=False).num_devices == 1
    for arguments, message in [
        ({"accelerator": "cuda"}, "'cpu' or 'tpu'.*'cuda'.*stoke_ddp"),
        ({"num_nodes": 2}, "one process.*num_nodes=2"),
        ({"precision": stoke.StokeApexPrecision("O0", loss_scale=8)}, "loss scal.*stoke_bf16"),
    ]:
        with pytest.raises(ValueError, match=message):
            xla_trainer(devices, **arguments)
    with pytest.raises(TypeError, match="no setting 'fuse_optimizer'"):
        stoke.StokeXLAStrategy(fuse_optimizer=True)

    for name in (*registry.PRECISIONS, *registry.LIGHTNING_PRECISIONS):
        if ("stoke_xla", name) in registry.REFUSED_PAIRS:
            with pytest.raises(ValueError, match=r"cannot run with precision.*Use precision='stoke_bf16'"):
                xla_trainer(devices, name)
        else:
            xla_trainer(devices, name)


def test_wrong_devices_precisions_and_modules_are_refused(xla):
    xla(_wrong_uses)


def test_importing_the_package_does_not_import_torch_xla():
    assert not LOADED_BY_IMPORTS
