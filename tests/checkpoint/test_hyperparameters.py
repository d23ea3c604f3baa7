"""A network that is an argument of the module is pickled with its hyperparameters."""

import io

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from stoke_lightning import StokeCheckpointIO
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from tests.support.oracle import Net, Recipe, snapshot
from tests.support.training import Model, assert_identical, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Attribute 'net' is an instance of `nn.Module`")


class GivenItsNet(Model):
    def __init__(self, net):
        super().__init__(Recipe(batches=2))
        self.save_hyperparameters(logger=False)
        self.net = net


def fit_and_save(strategy, precision, format, folder):
    module = GivenItsNet(Net(batchnorm=True))
    module.net.head.bias.no_decay = True
    plugins = [StokeCheckpointIO(format, asynchronous=format == "folder")]
    callbacks = [ModelCheckpoint(folder, filename="a")]
    arguments = {"plugins": plugins, "callbacks": callbacks, "enable_checkpointing": True, "max_epochs": 1}
    make_trainer(strategy, precision, **arguments).fit(module)
    return snapshot(module.net)


@pytest.mark.parametrize(
    ("strategy", "precision", "format"),
    [
        ("ddp", "stoke_apex_o2", "file"),
        ("stoke_ddp", "stoke_apex_o3", "file"),
        ("stoke_fsdp", "stoke_bf16", "file"),
        ("stoke_fsdp", "stoke_apex_o2", "folder"),
        ("stoke_deepspeed_zero3", "stoke_deepspeed_bf16", "file"),
    ],
)
def test_it_is_saved_as_a_plain_network_with_the_master_weights(run, strategy, precision, format, tmp_path):
    final = run(fit_and_save, strategy, precision, format, tmp_path)[0]
    net = open_checkpoint(tmp_path / "a.ckpt", weights_only=False).content["hyper_parameters"]["net"]
    assert_identical(final, snapshot(net))
    assert {param.dtype for param in net.parameters()} == {torch.float32}
    assert net.head.weight is net.embedding.weight and net.head.bias.no_decay
    torch.save(net, stream := io.BytesIO())
    assert b"stoke_lightning" not in stream.getvalue()
