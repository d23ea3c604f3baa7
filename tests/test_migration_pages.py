"""The migration pages: their snippets run, and their tables name what exists."""

import ast
import inspect
import re
import sys
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.nn.functional import cross_entropy, mse_loss

import stoke_lightning as stoke
from stoke_lightning.registry import PRECISIONS, STRATEGIES
from stoke_lightning.utils.settings import _settings_of
from tests.support.logs import logged
from tests.support.oracle import FP32, HALF, Reference, snapshot
from tests.support.scripts import ROOT
from tests.support.snippets import in_folder, run_page, snippets
from tests.support.training import assert_identical

CATALYST, LIGHTNING = "docs/from-catalyst.md", "docs/from-lightning-1.md"
# pytorch-lightning 1.9.5 wrote it: the page's `Model`, seed and data, after one epoch in one process at batch size 8.
OLD_FILE = ROOT / "tests/support/lightning_1_9_5.ckpt"
CLASSES = {name: getattr(module, name) for module in (stoke, stoke.callbacks) for name in module.__all__}


def plain_loop(rows, lr, batch_size=8, clip=None, loss=mse_loss):
    """Two epochs of the pages' model on their global batches. `gradients` holds each step's norm."""
    features = torch.randn(rows, 8, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=lr, momentum=0.9)
    start, norms = snapshot(layer), []
    for batch in features.split(batch_size) * 2:
        optimizer.zero_grad()
        loss(layer(batch), batch.sum(1, keepdim=True)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(layer.parameters(), clip or torch.inf).item())
        optimizer.step()
    return Reference(start, snapshot(layer), {}, [], [], [], norms)


def assert_reached(reference, results, key, tolerance):
    assert_identical(*(result[key] for result in results))
    assert reference.error(results[0][key]) < tolerance


def catalyst_page():
    names = run_page(CATALYST, __name__="page")
    with patch.object(sys, "argv", ["train.py", "fit", "--config", "config.yaml"]):
        cli = LightningCLI(names["Supervised"])
    trainer = names["trainer"]
    return {
        **{name: snapshot(names[name].model) for name in ("module", "restored")},
        "cli": snapshot(cli.model.model),
        "settings": (trainer.strategy.ddp_arguments["bucket_cap_mb"], trainer.scaler.get_scale()),
        "cli settings": (cli.trainer.strategy.reduce_buffer_size, cli.trainer.scaler.get_scale()),
    }


def test_the_snippets_from_catalyst(ranks, tmp_path):
    (config,) = snippets(CATALYST, "yaml")
    (tmp_path / "config.yaml").write_text(config)
    weights = torch.nn.Linear(8, 1).state_dict()
    torch.save({"model_state_dict": weights, "optimizer_state_dict": {}}, tmp_path / "best.pth")
    results = ranks(2)(in_folder, tmp_path, catalyst_page)
    assert_reached(plain_loop(64, 0.05, batch_size=16, clip=1.0), results, "module", HALF)
    assert_reached(plain_loop(64, 0.05), results, "cli", HALF)
    assert_identical(weights, results[0]["restored"])
    assert (results[0]["settings"], results[0]["cli settings"]) == ((10, 1024), (4096, 512))


def lightning_page():
    names = run_page(LIGHTNING, __name__="page")
    return {
        **{name: snapshot(names[name].layer) for name in ("model", "scaled", "contrastive", "resumed")},
        "logs": names["trainer"].log_dir,
        "steps": names["resumer"].global_step,
    }


def across_the_batch(scores, targets):
    return cross_entropy(scores.flatten(), targets.flatten().softmax(0))


def test_the_snippets_from_lightning_1(ranks, tmp_path):
    assert not snippets(LIGHTNING, "yaml")
    (tmp_path / "old.ckpt").write_bytes(OLD_FILE.read_bytes())
    results = ranks(2)(in_folder, tmp_path, lightning_page)
    reference = plain_loop(32, 0.02)
    assert_reached(reference, results, "model", HALF)
    norms = logged(tmp_path / results[0]["logs"], "grad_norm/total")
    assert list(norms.values()) == pytest.approx(reference.gradients, rel=HALF)
    assert_reached(plain_loop(32, 0.04), results, "scaled", FP32)
    assert_reached(plain_loop(32, 0.02, loss=across_the_batch), results, "contrastive", FP32)
    assert_reached(reference, results, "resumed", FP32)
    assert results[0]["steps"] == 8


@pytest.mark.parametrize("name", ["horovod", "ddp_sharded", "ddp_sharded_spawn", "ddp_fully_sharded", "dp"])
def test_the_old_names_stay_lightnings_errors(name):
    with pytest.raises(ValueError, match="You selected an invalid strategy name"):
        L.Trainer(strategy=name, accelerator="cpu")


def test_step_end_hooks_are_never_called():
    class Old(BoringModel):
        def training_step_end(self, outputs):
            raise AssertionError("the page says that it is not called")

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(strategy="stoke_dp", accelerator="cpu", devices=2, fast_dev_run=1, **quiet)
    trainer.fit(Old())
    assert trainer.global_step == 1


def code_in(cell):
    return re.findall(r"`([^`]+)`", cell)


def our_side(page):
    """Each piece of code that the tables give as ours, with the class whose settings its row is about."""
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE):
        header, _, *rows = (line.strip("| ").split(" |", 1) for line in table.splitlines())
        for theirs, ours in rows:
            owner = next((name for name in code_in(ours + header[1]) if name in CLASSES), None)
            for code in code_in(ours + theirs if "The same names" in ours else ours):
                yield code, CLASSES.get(owner)


def check_call(call):
    """Build it, or where a value is left open, look its settings up."""
    if call.func.id == "Trainer":
        assert {keyword.arg for keyword in call.keywords} <= set(inspect.signature(L.Trainer).parameters)
        return
    cls = CLASSES[call.func.id]
    settings = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    assert set(settings) <= set(_settings_of(cls))
    if ... not in settings.values():
        cls(**settings)


@pytest.mark.parametrize("page", [CATALYST, LIGHTNING])
def test_the_tables_name_what_exists(page):
    found = list(our_side(page))
    assert len(found) > 60
    for code, owner in found:
        node = ast.parse(code, mode="eval").body
        if isinstance(node, ast.Call):
            check_call(node)
        elif owner is None:
            assert code in (*STRATEGIES, *PRECISIONS, *dir(L.LightningModule))
        else:
            assert code in (*_settings_of(owner), owner.__name__, *PRECISIONS, "configure_model")


def test_from_the_model_zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/from-model-zoo.md", __name__="page")
    logs = names["trainer"].log_dir
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "checkpoint_3.ckpt",
        "checkpoint_6.ckpt",
    ]
    assert logged(logs, "lr/0") == pytest.approx({1: 0.00325, 3: 0.00775, 5: 0.01})
    assert [list(logged(logs, key)) for key in ("loss", "scores/mean", "val_loss")] == [[1, 3, 5], [1, 3, 5], [2, 5]]
    assert names["shapes"] == {"ids": [(2,)], "text": "ab"}
