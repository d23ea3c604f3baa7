"""Turning checkpoints into other files."""

import pytest
import torch
from safetensors.torch import load_file

from stoke_lightning import export_safetensors, folder_to_file
from tests.support.runs.checkpoints import FIXTURES, RECIPE, net_state
from tests.support.training import Model, assert_identical


@pytest.mark.parametrize("name", ["version1.ckpt", "version2.ckpt", "version2-folder.ckpt"])
def test_live_and_averaged_weights(name, tmp_path):
    saved = torch.load(FIXTURES / name.replace("-folder", ""))
    export_safetensors(FIXTURES / name, tmp_path / "live")
    assert_identical(dict(saved["state_dict"]), load_file(tmp_path / "live"))

    export_safetensors(FIXTURES / name, tmp_path / "average", prefix="net", ema=True)
    average = net_state({"state_dict": saved["stoke"]["weight_ema"]["weights"]})
    expected = net_state(saved) | average | {"head.weight": average["embedding.weight"]}
    assert_identical(expected, load_file(tmp_path / "average"))


def test_every_type_and_layout(tmp_path):
    types = (torch.bool, torch.uint8, torch.bfloat16, torch.float16, torch.int64, torch.float64, torch.complex64)
    state = {str(dtype): torch.arange(15).view(3, 5).to(dtype).T for dtype in types}
    state |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "strided": torch.arange(9.0)[::2]}
    torch.save({"state_dict": state}, tmp_path / "a.ckpt")
    export_safetensors(tmp_path / "a.ckpt", tmp_path / "b")
    assert_identical(state, load_file(tmp_path / "b"))


def test_stock_lightning_loads_a_converted_folder(tmp_path):
    folder_to_file(FIXTURES / "version2-folder.ckpt", tmp_path / "a.ckpt")
    model = Model.load_from_checkpoint(tmp_path / "a.ckpt", recipe=RECIPE, seed=5)
    assert_identical(torch.load(FIXTURES / "version2.ckpt")["state_dict"], model.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prefix": "ne"}, r"no weights under prefix='ne'.*\['net'\]"),
        ({"ema": True}, "no weight average"),
        ({}, "cannot hold 'net._extra_state'"),
        ({"file": "./a.ckpt"}, "the checkpoint itself"),
    ],
)
def test_mistakes_are_named_and_write_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"state_dict": {"net.weight": torch.ones(2), "net._extra_state": {}}}, "a.ckpt")
    with pytest.raises(ValueError, match=message):
        export_safetensors(**{"checkpoint": "a.ckpt", "file": "b"} | arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]
