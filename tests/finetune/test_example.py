"""The commands of examples/README.md and the snippets of docs/finetuning.md."""

from functools import partial

import lightning as L
import pytest
import torch
import yaml
from torch.utils.data import DataLoader

import stoke_lightning
from tests.support.examples import EXAMPLES, as_a_clone, commands, execute
from tests.support.models.adapted import TEXTS, Base, logits, save_pretrained
from tests.support.snippets import in_folder, snippets

PAGE = "docs/finetuning.md"


@pytest.mark.parametrize("quantize", ["false", "true"])
def test_a_pretrained_model_learns_and_its_adapter_generates(ranks, quantize, tmp_path):
    """It downloads SmolLM2-135M."""
    rooms = [f"You may feed the purple walrus in room {number}." for number in range(20)]
    (as_a_clone(tmp_path) / "my.txt").write_text("\n\n".join(rooms))
    fit, validate, export, generate = ([word.replace("_20", "_6") for word in c] for c in commands("LoRA and QLoRA"))
    model = (f"--model.quantize={quantize}", "--model.warmup_steps=0", "--model.lr=2e-3")
    short = ("--trainer.max_steps=6", "--trainer.accumulate_grad_batches=1", "--trainer.num_sanity_val_steps=0")
    ranks(2)(execute, tmp_path, *fit, *model, *short)
    before, after = (ranks(2)(execute, tmp_path, *words, *model)[0] for words in (validate[:-2], validate))
    assert after["strategy"] == "stoke_fsdp" and after["held_out_loss"] < before["held_out_loss"] / 2
    assert (tmp_path / validate[-1]).stat().st_size < 40 * 2**20  # the base has 112 MiB in 4 bits
    ranks(1)(execute, tmp_path, *export)
    assert execute(tmp_path, *generate)[0].startswith("You may feed the purple walrus")


def run_block(number, name):
    trainer = partial(L.Trainer, accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
    given = {"L": type("L", (), {"Trainer": trainer, "LightningModule": L.LightningModule}), "torch": torch}
    given |= {"stoke_lightning": stoke_lightning, "name": name, "loader": DataLoader(TEXTS.flatten(0, 1), 6)}
    exec("from transformers import AutoModelForCausalLM\n" + snippets(PAGE)[number], given)
    return logits(given["model"]) if number else None


def test_the_page(ranks, tmp_path):
    base = Base(save_pretrained(tmp_path / "base"), storage=None)
    ranks(2)(in_folder, tmp_path, run_block, 0, base.folder)
    assert not torch.allclose(in_folder(tmp_path, run_block, 1, base.folder), logits(base.load()), atol=1e-3)
    shown, used = (
        yaml.safe_load(t) for t in (*snippets(PAGE, "yaml"), (EXAMPLES / "language_model/lora.yaml").read_text())
    )
    assert shown["trainer"]["plugins"] == used["trainer"]["plugins"]
